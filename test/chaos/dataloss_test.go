package chaos

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

func TestNewestBootAndDataWinAfterEtcdLosesItsData(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(r *rig, snapshot string) error{
		"restore": func(r *rig, snapshot string) error { return r.Restore(snapshot) },
		"wipe":    func(r *rig, _ string) error { return r.Wipe() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, testcluster.Options{})
			f := r.fleet()
			old, successor, moved := newBoot(1, shortTTL), newBoot(1, shortTTL), newBoot(1, shortTTL)
			old.Generation = r.publish(f.client, "replaced", old).Generation
			mover := r.register(f.client, "moved", moved)
			snapshot, err := r.Save(r.ctx)
			r.must(err)
			r.register(f.client, "replaced", successor)
			moved.Workers[0].KVBaseAddrs[0]++
			r.must(mover.SetWorkers(r.ctx, moved.Workers))
			r.publish(f.client, "dead", newBoot(1, longTTL))

			r.must(lose(r, snapshot))
			r.must(r.StartEtcd(r.ctx))
			back := time.Now()
			// The old boot registers again too, and may hold the name for a heartbeat.
			stale, err := f.client.RegisterInBackground("replaced", *old)
			r.must(err)
			defer stale.Abandon()
			for _, replica := range r.Replicas {
				_, err := r.lookup(r.connect(replica.URL), "dead")
				r.expectCode(err, engine.CodeNotFound)
			}
			t.Logf("both replicas had relisted %v after etcd was back", time.Since(back))
			eventually(t, "the old boot is refused", func() bool { return engine.CodeOf(stale.Err()) == engine.CodeSuperseded })
			for name, boot := range map[string]*engine.Registration{"replaced": successor, "moved": moved} {
				now := r.await(f.client, name, boot)
				eventually(t, "the router has the newest "+name, func() bool { return f.router.agrees(now) })
			}
			f.expectUnharmed()
			if _, listed := f.router.Get("dead"); listed {
				t.Error("the router still lists an engine that never came back")
			}
		})
	}
}

func TestRestoreIsNoticedThoughTheWatchSaysNothing(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	replica, c, watch := r.replicaWithKnownWatch()
	saved := newBoot(1, longTTL)
	r.publish(c, "p", saved)
	snapshot, err := r.Save(r.ctx)
	r.must(err)
	for range 10 {
		r.publish(c, "p", newBoot(1, longTTL))
	}
	watch.BlackHole()
	r.must(r.Restore(snapshot))
	r.must(r.StartEtcd(r.ctx))
	r.expect(c, "p", saved)
	r.awaitLog(replica, "reading etcd afresh")
}

func TestRestoreIsNoticedAfterTheNewHistoryOvertakesTheOld(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	absent, c := r.replica()
	_, other := r.replica()
	snapshot, err := r.Save(r.ctx)
	r.must(err)
	r.publish(c, "lost", newBoot(1, longTTL))
	revision := r.status(c).Etcd.Revision

	absent.Cut()
	r.must(r.Restore(snapshot))
	r.must(r.StartEtcd(r.ctx))
	boot := newBoot(1, longTTL)
	r.publish(other, "early", boot)
	for r.status(other).Etcd.Revision < revision+10 {
		r.publish(other, "busy", newBoot(1, longTTL))
	}
	r.Heal()
	r.expect(c, "early", boot)
	_, err = r.lookup(c, "lost")
	r.expectCode(err, engine.CodeNotFound)
}

func TestReplicaRelistsWhenEtcdIsCompactedPastItsWatch(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	replica, c := r.replica()
	_, other := r.replica()
	gone := newBoot(1, longTTL)
	r.publish(c, "gone", gone)
	table := r.router(c)

	replica.Cut()
	r.must(other.Release(r.ctx, gone.Lease, engine.ReasonStopped))
	// Over a slow link, a compaction can land between a listing and its watch.
	var (
		boot   *engine.Registration
		broken time.Time
	)
	eventually(t, "a compaction passes the watch", func() bool {
		if time.Since(broken) > 5*time.Second {
			broken = time.Now()
			replica.Cut()
			r.Heal()
			replica.Links[0].Slow(400 * time.Millisecond)
		}
		boot = newBoot(1, longTTL)
		r.publish(other, "p", boot)
		r.must(r.Compact(r.ctx))
		time.Sleep(50 * time.Millisecond)
		return strings.Contains(replica.Log(), "compacted past the watch")
	})
	r.Heal()
	r.expect(c, "p", boot)
	latest := r.await(other, "p", boot)
	eventually(t, "the router catches up", func() bool { return table.agrees(latest) && slices.Contains(table.states("gone"), engine.Down) })
}

func TestFullQuotaRefusesOnlyWrites(t *testing.T) {
	r := newRig(t, testcluster.Options{Flags: []string{"--quota-backend-bytes", "4194304"}})
	_, c := r.replica()
	const ttl = 5
	boot, leaver := newBoot(2, ttl), newBoot(1, longTTL)
	live := r.register(c, "p", boot)
	r.publish(c, "leaver", leaver)
	table := r.router(c)

	r.must(r.FillQuota(r.ctx))
	waiting := newBoot(1, longTTL)
	eventually(t, "a registration is refused", func() bool {
		_, err := c.Publish(r.ctx, "late", waiting)
		if err == nil {
			t.Fatal("a full etcd took a registration")
		}
		return engine.CodeOf(err) == engine.CodeStoreFull
	})
	late, err := c.RegisterInBackground("late", *waiting)
	r.must(err)
	defer late.Abandon()
	// Neither replica has looked the engine up before, so its data must come from etcd.
	_, newcomer := r.replica()
	r.expect(c, "p", boot)
	r.expect(newcomer, "p", boot)
	if status := r.status(c); len(status.Etcd.Alarms) == 0 {
		t.Errorf("the status shows no alarm: %+v", status.Etcd)
	}
	// The end cannot be recorded, but the engine must leave routing.
	r.expectCode(c.Release(r.ctx, leaver.Lease, engine.ReasonStopped), engine.CodeStoreFull)
	r.awaitCode(c, "leaver", engine.CodeDown)
	time.Sleep((ttl + 1) * time.Second) // Without renewals the lease would lapse, on etcd's own clock.
	r.expect(c, "p", boot)

	r.must(r.FreeQuota(r.ctx))
	r.await(c, "late", waiting)
	if states := table.states("p"); len(states) != 1 || live.Err() != nil {
		t.Errorf("the live engine was seen as %v, and ended with %v", states, live.Err())
	}
}
