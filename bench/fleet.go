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

const (
	fullHold = 5 * time.Minute
	// replicaBound is the memory that a replica may have beside its cache.
	replicaBound = 150 << 20
	// longestStart is when a fleet that has not come up is given up on.
	longestStart = 5 * time.Minute
)

// errCollapse is a fleet that the server had no time both to register and to renew.
var errCollapse = errors.New("never ready")

// fleet is many engines that start at once on one replica, and are then held under lookups.
type fleet struct {
	*bench
	name           string
	engines        int
	leasePerWorker bool
	length         time.Duration
	replica        *registry
	processes      *simulatedFleet
	keys           *lookupSet

	// The figures are in seconds and bytes.
	ready, startCPU, joins   float64
	lookups                  *contender
	held                     time.Duration
	expired                  float64
	steady, peak, cache      float64
	renewalRate              float64
	renewalCPU, etcdCPU      float64
	etcdSize, etcdRSS        float64
	freshRSS, eachConnection float64
}

func smallFleet(ctx context.Context, b *bench) {
	f := &fleet{bench: b, name: "fleet", engines: b.scaled(2048, 4), leasePerWorker: true, length: b.hold}
	if !f.run(ctx) {
		return
	}
	b.small = f
	bound := replicaBound + f.cache
	f.report(row{what: f.title("a lease each, all ready"), got: f.readyText(), goal: goal{"within 15 s", f.ready <= 15}})
	f.report(row{what: f.title("held"), got: f.heldText(), goal: goal{"5 minutes, no false expiry", f.expired == 0 && f.held >= fullHold}})
	f.report(row{what: f.title("lookups meanwhile"), got: f.lookups.String()})
	f.report(row{what: f.title("replica RSS, steady"), got: f.memoryText(f.steady), goal: goal{"under 150 MiB + cache", f.steady < bound}})
	f.report(row{what: f.title("replica RSS, peak"), got: f.memoryText(f.peak), goal: goal{"under 150 MiB + cache", f.peak < bound}})
	f.report(row{what: f.title("a new replica serves"), got: span(f.joins), goal: goal{"within 2 s", f.joins <= 2}})
	f.reportCosts()
}

func bigFleet(ctx context.Context, b *bench) {
	f := &fleet{bench: b, name: "big fleet", engines: 10 * b.scaled(2048, 4), length: b.bigHold}
	if !f.run(ctx) {
		return
	}
	b.big = f
	// Run by itself, this measure has nothing to be compared with.
	small := cmp.Or(b.small, f)
	against := func(what, got, baseline string, ratio float64, want func(float64) goal) {
		r := row{what: f.title(what), got: got}
		if b.small != nil {
			r.baseline, r.ratio, r.goal = "small fleet: "+baseline, ratio, want(ratio)
		}
		f.report(r)
	}
	against("a lease an engine, all ready", f.readyText(), span(small.ready), f.ready/small.ready, atMost(10))
	f.report(row{what: f.title("held"), got: f.heldText(), goal: goal{"no false expiry", f.expired == 0}})
	against("lookups meanwhile", f.lookups.String(), count(small.lookups.rate())+"/s", f.lookups.rate()/small.lookups.rate(), atLeast(0.9))
	against("replica RSS, steady", f.memoryText(f.steady), size(small.steady), f.steady/small.steady, atMost(10))
	against("replica RSS, peak", f.memoryText(f.peak), size(small.peak), f.peak/small.peak, atMost(10))
	against("a new replica serves", span(f.joins), span(small.joins), f.joins/small.joins, atMost(10))
	f.reportCosts()
}

func (f *fleet) workers() float64 { return float64(f.engines * engineWorkers) }

func (f *fleet) title(what string) string { return count(f.workers()) + " workers: " + what }

func (f *fleet) readyText() string {
	return fmt.Sprintf("%s, CPU %s a worker", span(f.ready), span(f.startCPU/f.workers()))
}

func (f *fleet) heldText() string {
	text := fmt.Sprintf("%s, %s false expiries, longest gap between renewals %s", span(f.held.Seconds()), count(f.expired), span(f.processes.gap().Seconds()))
	if shed := f.processes.shed.Load(); shed > 0 {
		text += fmt.Sprintf(", %s retries", count(shed))
	}
	return text
}

func (f *fleet) memoryText(rss float64) string {
	return fmt.Sprintf("%s, with %s cached", size(rss), size(f.cache))
}

func (f *fleet) reportCosts() {
	f.report(row{what: f.title("renewals"), got: fmt.Sprintf("%s/s, CPU %s in the replica and %s in etcd", count(f.renewalRate), span(f.renewalCPU), span(f.etcdCPU))})
	f.report(row{what: f.title("bytes a worker"), got: fmt.Sprintf("new replica's RSS %s; etcd's database %s and RSS %s",
		size(f.freshRSS/f.workers()), size(f.etcdSize/f.workers()), size(f.etcdRSS/f.workers()))})
	if f.eachConnection != 0 {
		f.report(row{what: "Replica RSS for each open connection", got: size(f.eachConnection)})
	}
}

