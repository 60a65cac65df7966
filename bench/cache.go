package main

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
)

// largeWorkingSet looks up whole engines on a replica whose cache holds a tenth of them.
func largeWorkingSet(ctx context.Context, b *bench) {
	writer := b.startReplica(ctx)
	// At full scale the data is larger than the bound, so a replica that kept it would miss the goal.
	engines := b.scaled(6400, 200)
	b.populate(ctx, writer, engines)
	writer.kill()
	data := engines * engineWorkers * workerBytes
	r := b.startRegistry(ctx, writer.etcd, "--cache-bytes", fmt.Sprint(data/10))
	requests := make([][]byte, engines)
	for i := range requests {
		requests[i] = r.get("/engines/" + boot{engine: i}.name() + "/workers")
	}
	reader := func(name string, pick func() int) *contender {
		return r.contender(name, b.callers(r.address, func(c *conn) error {
			i := pick()
			body, err := c.ask(requests[i])
			return cmp.Or(err, boot{engine: i}.check(body, engineWorkers))
		}))
	}
	var next atomic.Int64
	var (
		random = reader("cache random", func() int { return rand.N(engines) })
		// Going round in order is an LRU's worst case: nothing is there when its turn comes.
		misses = reader("cache misses", func() int { return int(next.Add(1)) % engines })
		hits   = reader("cache hits", func() int { return rand.N(engines / 100) })
	)
	b.race(ctx, hits, misses, random)
	s, peak := r.status(), r.peakRSS()
	title := fmt.Sprintf("%s of workers, a cache of %s: ", size(float64(data)), size(float64(s.Cache.MaxBytes)))
	describe := func(c *contender) string {
		return fmt.Sprintf("%v, median %s, hits %s", &c.tally, span(median(c.medians)), percent(c.hitRate()))
	}
	b.report(row{what: title + "peak RSS", got: size(peak), goal: goal{"under 150 MiB + cache", peak < float64(replicaBound+s.Cache.MaxBytes)}})
	b.report(row{what: title + "random lookups, 32 KiB", got: describe(random)})
	b.report(row{what: title + "misses", got: describe(misses), baseline: "a few engines: " + describe(hits), ratio: misses.rate() / hits.rate()})
}
