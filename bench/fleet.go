package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// fleet is many workers with a lease each on one replica, which renew and are looked up.
type fleet struct {
	*bench
	engines   int
	replica   *registry
	processes *simulatedFleet
	keys      *lookupSet
}

func steadyFleet(ctx context.Context, b *bench) {
	f := &fleet{bench: b, engines: b.scaled(2048, 4), replica: b.startReplica(ctx)}
	f.keys, f.processes = newLookupSet(f.replica, f.engines), b.newSimulatedFleet(ctx, f.replica)
	ctx = f.processes.ctx
	err := attempt(func() {
		f.register(ctx)
		f.profiled(ctx, "fleet renewals", f.replica, func() { f.measureRenewals(ctx) })
		f.holdUnderLookups(ctx)
		f.measureNewReplica(ctx)
	})
	check(context.Cause(ctx))
	check(err)
}

func (f *fleet) workers() float64 { return float64(f.engines * engineWorkers) }

func (f *fleet) reportf(what, format string, args ...any) {
	f.report(row{what: count(f.workers()) + " workers: " + what, got: fmt.Sprintf(format, args...)})
}

// register returns when the replica calls every engine ready.
func (f *fleet) register(ctx context.Context) {
	f.processes.start(f.engines, shape{leasePerWorker: true, ttl: engine.DefaultTTL}.templates(f.secret))
	check(await(ctx, "the fleet is ready", func() error {
		waiting := f.processes.waiting.Load()
		f.progress.at("%s leases to go, %s lost", count(waiting), count(f.processes.lost.Load()))
		if waiting > 0 || f.replica.status().Engines[engine.Ready] < f.engines {
			return fmt.Errorf("%d leases to go", waiting)
		}
		return nil
	}))
}

// measureRenewals finds the cost of a renewal, in one interval without lookups.
func (f *fleet) measureRenewals(ctx context.Context) {
	f.progress.at("renewals alone")
	replica, store := f.replica.pid, f.replica.etcd.pids[0]
	inReplica, inEtcd := cpuSeconds(replica), cpuSeconds(store)
	began, before := time.Now(), f.processes.renewals.Load()
	retry.Sleep(ctx, renewalInterval)
	check(ctx.Err())
	renewals := float64(f.processes.renewals.Load() - before)
	f.reportf("renewals", "%s/s, CPU %s each in the replica and %s in etcd", count(renewals/time.Since(began).Seconds()),
		span((cpuSeconds(replica)-inReplica)/renewals), span((cpuSeconds(store)-inEtcd)/renewals))
}

// lookUp lets a lookup be refused only where a lease has lapsed, which the table then shows.
func (f *fleet) lookUp(c *conn, key int) error {
	r, err := c.do(f.keys.requests[key])
	if err != nil {
		return err
	}
	if r.status == http.StatusConflict || r.status == http.StatusGone {
		if f.processes.hasExpired() {
			return errShed
		}
	}
	return cmp.Or(r.failure(), f.keys.current(key).check(r.body, 1))
}

// holdUnderLookups holds the fleet while lookups take all the CPU that renewals leave.
func (f *fleet) holdUnderLookups(ctx context.Context) {
	f.progress.at("filling the cache")
	f.forEach(ctx, f.replica.address, len(f.keys.requests), func(c *conn, key int) error {
		if err := f.lookUp(c, key); !errors.Is(err, errShed) {
			return err
		}
		return nil
	})
	lookups := f.replica.contender("fleet lookups", f.callers(f.replica.address, func(c *conn) error { return f.lookUp(c, f.keys.anyKey()) }))
	for began := time.Now(); time.Since(began) < f.hold; {
		f.progress.at("held %.0f of %.0f s", time.Since(began).Seconds(), f.hold.Seconds())
		check(lookups.turn(ctx, f.round))
	}
	if lookups.answered == 0 {
		failf("every lookup was %w", errShed)
	}
	f.reportf("lookups beside the renewals", "%v, %s false expiries", lookups, count(must(f.processes.expiries())))
	f.reportf("the replica's peak RSS", "%s, with %s cached", size(f.replica.peakRSS()), size(float64(f.replica.status().Cache.Bytes)))
	database := must(metric(f.replica.etcd.addresses[0], "etcd_mvcc_db_total_size_in_bytes"))
	f.reportf("etcd", "a database of %s, RSS %s", size(database), size(f.replica.etcd.pids[0].rss()))
	f.profileTurn(ctx, lookups)
}

// measureNewReplica times a replica from exec to its first lookup, and finds what each connection
// adds to its memory: real workers have a connection each, where the simulated ones share a pool.
func (f *fleet) measureNewReplica(ctx context.Context) {
	f.progress.at("starting a new replica")
	began := time.Now()
	r := f.startRegistry(ctx, f.replica.etcd)
	c := f.connect(r.address)
	check(await(ctx, "the new replica answers", func() error { return f.lookUp(c, f.keys.anyKey()) }))
	took, rss, connections := time.Since(began), r.rss(), f.scaled(4096, 64)
	for range connections {
		must(f.connect(r.address).askUntilServed(ctx, r.get("/engines/"+boot{}.name()+"?consistency=cached")))
	}
	f.reportf("a new replica", "serves after %s, RSS %s and %s more a connection",
		span(took.Seconds()), size(rss), size((r.rss()-rss)/float64(connections)))
}
