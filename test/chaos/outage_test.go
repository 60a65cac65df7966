package chaos

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// fleet is a few engines and a router, all on two replicas.
type fleet struct {
	*rig
	client *client.Client
	router *router
	boots  map[string]*engine.Registration
	live   map[string]*client.Registration
	first  map[string]engine.Summary
}

func (r *rig) fleet() *fleet {
	r.t.Helper()
	// A replica that joins a settled one skips its settling time.
	seed, _ := r.replica()
	a, first := r.replica("--settle", settle)
	b, second := r.replica("--settle", settle)
	eventually(r.t, "both replicas are settled", func() bool { return r.status(first).Settled && r.status(second).Settled })
	seed.Kill()
	r.Replicas = r.Replicas[1:]
	f := &fleet{
		rig: r, client: r.connect(a.URL, b.URL),
		boots: map[string]*engine.Registration{}, live: map[string]*client.Registration{}, first: map[string]engine.Summary{},
	}
	for i := range 4 {
		name := fmt.Sprint("p", i)
		f.boots[name] = newBoot(2, shortTTL)
		f.live[name] = r.register(r.connect(r.Replicas[i%2].URL, r.Replicas[1-i%2].URL), name, f.boots[name])
		f.first[name] = f.live[name].Status().Engine
	}
	f.router = r.router(f.client)
	return f
}

// expectUnharmed waits for the registry to settle. Every engine must be back as
// it was, and the router must never have noticed.
func (f *fleet) expectUnharmed() {
	f.t.Helper()
	for name, boot := range f.boots {
		now := f.await(f.client, name, boot)
		eventually(f.t, "the router is settled", func() bool { return f.router.agrees(now) })
		if now.Generation != f.first[name].Generation {
			f.t.Errorf("%s went from generation %d to %d", name, f.first[name].Generation, now.Generation)
		}
		if err := f.live[name].Err(); err != nil {
			f.t.Errorf("%s gave up: %v", name, err)
		}
		if states := f.router.states(name); !slices.Equal(states, []engine.State{engine.Ready}) {
			f.t.Errorf("the router saw %s as %v", name, states)
		}
	}
}

func TestFleetOutlivesAnOutageOfEtcdAndThenOfEveryReplica(t *testing.T) {
	const outage = 3 * shortTTL * time.Second
	r := newRig(t, testcluster.Options{})
	f := r.fleet()

	r.FreezeEtcd()
	time.Sleep(outage)
	if f.router.Status().Settled {
		t.Error("the router was not told that it may be behind")
	}
	r.must(r.StartEtcd(r.ctx))
	f.expectUnharmed()

	for _, replica := range r.Replicas {
		replica.Kill()
	}
	time.Sleep(outage)
	eventually(t, "every lease has lapsed", func() bool { return r.keys("view/lease/") == 0 })
	for _, replica := range r.Replicas {
		r.must(replica.Resume(r.ctx))
	}
	f.expectUnharmed()
}

func TestLiveEnginesReturnWhenAFrozenLeaderWakesAndEveryLeaseGoes(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	f := r.fleet()
	old, successor := newBoot(1, shortTTL), newBoot(1, shortTTL)
	old.Generation = r.publish(f.client, "replaced", old).Generation
	leader, err := r.Leader(r.ctx)
	r.must(err)

	leader.Freeze()
	r.register(f.client, "replaced", successor)
	time.Sleep(2 * shortTTL * time.Second)
	r.must(r.StartEtcd(r.ctx))
	f.expectUnharmed()

	// Whether a waking leader revokes the leases is a race inside etcd, so do it here too.
	etcd := r.etcd()
	leases, err := etcd.Leases(r.ctx)
	r.must(err)
	for _, lease := range leases.Leases {
		_, _ = etcd.Revoke(r.ctx, lease.ID) // It may have lapsed since the listing.
	}
	_, err = f.client.Register(r.ctx, "replaced", *old)
	r.expectCode(err, engine.CodeSuperseded)
	eventually(t, "the router is warned", func() bool { return !f.router.Status().Settled })
	f.expectUnharmed()
	r.await(f.client, "replaced", successor)
}

