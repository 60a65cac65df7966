package plan

import (
	"cmp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// specGroup is the ready engines that are equal in all that the rules read.
type specGroup struct {
	key   string
	spec  *engine.Spec
	names []string
}

// groupByModel returns each model's groups, the largest first.
func groupByModel(engines []*engine.Summary) map[string][]*specGroup {
	byKey, byModel := map[string]*specGroup{}, map[string][]*specGroup{}
	var key []byte
	for _, e := range engines {
		if e.State != engine.Ready {
			continue
		}
		key = appendKey(key[:0], &e.Spec)
		g := byKey[string(key)]
		if g == nil {
			g = &specGroup{key: string(key), spec: &e.Spec}
			byKey[g.key], byModel[e.Model.Name] = g, append(byModel[e.Model.Name], g)
		}
		g.names = append(g.names, e.Name)
	}
	for _, groups := range byModel {
		for _, g := range groups {
			slices.Sort(g.names)
		}
		slices.SortFunc(groups, func(a, b *specGroup) int { return cmp.Or(len(b.names)-len(a.names), strings.Compare(a.key, b.key)) })
	}
	return byModel
}

// meets reports whether a router could pair an engine of g with one of other.
func (g *specGroup) meets(other *specGroup) bool {
	return g.spec.Role.Produces() && other.spec.Role.Consumes() || other.spec.Role.Produces() && g.spec.Role.Consumes()
}

// failsWithItsRevision reports whether g's revision has the other side, and g fails with all of it.
// It then needs mending, and no partner of other weights.
func (g *specGroup) failsWithItsRevision(groups []*specGroup) (fails bool) {
	for _, other := range groups {
		if g.meets(other) && other.spec.Model.Revision == g.spec.Model.Revision {
			if failuresBetween(g.spec, other.spec) == nil {
				return false
			}
			fails = true
		}
	}
	return fails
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
