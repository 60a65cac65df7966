package routers

import (
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// adoptedTargets are the workers that an earlier feed left in the router, by canonical
// endpoint. A new feed's table is empty, so until the registry is settled they
// stand in for the entries that the table would have kept.
type adoptedTargets map[string]Target

func adopt(targets []Target) adoptedTargets {
	adopted := adoptedTargets{}
	for _, t := range targets {
		adopted[engine.CanonicalEndpoint(t.URL)] = t
	}
	return adopted
}

// prune drops the workers that the table now has itself, and those that the registry
// rules out. ready comes from the table, and reported includes the engines that are down.
func (a adoptedTargets) prune(ready map[string]Target, reported []engine.Summary) {
	byName := map[string]*engine.Summary{}
	for _, s := range reported {
		byName[s.Name] = &s
	}
	maps.DeleteFunc(a, func(key string, t Target) bool {
		if now, ok := ready[key]; ok && (now.Boots.same(t.Boots) || now.Boots.newest() > t.Boots.newest()) {
			return true
		}
		return slices.ContainsFunc(t.Boots, func(b Boot) bool { return rulesOut(byName[b.Name], b) })
	})
}

// rulesOut reports whether a table that held b as ready would stop routing to it on this report.
func rulesOut(reported *engine.Summary, b Boot) bool {
	held := &engine.Summary{BootID: b.ID, Generation: b.Generation, State: engine.Ready}
	return !fleet.MayBeDataLoss(held, reported) && (reported.BootID != b.ID || reported.State != engine.Ready)
}