func TestReplicaWithoutEtcdAnswersFromMemoryAndSaysSo(t *testing.T) {
	t.Parallel()
	for name, sever := range map[string]func(*testcluster.Replica){
		"refused": (*testcluster.Replica).Cut, "black hole": (*testcluster.Replica).BlackHole,
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, testcluster.Options{Members: 1})
			replica, c := r.replica()
			_, other := r.replica()
			held, successor := newBoot(2, longTTL), newBoot(2, longTTL)
			r.publish(c, "held", held)
			r.publish(c, "never-read", newBoot(2, longTTL))
			r.expect(c, "held", held)
			table := r.router(c)

			sever(replica)
			replaced := r.publish(other, "held", successor)
			r.publish(other, "new", newBoot(1, longTTL))
			for _, reader := range []*client.Client{c, c.Cached()} {
				found, freshness, err := reader.Lookup(r.ctx, client.LookupQuery{Name: "held"})
				r.must(err)
				if !holds(found, held) || !freshness.Stale || freshness.Age <= 0 || freshness.Settled {
					t.Errorf("got boot %s with %+v, want the old boot marked stale", found.Engine.BootID, freshness)
				}
				list, freshness, err := reader.List(r.ctx, client.ListQuery{})
				r.must(err)
				if len(list.Engines) != 2 || list.Settled || !freshness.Stale {
					t.Errorf("listed %d engines with %+v, want 2 marked stale", len(list.Engines), freshness)
				}
				for _, notHeld := range []client.LookupQuery{
					{Name: "new"}, {Name: "never-read"}, {Name: "held", Conditions: client.Conditions{BootID: successor.BootID}},
				} {
					_, _, err = reader.Lookup(r.ctx, notHeld)
					r.expectCode(err, engine.CodeUnavailable)
				}
			}
			_, err := c.Publish(r.ctx, "late", newBoot(1, longTTL))
			r.expectCode(err, engine.CodeUnavailable)
			eventually(t, "the router is warned", func() bool { s := table.Status(); return s.Connected && !s.Settled })
			// Otherwise an outage of etcd would take every replica out of the load balancer.
			r.must(replica.Probe(r.ctx, "/readyz"))

			r.Heal()
			r.expect(c, "held", successor)
			eventually(t, "the router catches up", func() bool { return table.agrees(replaced) })
		})
	}
}

func TestReplicaStartsWhileEtcdIsAway(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	first, c := r.replica()
	boot := newBoot(1, longTTL)
	r.publish(c, "p", boot)
	r.KillEtcd()

	late, c := r.idleReplica()
	r.must(late.Start())
	eventually(t, "the replica listens", func() bool { return late.Probe(r.ctx, "/healthz") == nil })
	if late.Probe(r.ctx, "/readyz") == nil {
		t.Error("a replica that holds nothing says that it is ready")
	}
	_, _, err := c.List(r.ctx, client.ListQuery{})
	r.expectCode(err, engine.CodeUnavailable)
	_, err = c.Renew(r.ctx, boot.Lease)
	r.expectCode(err, engine.CodeUnavailable)
	for _, err := range c.Watch(r.ctx, client.Filter{}) {
		r.expectCode(err, engine.CodeUnavailable)
	}
	r.awaitLog(first, "etcd is unreachable")
	r.must(first.Probe(r.ctx, "/readyz"))

	r.must(r.StartEtcd(r.ctx))
	r.must(late.Resume(r.ctx))
	r.expect(c, "p", boot)
}

func TestARunOfElectionsIsNotSettled(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	_, c := r.replica("--settle", settle)
	eventually(t, "the replica has settled", func() bool { return r.status(c).Settled })
	r.publish(c, "dead", newBoot(1, 4))
	for began := time.Now(); time.Since(began) < 10*time.Second; time.Sleep(time.Second) {
		leader, err := r.Leader(r.ctx)
		r.must(err)
		next := r.Members[(slices.Index(r.Members, leader)+1)%len(r.Members)]
		status, err := next.Client.Status(r.ctx, next.Addr)
		r.must(err)
		_, _ = leader.Client.MoveLeader(r.ctx, status.Header.MemberId) // If it fails, the engine expires, which is as good.
	}
	if s, freshness, err := c.Get(r.ctx, "dead"); err == nil && s.State == engine.Ready && freshness.Settled {
		t.Error("an engine that has been dead for two TTLs is ready, and the registry is settled")
	}
	r.awaitCode(c, "dead", engine.CodeDown)
}
