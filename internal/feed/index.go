package feed

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// An Index is a Router that sends no request, but follows the engines' caches. It keeps a boot for as long as that
// lives, drained or not, and pairs nothing. Its feed sends no real request, and reports nothing to the registry.
type Index interface {
	Router
	// Recognize follows List, and returns its workers. An index holds only ids, which the Table gives a meaning.
	Recognize(t Table) []Listed
}

// forIndex returns the table as an Index must see it: each selected engine that lives is ready, and a regular worker.
func (c *Config) forIndex(t Table) Table {
	caches := func(engines []*engine.Summary) (all []*engine.Summary) {
		for _, e := range engines {
			// A provisional boot may lack what the filter asks for, and still shows that its predecessor is over.
			if !e.Provisional && !c.selects(&e.Spec) {
				continue
			}
			cache := *e
			cache.Role, cache.Drain, cache.Cordon = engine.Both, nil, nil
			if e.State != engine.Down && hasItsEndpoint(e) {
				cache.State, cache.Reason = engine.Ready, ""
			}
			all = append(all, &cache)
		}
		return all
	}
	down := slices.DeleteFunc(slices.Clone(t.Reports), func(e *engine.Summary) bool { return e.State != engine.Down })
	return Table{Engines: caches(t.Engines), Settled: t.Settled, Reports: caches(down)}
}
