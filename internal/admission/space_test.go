package admission

import (
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

const mib = 1 << 20

func TestChurnCountsAgainstItsNamespaceUntilEtcdCompacts(t *testing.T) {
	s, usage := NewSpace(), StoreUsage{Quota: 1600}
	s.Measured(usage, nil)
	for {
		written, err := s.Take("noisy", 10, false)
		if err != nil {
			refusedBy(t, err, engine.CodeStoreFull, "quota-bytes")
			break
		}
		written()
		usage.InUse += 10
		s.Measured(usage, map[string]Holding{"quiet": {Data: 100}})
	}
	written, err := s.Take("quiet", 100, true)
	testkit.Check(t, err)
	written()
	if usage.InUse < 1200 || !s.Measured(StoreUsage{Quota: 1600, InUse: 100}, nil) {
		t.Errorf("it was refused at %d, or that went unreported", usage.InUse)
	}
	_, err = s.Take("noisy", 500, false)
	testkit.Check(t, err)
	s.Measured(StoreUsage{Quota: 1600, OnDisk: true}, nil)
	_, err = s.Take("quiet", 1, false)
	refusedBy(t, err, engine.CodeStoreFull, "min-free-bytes")
}

func TestABurstThatIsMeasuredAlreadyLeavesAQuietNamespaceItsRoom(t *testing.T) {
	s, usage := NewSpace(), StoreUsage{Quota: 32 << 20}
	s.Measured(usage, nil)
	for {
		written, err := s.Take("noisy", 1<<20, false)
		if err != nil {
			break
		}
		written()
		usage.InUse += 1 << 20
	}
	s.Measured(usage, nil)
	if _, err := s.Take("quiet", 1<<10, false); err != nil {
		t.Errorf("the quiet namespace: %v", err)
	}
	if _, err := s.Take("noisy", 1<<20, false); err == nil {
		t.Error("the noisy namespace got more")
	}
}

func TestWhatCompactionLeavesIsNotChargedToWhoeverWroteLast(t *testing.T) {
	s, holdings := NewSpace(), map[string]Holding{"restarting": {Events: 12 * mib}, "hoarding": {Data: 128 * mib}}
	usage := StoreUsage{Quota: 4 << 30, InUse: 160 * mib, Live: 140 * mib, OnDisk: true, Disk: 82 * mib}
	for range 100 {
		usage.Compacted = usage.InUse
		s.Measured(usage, holdings)
		written, err := s.Take("quiet", mib/2, false)
		testkit.Check(t, err)
		written()
	}
	for heavy := range holdings {
		_, err := s.Take(heavy, 1, false)
		refusedBy(t, err, engine.CodeStoreFull, "min-free-bytes")
	}
}

func TestAHoardLeavesEtcdTheRoomToCopyIt(t *testing.T) {
	for quota, want := range map[int64]int64{256 * mib: 112 * mib, 2048 * mib: 1231 * mib} {
		s, data := NewSpace(), int64(0)
		for {
			for range 2 { // What was written counts on top of the measurement until the next.
				s.Measured(StoreUsage{Quota: quota, File: data, InUse: data, Live: data}, map[string]Holding{"hoarding": {Data: data}})
			}
			written, err := s.Take("hoarding", mib, true)
			if err != nil {
				break
			}
			written()
			data += mib
		}
		s.Measured(StoreUsage{Quota: quota, File: data + min(data, 512*mib), InUse: data + min(data, 512*mib), Live: data}, nil)
		if _, err := s.Take("quiet", 32<<10, true); err != nil || data != want {
			t.Errorf("of %d MiB, the hoard got %d, and during a compaction the quiet namespace got %v", quota/mib, data/mib, err)
		}
	}
}

// flood has a namespace write through each replica until all refuse it, and returns what is then in use.
func flood(replicas []*Space, file int64) StoreUsage {
	usage := StoreUsage{Quota: 256 * mib, File: file}
	for admitted := true; admitted; {
		admitted = false
		for _, s := range replicas {
			s.Measured(usage, nil)
			if written, err := s.Take("noisy", mib/4, false); err == nil {
				written()
				usage.InUse += mib / 4
				usage.File, admitted = max(usage.File, usage.InUse), true
			}
		}
	}
	return usage
}

func TestAFileThatOutgrowsWhatIsInUseStopsShortOfTheQuota(t *testing.T) {
	// The file of a real etcd was seen 27 MiB above the most that had been in use.
	const overhead = 40 * mib
	for _, count := range []int{1, 3, 8} {
		var replicas []*Space
		for range count {
			replicas = append(replicas, NewSpace())
		}
		var file int64
		for range 50 {
			usage := flood(replicas, file)
			file = max(usage.File, min(usage.InUse+overhead, usage.File+12*mib))
			if _, err := replicas[0].Take("quiet", 1<<10, true); err != nil || file >= usage.Quota {
				t.Fatalf("with %d replicas, the file has %d MiB, and the quiet namespace got %v", count, file/mib, err)
			}
			for _, s := range replicas {
				s.Measured(usage, nil)
			}
		}
	}
}

func TestAFileThatOnceFilledStillTakesWhatTheManualPlansFor(t *testing.T) {
	if usage := flood([]*Space{NewSpace()}, 255*mib); usage.InUse < usage.Quota/5*2 || usage.InUse > usage.Quota/2 {
		t.Errorf("a namespace got %d MiB", usage.InUse/mib)
	}
}
