package plan

import (
	"cmp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// specGroup is the ready engines that are equal in all that the rules read.
type specGroup struct {
	// key is the least of the engines' keys, and spec the one that has it.
	key   string
	spec  *engine.Spec
	names []string
	// place is the group's index among those of its model.
	place int
	// pool is nil until one has taken the group.
	pool *growingPool
}

// groupByModel returns each model's groups, the largest first.
func groupByModel(engines []*engine.Summary) map[string][]*specGroup {
	byKey, byModel := map[string]*specGroup{}, map[string][]*specGroup{}
	var key, shared []byte
	for _, e := range engines {
		if e.State != engine.Ready {
			continue
		}
		key = appendKey(key[:0], &e.Spec)
		shared = append(shared[:0], key...)
		// Only NIXL compares paths. For the other rules it is enough that there is one.
		if e.KV.ModelPath != "" && !slices.Contains(byNIXL, e.Connector) {
			anywhere := e.Spec
			anywhere.KV.ModelPath = "/"
			shared = appendKey(shared[:0], &anywhere)
		}
		g := byKey[string(shared)]
		if g == nil {
			g = new(specGroup)
			byKey[string(shared)], byModel[e.Model.Name] = g, append(byModel[e.Model.Name], g)
		}
		if g.spec == nil || string(key) < g.key {
			g.key, g.spec = string(key), &e.Spec
		}
		g.names = append(g.names, e.Name)
	}
	for _, groups := range byModel {
		slices.SortFunc(groups, func(a, b *specGroup) int { return cmp.Or(len(b.names)-len(a.names), strings.Compare(a.key, b.key)) })
		for i, g := range groups {
			slices.Sort(g.names)
			g.place = i
		}
	}
	return byModel
}

// meets reports whether a router could pair an engine of g with one of other.
func (g *specGroup) meets(other *specGroup) bool {
	return g.spec.Role.Produces() && other.spec.Role.Consumes() || other.spec.Role.Produces() && g.spec.Role.Consumes()
}

// failsWithItsRevision reports whether g's revision has the other side, and g fails with all of it.
// It then needs mending, and no partner of other weights.
func (g *specGroup) failsWithItsRevision(x *partnerIndex) bool {
	own := func(other *specGroup) bool {
		return g.meets(other) && other.spec.Model.Revision == g.spec.Model.Revision
	}
	pairs := func(other *specGroup) bool { return own(other) && failuresBetween(g.spec, other.spec) == nil }
	return !slices.ContainsFunc(x.candidates(g), pairs) && slices.ContainsFunc(x.groups, own)
}

// clash returns the member that keeps g out of a pool, which may be g itself, and the reasons.
func (g *specGroup) clash(members []*specGroup) (*specGroup, []engine.Mismatch) {
	specs := make([]*engine.Spec, len(members))
	for i, member := range members {
		specs[i] = member.spec
	}
	if i, reasons := Clash(g.spec, specs); reasons != nil {
		return members[i], reasons
	}
	if reasons := failuresBetween(g.spec, g.spec); reasons != nil {
		return g, reasons
	}
	return nil, nil
}

// fits reports whether g can join the members. If strict, it must also not be Unproven with a partner.
func (g *specGroup) fits(members []*specGroup, strict bool) bool {
	if strict && slices.ContainsFunc(members, func(m *specGroup) bool { return g.meets(m) && Unproven(g.spec, m.spec) }) {
		return false
	}
	with, _ := g.clash(members)
	return with == nil
}
