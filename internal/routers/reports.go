package routers

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// objection says why a boot is out of routing, or "" if it is ready or lapsed leases can explain it.
func objection(s *engine.Summary) string {
	switch {
	case s.EndedForGood():
		return "has ended: " + s.Reason
	case s.Drain != nil:
		return "is drained"
	case s.Cordon != nil:
		return cordonObjection(s.Cordon.Host)
	case s.State == engine.Draining, s.State == engine.Unready:
		return "is " + string(s.State)
	default:
		return ""
	}
}

// cordonObjection is the same whether the engine's summary or the list of cordons tells first.
func cordonObjection(host string) string {
	return "is on the cordoned host " + host
}

// reports are what the registry has said of some engines.
type reports struct {
	byName, byEndpoint map[string][]*engine.Summary
	settled            bool
	// cordons matter for the engines that the registry does not know, as they have no summary to say so.
	cordons []engine.Cordon
}

func indexReports(engines []engine.Summary, settled bool) *reports {
	r := &reports{byName: map[string][]*engine.Summary{}, byEndpoint: map[string][]*engine.Summary{}, settled: settled}
	for i := range engines {
		s, key := &engines[i], engine.CanonicalEndpoint(engines[i].Endpoint)
		r.byName[s.Name] = append(r.byName[s.Name], s)
		r.byEndpoint[key] = append(r.byEndpoint[key], s)
	}
	return r
}

// against says why t must leave the router although it may answer probes, or returns "".
func (r *reports) against(t Target) string {
	if len(t.Boots) == 0 {
		return "its engines are not known"
	}
	for _, b := range t.Boots {
		for _, s := range r.byName[b.Name] {
			if s.BootID == b.ID && objection(s) != "" {
				return b.Name + " " + objection(s)
			}
			// An earlier boot may only be what etcd has left after a loss of data.
			if s.BootID != b.ID && (s.Generation >= b.Generation || r.settled && s.State != engine.Down) {
				return b.Name + " has another boot"
			}
		}
	}
	for _, s := range r.byEndpoint[engine.CanonicalEndpoint(t.URL)] {
		if s.Generation > t.Boots.newest() && !s.EndedForGood() && !s.Provisional && !t.Boots.includes(s.Name, s.BootID) {
			return s.Name + " has its endpoint"
		}
	}
	hosts := (&engine.Summary{Spec: *cmp.Or(t.Spec, &engine.Spec{Endpoint: t.URL})}).AllHosts()
	for _, c := range r.cordons {
		if slices.Contains(hosts, c.Host) {
			return "it " + cordonObjection(c.Host)
		}
	}
	return ""
}

// complete fills in what a router does not tell of a worker that an earlier feed added.
func (r *reports) complete(t Target) Target {
	if t.Spec != nil {
		return t
	}
	var group []engine.Summary
	for _, b := range t.Boots {
		found := r.byName[b.Name]
		// An incomplete engine lists only the DP ranks that are left.
		if len(found) == 0 || found[0].BootID != b.ID || found[0].State == engine.Incomplete {
			return t
		}
		group = append(group, *found[0])
	}
	completed := targetOf(group)
	completed.Pool = t.Pool
	return completed
}

// listPauseFactor times a list's duration is the least pause after it, so that a large
// namespace is listed less often.
const listPauseFactor = 10

// lister lists the whole namespace again and again, in the background. A table tells nothing
// more of an engine that is down, nor of one outside its filter that takes a name or an endpoint.
type lister struct {
	client   *client.Client
	interval time.Duration
	wake     func()
	// stop is nil while the lister rests.
	stop    context.CancelFunc
	running sync.WaitGroup

	mu     sync.Mutex
	latest *reports
	asked  time.Time
	err    error
}

// follow starts or stops the listing, and returns the error of the last list.
func (l *lister) follow(ctx context.Context, wanted bool) error {
	if wanted && l.stop == nil {
		ctx, l.stop = context.WithCancel(ctx)
		l.running.Go(func() { l.run(ctx) })
	}
	if !wanted && l.stop != nil {
		l.stop()
		l.running.Wait()
		l.stop, l.latest, l.err = nil, nil, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

func (l *lister) run(ctx context.Context) {
	for {
		asked := time.Now()
		list, freshness, err := l.client.List(ctx, client.ListQuery{State: "all"})
		pause := l.interval
		if err == nil && !freshness.Stale {
			pause = max(pause, listPauseFactor*time.Since(asked))
			latest := indexReports(list.Engines, list.Settled)
			if listed, _, err := l.client.Cordons(ctx); err == nil {
				latest.cordons = listed.Cordons
			}
			l.store(latest, asked, nil)
			l.wake()
		} else if err != nil {
			l.store(nil, asked, fmt.Errorf("a drain or an eviction of a worker that is kept on probes would be missed, as listing the engines fails: %s", engine.CodeOf(err)))
		}
		if !retry.Sleep(ctx, pause) {
			return
		}
	}
}

func (l *lister) store(latest *reports, asked time.Time, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.latest, l.asked, l.err = latest, asked, err
}

// since returns the latest list if it was asked for after the given time, and otherwise nil.
func (l *lister) since(t time.Time) *reports {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.asked.Before(t) {
		return nil
	}
	return l.latest
}
