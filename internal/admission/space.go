package admission

import (
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// quotaReserve is the part of etcd's quota that only urgent writes may use.
	quotaReserve = 16
	// etcd's log takes the disk in steps of 64 MB, and its file outgrows what is in use. Either would swallow what a
	// namespace has left to the others. So one that holds heavyBytes or more also leaves logSteps, and the file's headroom.
	heavyBytes = 16 << 20
	logSteps   = 128 << 20
	// compactionStep is the most that one step of a compaction covers: 1,000 keys, each with a chunk of worker data.
	compactionStep = 512 << 20
)

// StoreUsage is a measurement of the store. With no Quota, nothing is known and nothing is refused.
type StoreUsage struct {
	Quota, InUse int64
	// File is the size of etcd's file, which is InUse and its free pages. This is what etcd holds against
	// the quota, and only defragmenting shrinks it.
	File int64
	// Live is the part of InUse that engines and events hold now. Most of the rest goes when etcd compacts.
	Live int64
	// Compacted is what etcd's last compaction left in use, or 0 if that is not known.
	Compacted int64
	// Disk is the free disk beyond what must stay free. It counts only if OnDisk is set.
	Disk   int64
	OnDisk bool
	// Estimated means that etcd would not tell its size, so InUse is only Live.
	Estimated bool
	// Uncompacted means that etcd has grown, and still has its first revision.
	Uncompacted bool
}

// QuotaLeft is what registrations may still use of the quota.
func (r StoreUsage) QuotaLeft() int64 { return r.Quota - r.Quota/quotaReserve - r.InUse }

// Copies is the room that a compaction may need. To drop an old revision, it copies the live values that share its pages.
func (r StoreUsage) Copies() int64 { return min(r.Live, compactionStep) }

// scattered is the part of the file's free pages that cannot be counted on. A large value needs a run of them, so the
// file grows while it has some. Each byte of such growth takes three from what may be in use, which stops it short
// of the quota. The quarter that does count leaves a namespace nearly half of the quota, however large the file.
func (r StoreUsage) scattered() int64 { return max(r.File-r.InUse, 0) / 4 * 3 }

// LowOnDisk reports whether a step or two of etcd's log would make namespaces' old revisions a reason to refuse them.
func (r StoreUsage) LowOnDisk() bool { return r.OnDisk && r.Disk < 2*logSteps }

// Holding is what a namespace has in the store that outlasts compaction. Events are what a flood of restarts leaves behind.
type Holding struct{ Data, Events int64 }

// Space shares the store among namespaces. It refuses a namespace's writes before etcd's
// quota or its disk is full, when etcd would refuse everyone's.
type Space struct {
	mu    sync.Mutex
	usage StoreUsage
	// writing is admitted and not yet written. unmeasured was written since the last
	// measurement, and since the one before, as etcd's figures lag.
	writing    int64
	unmeasured [2]int64
	// churn is what each namespace has written, as far as etcd has not compacted it away.
	churn    tally
	holdings map[string]Holding
	refused  bool
}

// NewSpace returns a Space that admits everything until it has a measurement.
func NewSpace() *Space { return &Space{churn: tally{}} }

// Take admits a write, or returns CodeStoreFull. Only one that grows the namespace's data
// has that data held against it. The caller must call written.
func (s *Space) Take(namespace string, bytes int64, grows bool) (written func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	holding := s.holdings[namespace]
	held := holding.Events + s.churn[namespace]
	// A write that adds no data still adds to the log and the file.
	weight := float64(min(held+holding.Data+bytes, heavyBytes)) / heavyBytes
	if grows {
		held += holding.Data
	}
	// What was written before the last measurement may count twice, which must not shut out a namespace that holds little.
	unseen := s.writing + s.unmeasured[0] + min(s.unmeasured[1], tenantsAtOnce*held)
	room := s.usage.QuotaLeft() - unseen
	switch r := s.usage; {
	case r.Quota == 0:
	case r.OnDisk && !Fits(held, bytes, r.Disk-unseen-int64(weight*logSteps)):
		err = engine.OverLimit(engine.CodeStoreFull, engine.LimitFreeDisk, "the disk of the registry's data directory is nearly full, "+
			"so namespace %s cannot store %d more bytes; reads, renewals, releases and drains go on. Free some of the disk, "+
			"or lower the reserve", namespace, bytes)
	case !Fits(held, bytes, room-int64(weight*float64(r.Copies()))):
		err = engine.OverLimit(engine.CodeStoreFull, engine.LimitQuota, "etcd uses %d of its quota of %d bytes and may need %d to compact, "+
			"and %d more is over the share of namespace %s; reads, renewals, releases and drains go on. "+
			"Try again once etcd has compacted, or raise the quota, and state it for an etcd that does not report it",
			r.InUse, r.Quota, r.Copies(), bytes, namespace)
	case !Fits(held, bytes, room-int64(weight*float64(r.scattered()))):
		err = engine.OverLimit(engine.CodeStoreFull, engine.LimitQuota, "etcd's file has grown to %d of its quota of %d bytes, with %d in use, "+
			"and %d more is over the share of namespace %s; reads, renewals, releases and drains go on. "+
			"Try again once etcd has compacted, or defragment it, or raise the quota",
			r.File, r.Quota, r.InUse, bytes, namespace)
	}
	if err != nil {
		s.refused = true
		return nil, err
	}
	s.writing += bytes
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.writing -= bytes
		s.unmeasured[0] += bytes
		s.churn.add(namespace, bytes)
	}, nil
}

// Measured takes a new measurement, and reports whether the last one has refused a write.
func (s *Space) Measured(r StoreUsage, holdings map[string]Holding) (refused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.usage, s.holdings, s.unmeasured = r, holdings, [2]int64{0, s.unmeasured[0]}
	var total int64
	for _, bytes := range s.churn {
		total += bytes
	}
	// etcd does not say whose old revisions it still has, so all shrink alike.
	if kept := max(r.InUse+s.unmeasured[1]-max(r.Live, r.Compacted), 0); total > kept {
		for namespace, bytes := range s.churn {
			s.churn.add(namespace, int64(float64(bytes)*float64(kept)/float64(total))-bytes)
		}
	}
	refused, s.refused = s.refused, false
	return refused
}

// Usage returns the last measurement.
func (s *Space) Usage() StoreUsage {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.usage
}
