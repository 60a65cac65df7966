package registry_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry"
)

func TestAThousandRestartsLeaveNothingBehind(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
	const peers = 200
	for i := range peers {
		r.check(r.try(fmt.Sprint("peer-", i), boot(1, 0)))
		r.workers(fmt.Sprint("peer-", i))
	}
	var boots []*engine.Registration
	restart := func(times int) {
		for range times {
			address := engine.Address(len(boots))
			boots = append(boots, boot(address, 0))
			r.check(r.try("p", boots[address]))
			if got := r.workers("p")[0].KVBaseAddrs[0]; got != address {
				t.Fatalf("boot %d was served the address %v", address, got)
			}
		}
	}
	restart(600)
	keys, bytes, _ := r.footprint()
	restart(400)
	// Timestamps vary in length by a few bytes.
	if k, b, leases := r.footprint(); k != keys || b > bytes+500 || leases > peers+2 {
		t.Errorf("etcd grew from %d keys and %d bytes to %d and %d, with %d leases", keys, bytes, k, b, leases)
	}
	for i := range peers {
		r.workers(fmt.Sprint("peer-", i))
	}
	if c := r.Status(t.Context(), registry.Cached).Cache; c.Entries != peers+1 || c.Hits != peers {
		t.Errorf("the peers did not stay cached: %+v", c)
	}
	if n := len(r.History(r.get("p")).Boots); n != 33 {
		t.Errorf("the history has %d boots", n)
	}
	// A boot that has left the history is fenced still, and one older yet by its generation.
	boots[0].Generation = 1
	for _, old := range []*engine.Registration{boots[500], boots[0]} {
		if err := r.try("p", old); engine.CodeOf(err) != engine.CodeSuperseded {
			t.Errorf("an old boot got %v", err)
		}
	}
}

func TestReplacedAndRefusedDataLeavesEtcd(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{Retention: time.Second})
	empty, _, _ := r.footprint()
	reg := boot(1, 2<<20)
	r.check(r.try("p", reg))
	reg.Workers[0].Payload = nil
	r.check(r.try("p", reg))
	twin := boot(2, 1<<20)
	twin.BootID = reg.BootID
	if err := r.try("p", twin); engine.CodeOf(err) != engine.CodeRankConflict {
		t.Fatal(err)
	}
	if _, bytes, leases := r.footprint(); bytes > 2000 || leases > 2 {
		t.Errorf("etcd holds %d bytes and %d leases", bytes, leases)
	}
	r.check(r.Release(t.Context(), "default", reg.Lease))
	testkit.Eventually(t, "the name is forgotten", func() bool { keys, _, _ := r.footprint(); return keys == empty })
}

func TestAStickyDrainOutlivesRetention(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{Retention: time.Second})
	for _, name := range []string{"held", "free"} {
		r.check(r.try(name, boot(1, 0)))
		_, err := r.Drain(t.Context(), "default", name, engine.DrainRequest{Sticky: name == "held"}, registry.Caller{Admin: true})
		r.check(err)
		r.check(r.Evict(t.Context(), "default", name, engine.EvictRequest{}, registry.Caller{Admin: true}))
	}
	testkit.Eventually(t, "the other name is forgotten", func() bool {
		_, _, err := r.Get("default", registry.Fresh, "free")
		return engine.CodeOf(err) == engine.CodeNotFound
	})
	r.check(r.try("held", boot(2, 0)))
	if b := r.get("held"); b.Summary().State != engine.Draining || len(r.History(b).Boots) != 1 {
		t.Errorf("got %s with the history %v", b.Encode(registry.Full), r.History(b))
	}
}

func TestTheEmbeddedEtcdRecoversFromAFullQuotaByItself(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{QuotaBytes: 8 << 20, Upkeep: 300 * time.Millisecond}).open(registry.Options{})
	survivor := boot(1, 0)
	r.check(r.try("survivor", survivor))
	var hogs []*engine.Registration
	for {
		hog := boot(2, 512<<10)
		err := r.try(fmt.Sprint("hog-", len(hogs)), hog)
		if engine.CodeOf(err) == engine.CodeStoreFull {
			break
		}
		hogs = append(hogs, hog)
		if err != nil || len(hogs) > 100 {
			t.Fatalf("after %d registrations: %v", len(hogs), err)
		}
	}
	_, err := r.Renew(t.Context(), "default", survivor.Lease)
	r.check(err)
	// The upkeep may be defragmenting, during which etcd answers no read.
	testkit.Eventually(t, "a lookup is answered", func() bool {
		_, _, err = r.Lookup(t.Context(), "default", "survivor", everyRank, registry.LookupOptions{})
		return engine.CodeOf(err) != engine.CodeUnavailable
	})
	r.workers("survivor")
	for _, hog := range hogs {
		if err := r.Release(t.Context(), "default", hog.Lease); engine.CodeOf(err) != engine.CodeStoreFull {
			r.check(err)
		}
	}
	testkit.Eventually(t, "registrations are taken again", func() bool { return r.try("late", boot(3, 0)) == nil })
	testkit.Eventually(t, "the space is given back", func() bool {
		s := r.Status(t.Context(), registry.Fresh).Etcd
		return s.CompactedRevision > 0 && s.SizeBytes < 7<<20 && len(s.Alarms) == 0
	})
}

