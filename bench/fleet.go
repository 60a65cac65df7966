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
	crowd          *crowd
	keys           *directory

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

func smallFleet(ctx context.Context, b *bench) error {
	f := &fleet{bench: b, name: "fleet", engines: b.scaled(2048, 4), leasePerWorker: true, length: b.hold}
	if err := f.run(ctx); err != nil {
		return f.excuse(err)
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
	return nil
}

func bigFleet(ctx context.Context, b *bench) error {
	f := &fleet{bench: b, name: "big fleet", engines: 10 * b.scaled(2048, 4), length: b.bigHold}
	if err := f.run(ctx); err != nil {
		return f.excuse(err)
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
	return nil
}

// excuse makes a collapse a missed goal, as a slow machine is enough to cause one.
func (f *fleet) excuse(err error) error {
	if !errors.Is(err, errCollapse) {
		return err
	}
	f.report(row{what: f.title("all ready"), got: err.Error(), goal: goal{"ready, and held", false}})
	return nil
}

func (f *fleet) workers() float64 { return float64(f.engines * engineWorkers) }

func (f *fleet) title(what string) string { return count(f.workers()) + " workers: " + what }

func (f *fleet) readyText() string {
	return fmt.Sprintf("%s, CPU %s a worker", span(f.ready), span(f.startCPU/f.workers()))
}

func (f *fleet) heldText() string {
	text := fmt.Sprintf("%s, %s false expiries, longest gap between renewals %s", span(f.held.Seconds()), count(f.expired), span(f.crowd.gap().Seconds()))
	if shed := f.crowd.shed.Load(); shed > 0 {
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

func (f *fleet) run(ctx context.Context) (err error) {
	if f.replica, err = f.startReplica(ctx); err != nil {
		return err
	}
	// Both fleets are asked for as many workers, so that both answer from the cache.
	asked := f.scaled(2048, 4)
	f.keys = newDirectory(f.replica, asked, f.engines/asked)
	f.crowd = f.newCrowd(ctx, f.replica)
	for _, phase := range []func(context.Context) error{f.rise, f.idle, f.endure, f.join} {
		if err := phase(f.crowd.life); err != nil {
			return cmp.Or(context.Cause(f.crowd.life), err)
		}
	}
	if f.expired, err = f.crowd.expiries(); err != nil {
		return err
	}
	if err := f.profiled(ctx, f.name+" renewals", f.replica, func() error { return nil }); err != nil {
		return err
	}
	return cmp.Or(f.profileTurn(ctx, f.lookups), context.Cause(f.crowd.life))
}

// rise times the start, until the replica calls every engine ready.
func (f *fleet) rise(ctx context.Context) error {
	templates := shape{leasePerWorker: f.leasePerWorker, ttl: engine.DefaultTTL}.templates(f.secret)
	return f.profiled(ctx, f.name+" start", f.replica, func() error {
		spent, err := f.replica.contender("", nil).meter(func() error {
			began := time.Now()
			f.crowd.start(f.engines, templates)
			for retry.Sleep(ctx, 20*time.Millisecond) {
				waiting, lost := f.crowd.waiting.Load(), f.crowd.lost.Load()
				f.progress.at("%s leases to go, %s lost, %s retries", count(waiting), count(lost), count(f.crowd.shed.Load()))
				late := time.Since(began) > longestStart
				if lost > int64(f.engines*len(templates)) || late && lost+f.crowd.shed.Load() > 0 {
					return fmt.Errorf("%w: after %s, %s leases to go and %s lost", errCollapse, span(time.Since(began).Seconds()), count(waiting), count(lost))
				}
				if late {
					return fmt.Errorf("not ready after %v, with %d leases to go", longestStart, waiting)
				}
				if waiting > 0 {
					continue
				}
				if s, err := f.replica.status(); err != nil || s.Engines[engine.Ready] == f.engines {
					f.ready = time.Since(began).Seconds()
					return err
				}
			}
			return ctx.Err()
		})
		f.startCPU = spent.cpu
		return err
	})
}

// idle finds the cost of a renewal, in one interval without lookups.
func (f *fleet) idle(ctx context.Context) error {
	f.progress.at("renewals alone")
	var (
		inEtcd   counters
		renewals float64
	)
	inReplica, err := (&contender{servers: []pid{f.replica.pid}}).meter(func() (err error) {
		inEtcd, err = (&contender{servers: []pid{f.replica.etcd.pid}}).meter(func() error {
			began, before := time.Now(), f.crowd.renewals.Load()
			retry.Sleep(ctx, renewalInterval)
			renewals = float64(f.crowd.renewals.Load() - before)
			f.renewalRate = renewals / time.Since(began).Seconds()
			return ctx.Err()
		})
		return err
	})
	f.renewalCPU, f.etcdCPU = inReplica.cpu/renewals, inEtcd.cpu/renewals
	return err
}

// lookUp lets a lookup be refused only where a lease has lapsed, which the table then shows.
func (f *fleet) lookUp(c *conn, key int) error {
	r, err := c.do(f.keys.requests[key])
	if err != nil {
		return err
	}
	if r.status == http.StatusConflict || r.status == http.StatusGone {
		if f.crowd.hasExpired() {
			return errShed
		}
	}
	return cmp.Or(r.failure(), f.keys.current(key).check(r.body, 1))
}

// endure holds the fleet while lookups take all the CPU that renewals leave.
func (f *fleet) endure(ctx context.Context) error {
	began := time.Now()
	f.progress.at("filling the cache")
	if err := f.forEach(ctx, f.replica.address, len(f.keys.requests), func(c *conn, key int) error {
		if err := f.lookUp(c, key); !errors.Is(err, errShed) {
			return err
		}
		return nil
	}); err != nil {
		return err
	}
	f.lookups = f.replica.contender(f.name+" lookups", f.callers(f.replica.address, func(c *conn) error { return f.lookUp(c, f.keys.anyKey()) }))
	var sizes []float64
	for len(sizes) < f.repeats || time.Since(began) < f.length {
		f.progress.at("held %.0f of %.0f s, %s leases lost", time.Since(began).Seconds(), f.length.Seconds(), count(f.crowd.lost.Load()))
		if err := f.lookups.turn(ctx, f.round); err != nil {
			return err
		}
		u, err := f.replica.usage()
		if err != nil {
			return err
		}
		sizes, f.peak = append(sizes, u.rss), u.peak
	}
	if f.lookups.answered == 0 {
		return fmt.Errorf("every lookup was %w", errShed)
	}
	f.held, f.steady = time.Since(began), median(sizes[len(sizes)/2:])
	s, err := f.replica.status()
	u, usageErr := f.replica.etcd.usage()
	metrics := scrapeOf(f.replica.etcd.address)
	f.cache, f.etcdRSS, f.etcdSize = float64(s.Cache.Bytes), u.rss, metrics.sum("etcd_mvcc_db_total_size_in_bytes", "")
	return errors.Join(err, usageErr, metrics.err)
}

// join times new replicas, from exec to a first lookup, while the fleet renews.
func (f *fleet) join(ctx context.Context) error {
	var times []float64
	for left := min(f.repeats, 3); left > 0; left-- {
		f.progress.at("starting a new replica")
		began := time.Now()
		r, err := f.startRegistry(ctx, f.replica.etcd)
		if err != nil {
			return err
		}
		c := f.connect(r.address)
		if err := await(ctx, "the new replica answers", func() error { return f.lookUp(c, f.keys.anyKey()) }); err != nil {
			return err
		}
		times = append(times, time.Since(began).Seconds())
		if left == 1 {
			err = f.weigh(ctx, r)
		}
		if r.kill(); err != nil {
			return err
		}
	}
	f.joins = median(times)
	return nil
}

// weigh finds a new replica's memory and, once, what the connections that the
// crowd does without would add to it.
func (f *fleet) weigh(ctx context.Context, r *registry) error {
	before, err := r.usage()
	if f.freshRSS = before.rss; err != nil || !f.leasePerWorker {
		return err
	}
	connections := f.scaled(4096, 64)
	for range connections {
		if _, err := f.connect(r.address).insist(ctx, r.get("/engines/"+boot{}.name()+"?consistency=cached")); err != nil {
			return err
		}
	}
	after, err := r.usage()
	f.eachConnection = (after.rss - before.rss) / float64(connections)
	return err
}
