package feed

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

const (
	slowestJob = 8 * time.Second
	// hangFor is how long the router tries to add an engine that it cannot reach.
	hangFor    = 40 * time.Second
	retryPause = 2 * time.Second
)

// routerKinds are modelled on the real ones.
var routerKinds = map[string]feed.Traits{
	"sglang-router": {MixesModels: true, HandsOver: true, BlamesBothSides: true, JobSlots: 10},
	"smg":           {ObeysLabels: true, HandsOver: true, JobSlots: 200},
	"vllm-router":   {HandsOver: true},
	"llm-d":         {MixesModels: true, PairsBoth: true, ObeysLabels: true, PairsLoneDecoders: true, Atomic: true},
}

// router is the model. Its jobs take a random time, end in any order, and fail now and then.
type router struct {
	feed.Traits
	random *rand.Rand
	// workers and jobs are by URL.
	workers map[string]feed.Worker
	jobs    map[string]*job
	// faulty makes jobs slow, or fail.
	faulty  bool
	reaches func(feed.Worker) bool
	// changed is called after each change of workers.
	changed func()
}

type job struct {
	worker        feed.Worker
	remove, fails bool
	started, ends time.Time
}

func (r *router) restart() { r.workers, r.jobs = map[string]feed.Worker{}, map[string]*job{} }

func (r *router) list(now time.Time) feed.Listing {
	listing := feed.Listing{Traits: r.Traits}
	for _, url := range slices.Sorted(maps.Keys(r.workers)) {
		w := r.workers[url]
		listed := feed.Recall(feed.Worker{URL: url, Role: w.Role, Pool: w.Pool}, w.Mark(owner))
		listed.Healthy = true
		if j := r.jobs[url]; j != nil && j.remove {
			listed.Phase = feed.Leaving
		}
		listing.Workers = append(listing.Workers, listed)
	}
	for _, url := range slices.Sorted(maps.Keys(r.jobs)) {
		if j := r.jobs[url]; !j.remove {
			listed := feed.Listed{Worker: j.worker, Owner: owner, Phase: feed.Arriving}
			if now.Sub(j.started) > feed.StuckAfter {
				listed.Phase = feed.Stuck
			}
			listing.Workers = append(listing.Workers, listed)
		}
	}
	return listing
}

// apply returns the URLs for which it was given a second change at a time, or one that does not fit what it has.
func (r *router) apply(c feed.Changes, now time.Time) (misused []string) {
	if r.Atomic {
		clear(r.workers)
		for _, w := range slices.Concat(c.Keep, c.Add, c.Relabel) {
			r.workers[w.URL] = w
		}
		r.changed()
		return nil
	}
	queue := func(w feed.Worker, mustHave, remove bool) {
		if _, has := r.workers[w.URL]; has != mustHave || r.jobs[w.URL] != nil {
			misused = append(misused, w.URL)
		}
		j := &job{worker: w, remove: remove, started: now, ends: now.Add(r.duration())}
		if !mustHave && !r.reaches(w) {
			j.fails, j.ends = true, now.Add(hangFor)
		} else if r.faulty && r.random.IntN(8) == 0 {
			j.fails, j.ends = true, now.Add(retryPause)
		}
		r.jobs[w.URL] = j
	}
	for _, removal := range c.Remove {
		queue(removal.Worker, true, true)
	}
	for _, w := range c.Relabel {
		queue(w, true, false)
	}
	for _, w := range c.Add {
		queue(w, false, false)
	}
	for _, h := range c.HandOvers {
		var pair []feed.Worker
		for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
			if i := slices.IndexFunc(h.To, func(w feed.Worker) bool { return w.Role == role }); i >= 0 {
				pair = append(pair, h.To[i])
			}
		}
		if slices.ContainsFunc(pair, func(w feed.Worker) bool { return !r.reaches(w) }) {
			continue
		}
		for _, w := range h.From {
			delete(r.workers, w.URL)
			delete(r.jobs, w.URL)
		}
		for _, w := range pair {
			queue(w, false, false)
		}
	}
	return misused
}

func (r *router) duration() time.Duration {
	if r.faulty && r.random.IntN(4) == 0 {
		return time.Duration(r.random.Int64N(int64(slowestJob)))
	}
	return time.Duration(r.random.Int64N(int64(time.Second)))
}

// work ends the jobs that are due.
func (r *router) work(now time.Time) {
	urls := slices.Sorted(maps.Keys(r.jobs))
	r.random.Shuffle(len(urls), func(i, j int) { urls[i], urls[j] = urls[j], urls[i] })
	for _, url := range urls {
		j := r.jobs[url]
		if j.ends.After(now) {
			continue
		}
		delete(r.jobs, url)
		switch {
		case j.fails:
		case j.remove:
			delete(r.workers, url)
		default:
			r.workers[url] = j.worker
		}
		r.changed()
	}
}

// pairs yields each prefill and decode that the router could give one request.
func (r *router) pairs(yield func(p, d feed.Worker) bool) {
	for _, d := range r.workers {
		lone := r.PairsLoneDecoders
		for _, p := range r.workers {
			lone = lone && (p.Role != engine.Prefill || p.Pool != d.Pool)
		}
		for _, p := range r.workers {
			if (r.meets(p, d) || lone && p.Role == engine.Prefill && d.Role == engine.Decode) && !yield(p, d) {
				return
			}
		}
	}
}

func (r *router) meets(p, d feed.Worker) bool {
	apart := r.ObeysLabels && p.Pool != "" && d.Pool != "" && p.Pool != d.Pool
	return p.Role == engine.Prefill && d.Role == engine.Decode && !apart && (r.MixesModels || p.Model == d.Model)
}

func (r *router) has(w feed.Worker) bool {
	there := r.workers[w.URL]
	return slices.Equal(there.Boots, w.Boots) && there.Pool == w.Pool
}
