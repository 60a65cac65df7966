package routers

import (
	"maps"
	"slices"
	"strconv"
)

// labelled are the members that have a label, by label. None fails with another of its label.
type labelled struct {
	*rules
	groups map[string]*group
}

// label sets the Pool of each member that the router pairs. A pool's id changes with its specs,
// so a worker keeps the label that it has, and a newcomer takes that of its pool-mates.
// It returns the members that no label can keep apart.
func (r *rules) label(members []*candidate) (held map[*candidate]*conflict) {
	members = r.servedFirst(slices.DeleteFunc(slices.Clone(members), func(m *candidate) bool { return !r.pairs(m.Role) }))
	l := labelled{r, map[string]*group{}}
	for _, m := range members {
		if m.Pool != "" && !l.join(m, m.Pool) {
			m.Pool = ""
		}
	}
	pools := r.pools(members)
	for _, p := range pools {
		labels := labelsOf(p.members)
		for _, m := range p.members {
			if m.Pool == "" && !l.joinAny(m, labels) {
				labels = append(labels, l.joinNew(m, p.id))
			}
		}
	}
	for _, m := range members {
		if m.Pool == "" && m.spec != nil && !l.joinAny(m, l.withPartnerFor(m)) {
			l.joinNew(m, digest(m.spec))
		}
	}
	for _, p := range pools {
		l.rescue(p)
	}
	if !r.PairsLoneDecoders {
		return nil
	}
	held, all := map[*candidate]*conflict{}, newGroup(members...)
	for _, m := range members {
		if c := r.conflict(m, all); c != nil && m.Role.Consumes() && !l.groups[m.Pool].produces {
			held[m] = c
		}
	}
	return held
}

func labelsOf(members []*candidate) []string {
	counts := map[string]int{}
	for _, m := range members {
		counts[m.Pool]++
	}
	delete(counts, "")
	return commonestFirst(counts)
}

// join gives m the label, unless it fails with a worker that has it.
func (l labelled) join(m *candidate, label string) bool {
	if l.groups[label] == nil {
		l.groups[label] = newGroup()
	}
	if l.conflict(m, l.groups[label]) != nil {
		return false
	}
	if old := l.groups[m.Pool]; old != nil && old.members[m] {
		delete(old.members, m)
		l.groups[m.Pool] = newGroup(slices.Collect(maps.Keys(old.members))...)
	}
	m.Pool = label
	l.groups[label].add(m)
	return true
}

func (l labelled) joinAny(m *candidate, labels []string) bool {
	return slices.ContainsFunc(labels, func(label string) bool { return l.join(m, label) })
}

// joinNew gives m the first of name, name-2 and so on that it fits, and returns that label.
func (l labelled) joinNew(m *candidate, name string) string {
	label := name
	for n := 2; !l.join(m, label); n++ {
		label = name + "-" + strconv.Itoa(n)
	}
	return label
}

// withPartnerFor returns the labels under which a worker of m's model has the other role.
func (l labelled) withPartnerFor(m *candidate) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(l.groups)), func(label string) bool {
		return !slices.ContainsFunc(l.groups[label].examples, func(other *candidate) bool {
			return other.spec != nil && other.spec.Model.Name == m.spec.Model.Name && l.meet(m.Role, other.Role)
		})
	})
}

// rescue relabels the members of a pool that have no partner under their label. If
// one fits no label that has a partner, the whole pool moves to a label of its own.
func (l labelled) rescue(p pool) {
	for _, m := range p.members {
		if l.groups[m.Pool].hasPartnerFor(m) || l.joinAny(m, l.withPartnerFor(m)) {
			continue
		}
		label := p.id
		for n := 2; l.groups[label] != nil; n++ {
			label = p.id + "-" + strconv.Itoa(n)
		}
		for _, mate := range p.members {
			l.join(mate, label)
		}
		return
	}
}
