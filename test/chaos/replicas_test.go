package chaos

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/lease"
)

func TestRegistrationWhoseReplyIsLostIsRepeatedHarmlessly(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	first, direct := r.replica()
	second, _ := r.replica()
	var stored atomic.Int64
	lossy := testkit.NewHTTPProxy(t, first.URL)
	lossy.Set(func(_ http.ResponseWriter, req *http.Request) bool {
		lossy.Upstream.ServeHTTP(httptest.NewRecorder(), req)
		if s, _, err := direct.Get(r.ctx, "p"); err == nil {
			stored.Store(s.Generation)
		}
		panic(http.ErrAbortHandler)
	})

	events := 0
	for event, err := range direct.Watch(r.ctx, client.Filter{}) {
		r.must(err)
		if event.Type == engine.EventSnapshot && stored.Load() == 0 {
			got := r.publish(r.connect(lossy.URL, second.URL), "p", newBoot(2, longTTL))
			if got.Generation != stored.Load() {
				t.Errorf("the second try got generation %d, and the first %d", got.Generation, stored.Load())
			}
			r.publish(direct, "last", newBoot(1, shortTTL*20))
		}
		if event.Engine.Name == "last" {
			break
		}
		if event.Engine.Name == "p" {
			events++
		}
	}
	leases, err := r.etcd().Leases(r.ctx)
	r.must(err)
	own := 0
	for _, lease := range leases.Leases {
		info, err := r.etcd().TimeToLive(r.ctx, lease.ID)
		r.must(err)
		if info.GrantedTTL == longTTL {
			own++
		}
	}
	if events != 1 || own != 1 {
		t.Errorf("there were %d events and %d leases, want one of each", events, own)
	}
}

func TestFreshReadWaitsForALaggingWatch(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	_, writer := r.replica()
	_, reader, watch := r.replicaWithKnownWatch()
	watch.Slow(150 * time.Millisecond)
	lagged := 0
	for i := 0; i < 8 || lagged == 0; i++ {
		boot := newBoot(2, longTTL)
		r.publish(writer, "p", boot)
		if s, _, err := reader.Cached().Get(r.ctx, "p"); err != nil || s.BootID != boot.BootID {
			lagged++
		}
		r.expect(reader, "p", boot)
	}
}

func TestSupersededBootCannotRenewOnAReplicaThatMissedTheTakeover(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	_, current := r.replica()
	_, lagging, watch := r.replicaWithKnownWatch()
	old := newBoot(1, longTTL)
	old.Generation = r.publish(lagging, "p", old).Generation
	watch.BlackHole()
	r.publish(current, "p", newBoot(1, longTTL))

	// The attempt to register is refused, but it may have brought the etcd lease back.
	ctx, cancel := context.WithTimeout(r.ctx, 1500*time.Millisecond)
	defer cancel()
	if _, err := lagging.Publish(ctx, "p", old); err == nil {
		t.Error("the superseded boot registered")
	}
	eventually(t, "the old boot is told to register again", func() bool {
		_, err := lagging.Renew(r.ctx, old.Lease)
		if err == nil {
			t.Fatal("the superseded boot renewed")
		}
		return engine.CodeOf(err) == engine.CodeLeaseNotFound
	})
}

func TestSilentWatchIsNoticedWhenOnlyLeasesLapse(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	replica, c, watch := r.replicaWithKnownWatch()
	abandoned := r.register(c, "p", newBoot(1, engine.MinTTL))
	table := r.router(c)
	abandoned.Abandon()
	watch.BlackHole()
	eventually(t, "the router hears of the lapse", func() bool { return slices.Contains(table.states("p"), engine.Down) })
	// gRPC's own keep-alive would also end the watch, but ten seconds later.
	r.awaitLog(replica, "the watch fell silent")
}

func TestALapseIsBelievedOnlyIfNoReplicaWasRenewingItsLease(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	renewer, viaRenewer := r.replica()
	r.awaitLog(renewer, `"settled"`)
	_, c := r.replica("--settle", "1h")
	eventually(t, "the newcomer is settled", func() bool { return r.status(c).Settled })
	believed := func(name string) (settled bool) {
		eventually(t, name+" is down", func() bool {
			_, freshness, err := c.Lookup(r.ctx, client.LookupQuery{Name: name})
			settled = freshness.Settled
			return engine.CodeOf(err) == engine.CodeDown
		})
		return settled
	}
	r.publish(viaRenewer, "dead", newBoot(1, engine.MinTTL))
	if !believed("dead") {
		t.Fatal("a dead engine's lapse unsettled the registry")
	}

	// A frozen leader that wakes can revoke a few live leases, and no replica's own.
	live := newBoot(1, longTTL)
	r.publish(viaRenewer, "live", live)
	renewer.Links[0].Slow(300 * time.Millisecond)
	_, err := r.etcd().Revoke(r.ctx, clientv3.LeaseID(lease.Derive("default", live.Lease)))
	r.must(err)
	if believed("live") {
		t.Error("a live engine's lapse was shown as settled")
	}
}

func TestReplicaThatJoinsASettledRegistrySkipsItsSettlingTime(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	settled, _ := r.replica()
	r.awaitLog(settled, `"settled"`)
	joined, c := r.replica("--settle", "1h")
	eventually(t, "the newcomer is settled", func() bool { return r.status(c).Settled })

	// A dead replica's leftover key must not count as a settled registry.
	settled.Kill()
	joined.Kill()
	r.must(joined.Resume(r.ctx))
	eventually(t, "the dead replicas' keys lapse", func() bool { return r.status(c).Replicas == 1 })
	if r.status(c).Settled {
		t.Error("a registry that was wholly down came back settled")
	}
}

func TestDownEnginesAreKeptThenForgottenWhicheverReplicaIsAlive(t *testing.T) {
	const retention = 5 * time.Second
	r := newRig(t, testcluster.Options{Members: 1})
	first, c := r.replica("--retention", retention.String())
	r.publish(c, "live", newBoot(1, longTTL))
	r.publish(c, "pinned", newBoot(1, engine.MinTTL))
	_, err := c.Drain(r.ctx, "pinned", engine.DrainRequest{Sticky: true})
	r.must(err)
	stopped := newBoot(1, longTTL)
	r.publish(c, "stopped", stopped)
	r.publish(c, "expired", newBoot(1, engine.MinTTL))
	ended := time.Now()
	r.must(c.Release(r.ctx, stopped.Lease, engine.ReasonStopped))

	// No replica is there to see the lease lapse, and the next has never met these engines.
	first.Kill()
	eventually(t, "the short leases lapse", func() bool { return r.keys("view/lease/") == 1 })
	_, c = r.replica("--retention", retention.String())
	for _, name := range []string{"stopped", "expired"} {
		eventually(t, name+" is forgotten", func() bool {
			s, _, err := c.Get(r.ctx, name)
			if err == nil && (s.State != engine.Down || s.Reason != name || len(s.Replicas) != 1) {
				t.Fatalf("%s is kept as %+v", name, s)
			}
			return engine.CodeOf(err) == engine.CodeNotFound
		})
		if kept := time.Since(ended); kept < retention {
			t.Errorf("%s was forgotten after %v", name, kept)
		}
	}
	r.awaitCode(c, "pinned", engine.CodeDown)
	if records, fences := r.keys("view/engine/"), r.keys("view/fence/"); records != 2 || fences != 2 {
		t.Errorf("etcd keeps %d records and %d fences, want those of the live and the pinned engine", records, fences)
	}
}
