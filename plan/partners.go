package plan

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// partnerIndex divides one model's groups by the fields that must be equal, so
// that the rules are applied only to pairs that have a chance.
type partnerIndex struct {
	groups []*specGroup
	// dividers are the fields in which the groups differ.
	dividers []divider
	byHash   map[string][]*specGroup
}

// divider lists the groups by their value of a field. A pair fails if both sides have a value and differ in it.
type divider struct {
	value   func(*engine.Spec) string
	byValue map[string][]*specGroup
	// setting says that a pair with one kv.hash may differ all the same.
	setting bool
}

func newPartnerIndex(groups []*specGroup) *partnerIndex {
	x := &partnerIndex{groups: groups, byHash: indexBy(groups, func(s *engine.Spec) string { return s.KV.Hash })}
	add := func(setting bool, value func(*engine.Spec) string) {
		if slices.ContainsFunc(groups, func(g *specGroup) bool { return value(g.spec) != value(groups[0].spec) }) {
			x.dividers = append(x.dividers, divider{value, indexBy(groups, value), setting})
		}
	}
	add(false, func(s *engine.Spec) string { return s.Model.Revision })
	// One revision vouches for any weights, and only digests of one method can be compared.
	first := slices.IndexFunc(groups, func(g *specGroup) bool { return g.spec.Model.Weights != "" })
	add(false, func(s *engine.Spec) string {
		if first < 0 || pinned(&s.Model) || !sameMethod(s.Model.Weights, groups[first].spec.Model.Weights) {
			return ""
		}
		return s.Model.Weights
	})
	for i := range fields {
		if f := &fields[i]; f.Equal {
			add(f.Connectors != nil, f.binding)
		}
	}
	return x
}

// binding returns the value that a partner must match if it has one too, or "".
func (f *Field) binding(s *engine.Spec) string {
	inHandshake := f.Connectors != nil || f.Name == "kv.hash"
	if inHandshake && slices.Contains(s.Features, featureSkipCompatHash) || !f.countsFor(s) {
		return ""
	}
	return f.compared(s)
}

func (f *Field) countsFor(s *engine.Spec) bool {
	return f.Connectors == nil || slices.Contains(f.Connectors, s.Connector)
}

func indexBy(groups []*specGroup, value func(*engine.Spec) string) map[string][]*specGroup {
	index := map[string][]*specGroup{}
	for _, g := range groups {
		v := value(g.spec)
		index[v] = append(index[v], g)
	}
	return index
}

// candidates returns, in the groups' order, all that could be a partner of one of the given groups, and perhaps more.
func (x *partnerIndex) candidates(of ...*specGroup) (found []*specGroup) {
	for _, g := range of {
		for _, list := range x.narrowest(g.spec) {
			for _, other := range list {
				if g.meets(other) {
					found = append(found, other)
				}
			}
		}
	}
	slices.SortFunc(found, func(a, b *specGroup) int { return a.place - b.place })
	return slices.Compact(found)
}

// narrowest returns the lists of the divider that leaves a spec the fewest partners.
func (x *partnerIndex) narrowest(s *engine.Spec) [3][]*specGroup {
	best, fewest := [3][]*specGroup{x.groups}, len(x.groups)
	for _, d := range x.dividers {
		value := d.value(s)
		if value == "" {
			continue
		}
		lists := [3][]*specGroup{d.byValue[value], d.byValue[""]}
		if d.setting && s.KV.Hash != "" {
			lists[2] = x.byHash[s.KV.Hash]
		}
		if n := len(lists[0]) + len(lists[1]) + len(lists[2]); n < fewest {
			best, fewest = lists, n
		}
	}
	return best
}
