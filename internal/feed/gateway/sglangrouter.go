package gateway

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

const (
	// removalLead is how long before the new pair is due the old one is removed.
	removalLead = 100 * time.Millisecond
	// An addition's time varies, so each is asked for several times, and the first to end after its placeholder has gone
	// succeeds. The pause is shorter than the default retries last, and the rounds leave job slots for the removals.
	rounds, roundPause = 3, 200 * time.Millisecond
	// placeholderModel keeps a router with --enable-igw from sending a placeholder any request.
	placeholderModel = "kvregistry-placeholder"
)

// handOverByPlaceholders hides the time that sglang-router takes to add a worker. It always waits for the
// engine's /health, which takes SGLang a second, while its default retries cover a gap of only 0.4 s.
//
// So the new pair's additions start while the old pair still serves, and placeholders keep that safe. A placeholder is
// the same URL as a regular worker, which is never paired, and an addition that finds its URL taken fails. The
// placeholders go only when the old pool has gone. A feed that is late, or dies, thus makes a longer gap and no wrong pair.
func (r *router) handOverByPlaceholders(ctx context.Context, h feed.HandOver) error {
	pair, _ := workerapi.FirstPair(h.To)
	lastPair, others := workerapi.FirstPair(h.From)
	additionTakes, ok := r.addPlaceholders(ctx, pair)
	if !ok {
		return errNotAdded
	}
	if !r.removeNow(ctx, others) {
		return errNotRemoved
	}
	early, started := additionTakes > roundPause, time.Now()
	lastDue := started
	for round := 0; early && round < rounds && time.Since(started)+roundPause < additionTakes; round++ {
		time.Sleep(time.Until(started.Add(time.Duration(round) * roundPause)))
		lastDue = time.Now().Add(additionTakes)
		for _, w := range pair {
			_, _ = r.Post(ctx, r.NewEntry(w)) // If all fail, a later step adds the worker.
		}
	}
	if early {
		time.Sleep(time.Until(started.Add(additionTakes - removalLead)))
	}
	removed := r.removeNow(ctx, lastPair) && r.removeNow(ctx, pair)
	for _, w := range pair {
		if early && (!removed || time.Now().Before(lastDue)) {
			r.Expect(w, lastDue.Add(additionTakes)) // The job's id has gone with the placeholder.
		} else if removed {
			r.add(ctx, w, r.NewEntry(w))
		}
	}
	if !removed {
		return errNotRemoved
	}
	return nil
}

// addPlaceholders returns how long the router took for the quickest. It also shows that the router reaches the engines.
func (r *router) addPlaceholders(ctx context.Context, workers []feed.Worker) (took time.Duration, ok bool) {
	started := time.Now()
	for _, w := range workers {
		placeholder := feed.Worker{URL: w.URL, Role: engine.Both}
		e := r.NewEntry(placeholder)
		if r.inner > 1 {
			e.Model = placeholderModel
		}
		r.add(ctx, placeholder, e)
	}
	ok = r.Await(ctx, handOverTimeout, workers, func(entries []workerapi.Entry) bool {
		if took == 0 && workerapi.Routed(entries) {
			took = time.Since(started)
		}
		return workerapi.Routed(entries)
	})
	return took, ok
}

func (r *router) removeNow(ctx context.Context, workers []feed.Worker) bool {
	r.Remove(ctx, workers...)
	return r.Await(ctx, handOverTimeout, workers, workerapi.Gone)
}
