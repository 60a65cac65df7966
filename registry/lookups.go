package registry

import (
	"context"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Found is one result of LookupMany: the workers, or Lookup's refusal.
type Found struct {
	Workers
	Err error
}

// LookupMany is Lookup for each request, behind one barrier. Those that miss the cache are read together.
// Of the options, only Consistency and Suffix count.
func (r *Registry) LookupMany(
	ctx context.Context, namespace string, wanted []engine.LookupRequest, o LookupOptions,
) ([]Found, Freshness, error) {
	finders, found := make([]finder, len(wanted)), make([]Found, len(wanted))
	pins := func(i int) LookupOptions {
		return LookupOptions{Consistency: Cached, BootID: wanted[i].BootID, Version: wanted[i].Version, Suffix: o.Suffix}
	}
	early, room := make([]fetch, len(wanted)), engine.MaxLookupsBytes
	for i, w := range wanted {
		filter := engine.Rank{DP: Any, PP: Any, TP: Any, PCP: Any}
		if w.DP != nil {
			filter.DP = *w.DP
		}
		finders[i] = pins(i).finder(namespace, w.Name, filter)
		s := r.resolver.peek(finders[i])
		if size := s.size(); size > room {
			found[i].Err = tooMany(w.Name)
		} else {
			early[i], room = r.resolver.start(s), room-size
		}
	}
	freshness, err := r.reader.read(o.Consistency, func(*view.EtcdState) error { return nil })
	if err != nil {
		return nil, freshness, err
	}
	room = engine.MaxLookupsBytes // A boot may have grown meanwhile.
	for i := range found {
		if found[i].Err != nil {
			continue
		}
		workers, _, err := r.resolver.resolveFrom(ctx, pins(i), finders[i], early[i])
		if len(workers.Encoded) > room {
			workers, err = Workers{}, tooMany(wanted[i].Name)
		}
		found[i], room = Found{workers, freshness.unavailableIfStale(err)}, room-len(workers.Encoded)
	}
	return found, freshness, nil
}

func tooMany(name string) error {
	return engine.Errorf(engine.CodeTooLarge, "the workers of %s would take the reply over %d bytes: ask for them alone", name,
		engine.MaxLookupsBytes)
}
