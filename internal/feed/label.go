package feed

import (
	"maps"
	"slices"
	"strconv"
)

// labelled has a group's workers by their Pool. None fails with another of its label.
type labelled struct {
	*group
	sets map[string]*set
}

// label sets the Pool of each member. A pool's id changes with its specs,
// so a worker keeps the label that it has, and a newcomer takes that of the others in its pool.
func (g *group) label() {
	l, members := labelled{g, map[string]*set{}}, g.byClaim(g.free())
	shared := map[string]bool{}
	for _, w := range g.entries {
		if w.foreign() && w.Pool != "" && w.phase != Retired {
			l.at(w.Pool).add(w)
			shared[w.Pool] = true
		}
	}
	for _, m := range members {
		if m.checked && !shared[m.Pool] {
			l.at(m.Pool).add(m)
		} else if label := m.Pool; label != "" {
			m.Pool = ""
			l.join(m, label)
		}
	}
	for _, p := range g.pools {
		labels := commonest(p.members, func(m *member) string { return m.Pool })
		for _, m := range p.members {
			if m.Pool == "" && !l.joinAny(m, labels) {
				labels = append(labels, l.joinNew(m, p.id))
			}
		}
	}
	for _, m := range members {
		if m.Pool == "" && m.spec != nil && !l.joinAny(m, l.withPartnerFor(m)) {
			l.joinNew(m, digest([]any{m.Role, m.Connector, m.spec.Model, m.spec.KV}))
		}
	}
	for _, p := range g.pools {
		l.relabelUnpaired(p)
	}
	if !g.Router.PairsLoneDecoders {
		return
	}
	producers := g.newSet(filter(members, func(m *member) bool { return m.Role.Produces() })...)
	for _, m := range members {
		if !m.Role.Consumes() || l.hasPartner(m, m.Pool) || len(producers.members) == 0 {
			continue
		}
		m.held = producers.conflict(m)
		if m.held == nil && (m.spec == nil || len(producers.unknown) > 0) {
			m.held = &conflict{producers.members[0], "its pool has no prefill, and it may fail with those of other pools"}
		}
	}
}

func (l labelled) at(label string) *set {
	if l.sets[label] == nil {
		l.sets[label] = l.newSet()
	}
	return l.sets[label]
}

// join moves m to the label, unless it fails with a worker that has it.
func (l labelled) join(m *member, label string) bool {
	if l.at(label).refusal(m) != nil {
		return false
	}
	l.move(m, label)
	return true
}

func (l labelled) move(m *member, label string) {
	if m.Pool != "" {
		l.sets[m.Pool] = l.newSet(filter(l.at(m.Pool).members, func(other *member) bool { return other != m })...)
	}
	m.Pool = label
	l.at(label).add(m)
}

func (l labelled) joinAny(m *member, labels []string) bool {
	return slices.ContainsFunc(labels, func(label string) bool { return l.join(m, label) })
}

// joinNew gives m the first of name, name-2 and so on that it fits, and returns that label.
func (l labelled) joinNew(m *member, name string) string {
	return firstLabel(name, func(label string) bool { return l.join(m, label) })
}

func firstLabel(name string, suits func(string) bool) string {
	label := name
	for n := 2; !suits(label); n++ {
		label = name + "-" + strconv.Itoa(n)
	}
	return label
}

func (l labelled) hasPartner(m *member, label string) bool {
	s := l.at(label)
	return s.unknownPartner(m) != nil || slices.ContainsFunc(s.examples, func(other *member) bool { return meet(m.Role, other.Role) })
}

func (l labelled) withPartnerFor(m *member) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(l.sets)), func(label string) bool { return !l.hasPartner(m, label) })
}

// relabelUnpaired moves the pool's members that have no partner under their label. If one fits
// no label that has a partner, the pool moves to a label of its own, unless that would strand a worker that serves.
func (l labelled) relabelUnpaired(p *pool) {
	if !slices.ContainsFunc(p.members, func(m *member) bool { return !l.hasPartner(m, m.Pool) && !l.joinAny(m, l.withPartnerFor(m)) }) {
		return
	}
	inPool := l.newSet(p.members...).has
	moving := filter(p.members, func(m *member) bool {
		rest := filter(l.at(m.Pool).members, func(other *member) bool { return !inPool[other] })
		return sizeOf(rest).complete() || !slices.ContainsFunc(rest, func(other *member) bool { return meet(m.Role, other.Role) })
	})
	if !sizeOf(moving).complete() || !slices.ContainsFunc(moving, func(m *member) bool { return !l.hasPartner(m, m.Pool) }) {
		return
	}
	label := firstLabel(p.id, func(label string) bool { return len(l.at(label).members) == 0 })
	for _, m := range moving {
		l.move(m, label)
	}
}