func TestAProgramsMistakesAreRefusedByName(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
	_, noStore := registry.Open(t.Context(), registry.Options{})
	_, _, raw := r.Register(t.Context(), "default", "p", boot(1, 0), registry.Caller{})
	for want, err := range map[string]error{"data directory": noStore, "Normalize": raw, "name": r.try("a/b", boot(1, 0))} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a word on %s", err, want)
		}
	}
}

// cancelling passes calls to real etcd, and cancels a registration after a number of its steps.
type cancelling struct {
	clientv3.KV
	steps  atomic.Int64
	cancel atomic.Pointer[context.CancelFunc]
}

func (c *cancelling) Do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	if _, ops, _ := op.Txn(); len(ops) > 0 && len(ops[0].ValueBytes()) > 64<<10 && c.steps.Add(-1) == 0 {
		(*c.cancel.Load())()
	}
	return c.KV.Do(ctx, op)
}

func TestACancelledUpdateLeavesNothingOnItsLease(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{})
	kv := &cancelling{KV: r.conn.KV}
	r.conn.KV = kv
	r.open(registry.Options{})
	reg := boot(1, 0)
	r.check(r.try("p", reg))
	_, before, _ := r.footprint()
	reg.Workers[0].Payload = make([]byte, 1<<20) // That is three steps, and then the commit.
	for step := range int64(3) {
		ctx, cancel := context.WithCancel(t.Context())
		kv.cancel.Store(&cancel)
		kv.steps.Store(step + 1)
		_, _, err := r.Register(ctx, "default", "p", reg, registry.Caller{})
		if _, bytes, _ := r.footprint(); err == nil || bytes != before || len(r.workers("p")[0].Payload) > 0 {
			t.Errorf("cancelled in step %d, it got %v and left %d bytes", step+1, err, bytes-before)
		}
	}
}

func TestAGenerationFromAFastClockIsStillBelieved(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
	first, next := boot(1, 0), boot(2, 0)
	first.Generation = time.Now().Add(2 * time.Hour).UnixMilli()
	r.check(r.try("p", first)) // As after a wipe.
	r.check(r.try("p", first))
	r.check(r.try("p", next))
	next.Generation = r.get("p").Summary().Generation
	r.check(r.try("p", next))
	inMicroseconds := boot(3, 0)
	inMicroseconds.Generation = time.Now().UnixMicro()
	if err := r.try("q", inMicroseconds); engine.CodeOf(err) != engine.CodeInvalid || next.Generation <= first.Generation {
		t.Errorf("got %v, after the generations %d and %d", err, first.Generation, next.Generation)
	}
}

func TestThePartsOfASmallEngineComeFromOneRead(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
	reg := boot(0, 0)
	reg.Parallel.TP = 3
	for tp := 1; tp < 3; tp++ {
		w := reg.Workers[0]
		w.Rank.TP, w.KVBaseAddrs, w.Payload = tp, []engine.Address{engine.Address(tp)}, make([]byte, 100*tp)
		reg.Workers = append(reg.Workers, w)
	}
	r.check(r.try("p", reg))
	for _, tp := range []int{2, 0, 1} {
		reply, _, err := r.Lookup(t.Context(), "default", "p", engine.Rank{TP: tp}, registry.LookupOptions{})
		r.check(err)
		var found []engine.Worker
		r.check(json.Unmarshal(reply.Encoded, &found))
		if w := found; len(w) != 1 || w[0].KVBaseAddrs[0] != engine.Address(tp) || len(w[0].Payload) != 100*tp {
			t.Errorf("rank %d got %+v", tp, w)
		}
		// The later ranks cannot come from etcd.
		_, err = r.conn.KV.Delete(t.Context(), "/kvregistry/bulk/", clientv3.WithPrefix())
		r.check(err)
	}
}
