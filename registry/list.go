package registry

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// selectByName returns the boots that keep accepts, in the order of their names.
// A whole namespace comes in that order, which the sort then only confirms.
func selectByName(boots []*view.Boot, keep func(*view.Boot) bool) []Engine {
	engines := make([]Engine, 0, len(boots))
	for _, b := range boots {
		if keep(b) {
			engines = append(engines, Engine{b})
		}
	}
	slices.SortFunc(engines, func(a, b Engine) int { return strings.Compare(a.boot.Summary.Name, b.boot.Summary.Name) })
	return engines
}

// Engines returns the engines that fit a filter, by name.
func (r *Registry) Engines(namespace string, f Filter, c Consistency) ([]Engine, Freshness, error) {
	var (
		boots   []*view.Boot
		partner *view.Boot
	)
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		boots = f.candidates(s, namespace)
		if f.PairsWith == "" {
			return nil
		}
		at := store.Ref{Namespace: namespace, Name: f.PairsWith}
		partner = s.Boot(at)
		return checkPin(at, partner, "")
	})
	if err != nil {
		return nil, freshness, err
	}
	pairs := func(b *view.Boot) bool {
		return b != partner && b.Summary.State == engine.Ready && plan.CanPair(&b.Summary.Spec, &partner.Summary.Spec)
	}
	return selectByName(boots, func(b *view.Boot) bool { return f.fits(b) && (partner == nil || pairs(b)) }), freshness, nil
}

// Get returns the named engines in any state, as of one moment, or CodeNotFound.
func (r *Registry) Get(namespace string, c Consistency, names ...string) ([]Engine, Freshness, error) {
	engines := make([]Engine, len(names))
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		for i, name := range names {
			at := store.Ref{Namespace: namespace, Name: name}
			engines[i].boot = s.Boot(at)
			if engines[i].boot == nil {
				return unknown(at)
			}
		}
		return nil
	})
	return engines, freshness, err
}

// History returns the boots of e's name, newest first.
func (r *Registry) History(e Engine) engine.History {
	past := recent(e.boot.Record.Past, store.Now().Add(-r.opts.Retention))
	return engine.History{Boots: slices.Concat([]engine.Boot{historyEntry(e.boot)}, past)}
}

// Ranks returns e's workers without their memory. Unless the replica is stale, it
// asks etcd how long each lease has left, and leaves out answers that take too long.
func (r *Registry) Ranks(ctx context.Context, e Engine, freshness Freshness) engine.Ranks {
	ctx, cancel := context.WithTimeout(ctx, r.store.Timeouts.Round)
	defer cancel()
	var (
		asking    errgroup.Group
		mu        sync.Mutex
		remaining = map[*store.LeaseRecord]*int{}
	)
	asking.SetLimit(8)
	for _, w := range e.boot.Workers {
		if w.Index > 0 || freshness.Stale > 0 {
			continue
		}
		asking.Go(func() error {
			if left, err := r.store.Leases.Remaining(ctx, w.Lease.ID); err == nil {
				mu.Lock()
				defer mu.Unlock()
				remaining[w.Lease] = &left
			}
			return nil
		})
	}
	_ = asking.Wait()
	ranks := engine.Ranks{Engine: *e.boot.FullSummary()}
	for _, w := range e.boot.Workers {
		ranks.Ranks = append(ranks.Ranks, engine.RankStatus{
			Rank: w.Rank, Host: w.Host, Ports: w.Ports, EngineID: w.EngineID,
			Ready: w.Lease.Ready, TTLSeconds: w.Lease.TTL, RemainingSeconds: remaining[w.Lease],
		})
	}
	return ranks
}

// Namespaces returns the namespaces that hold engines, by name.
func (r *Registry) Namespaces(c Consistency) ([]engine.Namespace, Freshness, error) {
	var all []engine.Namespace
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		for _, name := range slices.Sorted(maps.Keys(s.Namespaces)) {
			all = append(all, engine.Namespace{Name: name, Engines: countStates(s.Namespaces[name])})
		}
		return nil
	})
	return all, freshness, err
}

// Vacant returns the sorted names of the namespaces that hold no engine, but cordons, feeds or events.
func (r *Registry) Vacant() (names []string) {
	r.view.Read(func(s *view.EtcdState) {
		names = slices.AppendSeq(slices.Collect(maps.Keys(s.Cordons)), maps.Keys(s.Events))
		names = slices.AppendSeq(names, maps.Keys(s.Feeds))
		names = slices.DeleteFunc(names, func(name string) bool { return name == store.OwnEvents || s.Namespaces[name] != nil })
	})
	return view.Distinct(names)
}

// countStates has an entry for every state.
func countStates(namespaces ...*view.Namespace) map[engine.State]int {
	counts := map[engine.State]int{}
	for _, state := range engine.States() {
		counts[state] = 0
		for _, n := range namespaces {
			counts[state] += n.States[state]
		}
	}
	return counts
}
