package routers

import (
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// inheritance is what an earlier feed left in the router, by endpointKey. A new
// feed's table is empty, so until the registry is settled these workers stand in
// for the entries that the table would have kept.
type inheritance map[string]Target

func inherit(targets []Target) inheritance {
	in := inheritance{}
	for _, t := range targets {
		in[endpointKey(t.URL)] = t
	}
	return in
}

// revise forgets the workers about which an unsettled registry is believed.
// ready is the table's word, and known includes the engines that are down.
func (in inheritance) revise(ready map[string]Target, known []engine.Summary) {
	byName := map[string]engine.Summary{}
	for _, s := range known {
		byName[s.Name] = s
	}
	maps.DeleteFunc(in, func(key string, t Target) bool {
		if now, ok := ready[key]; ok && (now.Boots.same(t.Boots) || now.Boots.newest() > t.Boots.newest()) {
			return true
		}
		return slices.ContainsFunc(t.Boots, func(b Boot) bool {
			s, ok := byName[b.Name]
			return ok && rulesOut(s, b)
		})
	})
}

// rulesOut reports whether s proves that b must not be routed to. Lost leases or
// data can make a live boot look expired, incomplete or older, but nothing else.
func rulesOut(s engine.Summary, b Boot) bool {
	if s.BootID != b.ID {
		return s.Generation > b.Generation
	}
	return s.State == engine.Draining || s.State == engine.Unready || s.State == engine.Down && s.Reason != engine.ReasonExpired
}
