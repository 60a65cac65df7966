package routers

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// hold chooses what the router serves, and returns why each other member is held back. A member
// without a spec is never held. unsettled has the endpoints that the router is still changing.
func (r *rules) hold(members []*candidate, unsettled map[string]Phase) map[*candidate]*conflict {
	held := map[*candidate]*conflict{}
	// Workers that fail together share a key here.
	type rivalry struct {
		regular bool
		model   string
	}
	rivals := map[rivalry][]*candidate{}
	var unknown []*candidate
	for _, m := range members {
		switch {
		case m.spec == nil:
			unknown = append(unknown, m)
		case !r.pairs(m.Role):
			rivals[rivalry{regular: true}] = append(rivals[rivalry{regular: true}], m)
		case r.MixesModels:
			rivals[rivalry{}] = append(rivals[rivalry{}], m)
		default:
			rivals[rivalry{model: m.spec.Model.Name}] = append(rivals[rivalry{model: m.spec.Model.Name}], m)
		}
	}
	unknown = slices.DeleteFunc(unknown, func(m *candidate) bool { return !r.pairs(m.Role) })
	for _, among := range rivals {
		chosen := r.choose(among, unknown, unsettled)
		for _, m := range among {
			if !chosen.members[m] {
				held[m] = r.conflict(m, chosen)
			}
		}
	}
	return held
}

// choose keeps the serving workers, and all that can join them, unless they
// lack a side or a pool is strictly larger.
func (r *rules) choose(members, unknown []*candidate, unsettled map[string]Phase) *group {
	ordered := r.servedFirst(members)
	serving := r.fill(newGroup(), ordered)
	if len(serving.members) == len(members) {
		return serving
	}
	for _, m := range unknown {
		serving.add(m)
	}
	best := serving
	for _, p := range r.pools(members) {
		g := r.fill(r.fill(newGroup(), p.members), ordered)
		larger := len(g.members) > len(best.members)
		if !best.hasBothSides() || larger && (!serving.hasBothSides() || quickSwitch(serving, g, unsettled)) {
			best = g
		}
	}
	return best
}

// quickSwitch reports whether the router could go from one group to the other at once. It cannot
// while it adds a worker that would have to go, or removes one from an endpoint that would have to come.
func quickSwitch(from, to *group, unsettled map[string]Phase) bool {
	for m := range from.members {
		if !to.members[m] && unsettled[m.key] == Arriving {
			return false
		}
	}
	for m := range to.members {
		if phase := unsettled[m.key]; phase == Leaving || phase == Retired {
			return false
		}
	}
	return true
}

// fill adds to g each member that fails with none that is already in it.
func (r *rules) fill(g *group, members []*candidate) *group {
	for _, m := range members {
		if r.conflict(m, g) == nil {
			g.add(m)
		}
	}
	return g
}

// servedFirst orders members by their claim to a place: those that are served, then the commonest specs.
// When the served ones have come to be two pools, the pool that has more of them goes first.
func (r *rules) servedFirst(members []*candidate) []*candidate {
	counts, servedOfPool := map[*engine.Spec]int{}, map[string]int{}
	for _, m := range members {
		counts[m.spec]++
		if pool := r.poolOf[m.spec]; m.served && pool != "" {
			servedOfPool[pool]++
		}
	}
	claim := func(m *candidate) int {
		if !m.served {
			return -1
		}
		return servedOfPool[r.poolOf[m.spec]]
	}
	return slices.SortedFunc(slices.Values(members), func(a, b *candidate) int {
		return cmp.Or(claim(b)-claim(a), counts[b.spec]-counts[a.spec], cmp.Compare(a.key, b.key))
	})
}
