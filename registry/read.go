package registry

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Engines returns the engines that fit a filter, by name.
func (r *Registry) Engines(namespace string, f Filter, c Consistency) ([]*Boot, Trust, error) {
	var (
		boots   []*Boot
		partner *Boot
	)
	trust, err := r.read(c, func(v *view) error {
		boots = slices.Collect(v.boots(namespace))
		if f.PairsWith == "" {
			return nil
		}
		at := ref{namespace, f.PairsWith}
		partner = v.boot(at)
		return pinned(at, partner, "")
	})
	if err != nil {
		return nil, trust, err
	}
	boots = slices.DeleteFunc(boots, func(b *Boot) bool { return !f.fits(b) || partner != nil && !b.pairsWith(partner) })
	sortByName(boots)
	return boots, trust, nil
}

func (b *Boot) pairsWith(other *Boot) bool {
	x, y := &b.Summary.Spec, &other.Summary.Spec
	return b != other && b.Summary.State == engine.Ready &&
		(x.Role.Produces() && len(plan.Check(x, y)) == 0 || x.Role.Consumes() && len(plan.Check(y, x)) == 0)
}

func sortByName(boots []*Boot) {
	slices.SortFunc(boots, func(a, b *Boot) int { return strings.Compare(a.Summary.Name, b.Summary.Name) })
}

// Get returns the named engines in any state, as of one moment, or CodeNotFound.
func (r *Registry) Get(namespace string, c Consistency, names ...string) ([]*Boot, Trust, error) {
	boots := make([]*Boot, len(names))
	trust, err := r.read(c, func(v *view) error {
		for i, name := range names {
			at := ref{namespace, name}
			if boots[i] = v.boot(at); boots[i] == nil {
				return unknown(at)
			}
		}
		return nil
	})
	return boots, trust, err
}

// History returns the boots of b's name, newest first.
func (r *Registry) History(b *Boot) engine.History {
	past := recent(b.record.Past, time.Now().Add(-r.opts.Retention))
	return engine.History{Boots: slices.Concat([]engine.Boot{b.account()}, past)}
}

// Ranks returns b's workers without their memory. It asks etcd how long each
// lease has left, and leaves out the answers that take too long.
func (r *Registry) Ranks(ctx context.Context, b *Boot, trust Trust) engine.Ranks {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	var (
		asking    errgroup.Group
		mu        sync.Mutex
		remaining = map[*holding]*int{}
	)
	asking.SetLimit(8)
	for _, m := range b.members {
		if m.index > 0 || trust.Stale > 0 {
			continue
		}
		asking.Go(func() error {
			left, err := r.leases.Remaining(ctx, m.holding.id)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				remaining[m.holding] = &left
			}
			return nil
		})
	}
	_ = asking.Wait()
	ranks := engine.Ranks{Engine: b.Summary}
	for _, m := range b.members {
		ranks.Ranks = append(ranks.Ranks, engine.RankStatus{
			Rank: m.Rank, Host: m.Host, Ports: m.Ports, EngineID: m.EngineID,
			Ready: m.holding.Ready, TTLSeconds: m.holding.TTL, RemainingSeconds: remaining[m.holding],
		})
	}
	return ranks
}

// Namespaces returns the namespaces that hold engines, by name.
func (r *Registry) Namespaces(c Consistency) ([]engine.Namespace, Trust, error) {
	var all []engine.Namespace
	trust, err := r.read(c, func(v *view) error {
		for _, name := range slices.Sorted(maps.Keys(v.spaces)) {
			all = append(all, engine.Namespace{Name: name, Engines: countStates(v.spaces[name])})
		}
		return nil
	})
	return all, trust, err
}

// countStates has an entry for every state.
func countStates(spaces ...*space) map[engine.State]int {
	counts := map[engine.State]int{}
	for _, state := range engine.States() {
		counts[state] = 0
		for _, s := range spaces {
			counts[state] += s.states[state]
		}
	}
	return counts
}