// run reports whether the fleet came up. A collapse is only a missed goal, as a
// slow machine is enough to cause one.
func (f *fleet) run(ctx context.Context) bool {
	f.replica = f.startReplica(ctx)
	// Both fleets are asked for as many workers, so that both answer from the cache.
	asked := f.scaled(2048, 4)
	f.keys = newLookupSet(f.replica, asked, f.engines/asked)
	f.processes = f.newSimulatedFleet(ctx, f.replica)
	ctx = f.processes.ctx
	err := attempt(func() {
		f.timeStart(ctx)
		f.measureRenewals(ctx)
		f.holdUnderLookups(ctx)
		f.timeNewReplicas(ctx)
		f.expired = must(f.processes.expiries())
		f.profiled(ctx, f.name+" renewals", f.replica, func() {})
		f.profileTurn(ctx, f.lookups)
	})
	err = cmp.Or(context.Cause(ctx), err)
	if errors.Is(err, errCollapse) {
		f.report(row{what: f.title("all ready"), got: err.Error(), goal: goal{"ready, and held", false}})
		return false
	}
	check(err)
	return true
}

// timeStart times the start, until the replica calls every engine ready.
func (f *fleet) timeStart(ctx context.Context) {
	templates := shape{leasePerWorker: f.leasePerWorker, ttl: engine.DefaultTTL}.templates(f.secret)
	f.profiled(ctx, f.name+" start", f.replica, func() {
		before, began := cpuSeconds(f.replica.pid, f.replica.etcd.pids[0]), time.Now()
		f.processes.start(f.engines, templates)
		for ready := false; !ready; {
			retry.Sleep(ctx, 20*time.Millisecond)
			check(ctx.Err())
			waiting, lost := f.processes.waiting.Load(), f.processes.lost.Load()
			f.progress.at("%s leases to go, %s lost, %s retries", count(waiting), count(lost), count(f.processes.shed.Load()))
			late := time.Since(began) > longestStart
			if lost > int64(f.engines*len(templates)) || late && lost+f.processes.shed.Load() > 0 {
				failf("%w: after %s, %s leases to go and %s lost", errCollapse, span(time.Since(began).Seconds()), count(waiting), count(lost))
			}
			if late {
				failf("not ready after %v, with %d leases to go", longestStart, waiting)
			}
			ready = waiting <= 0 && f.replica.status().Engines[engine.Ready] == f.engines
		}
		f.ready = time.Since(began).Seconds()
		f.startCPU = cpuSeconds(f.replica.pid, f.replica.etcd.pids[0]) - before
	})
}

// measureRenewals finds the cost of a renewal, in one interval without lookups.
func (f *fleet) measureRenewals(ctx context.Context) {
	f.progress.at("renewals alone")
	inReplica, inEtcd := cpuSeconds(f.replica.pid), cpuSeconds(f.replica.etcd.pids[0])
	began, before := time.Now(), f.processes.renewals.Load()
	retry.Sleep(ctx, renewalInterval)
	check(ctx.Err())
	renewals := float64(f.processes.renewals.Load() - before)
	f.renewalRate = renewals / time.Since(began).Seconds()
	f.renewalCPU = (cpuSeconds(f.replica.pid) - inReplica) / renewals
	f.etcdCPU = (cpuSeconds(f.replica.etcd.pids[0]) - inEtcd) / renewals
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
	began := time.Now()
	f.progress.at("filling the cache")
	f.forEach(ctx, f.replica.address, len(f.keys.requests), func(c *conn, key int) error {
		if err := f.lookUp(c, key); !errors.Is(err, errShed) {
			return err
		}
		return nil
	})
	f.lookups = f.replica.contender(f.name+" lookups", f.callers(f.replica.address, func(c *conn) error { return f.lookUp(c, f.keys.anyKey()) }))
	var sizes []float64
	for len(sizes) < f.repeats || time.Since(began) < f.length {
		f.progress.at("held %.0f of %.0f s, %s leases lost", time.Since(began).Seconds(), f.length.Seconds(), count(f.processes.lost.Load()))
		check(f.lookups.turn(ctx, f.round))
		sizes, f.peak = append(sizes, f.replica.rss()), f.replica.peakRSS()
	}
	if f.lookups.answered == 0 {
		failf("every lookup was %w", errShed)
	}
	f.held, f.steady = time.Since(began), median(sizes[len(sizes)/2:])
	f.cache, f.etcdRSS = float64(f.replica.status().Cache.Bytes), f.replica.etcd.pids[0].rss()
	f.etcdSize = must(metric(f.replica.etcd.addresses[0], "etcd_mvcc_db_total_size_in_bytes"))
}

// timeNewReplicas times new replicas, from exec to a first lookup, while the fleet renews.
func (f *fleet) timeNewReplicas(ctx context.Context) {
	var times []float64
	for left := min(f.repeats, 3); left > 0; left-- {
		f.progress.at("starting a new replica")
		began := time.Now()
		r := f.startRegistry(ctx, f.replica.etcd)
		c := f.connect(r.address)
		check(await(ctx, "the new replica answers", func() error { return f.lookUp(c, f.keys.anyKey()) }))
		times = append(times, time.Since(began).Seconds())
		if left == 1 {
			f.measureMemory(ctx, r)
		}
		r.kill()
	}
	f.joins = median(times)
}

// measureMemory finds a new replica's memory and, once, what each connection adds to it:
// real processes have one each, where the simulated ones share a pool.
func (f *fleet) measureMemory(ctx context.Context, r *registry) {
	f.freshRSS = r.rss()
	if !f.leasePerWorker {
		return
	}
	connections := f.scaled(4096, 64)
	for range connections {
		must(f.connect(r.address).askUntilServed(ctx, r.get("/engines/"+boot{}.name()+"?consistency=cached")))
	}
	f.eachConnection = (r.rss() - f.freshRSS) / float64(connections)
}
