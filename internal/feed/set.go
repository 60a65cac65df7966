package feed

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// pairs reports whether the router takes a worker of this role as a side of a pair.
func (s *step) pairs(role engine.Role) bool { return role != engine.Both || s.Router.PairsBoth }

// meet reports whether one request could need workers of these roles.
func meet(a, b engine.Role) bool { return a.Produces() && b.Consumes() || b.Produces() && a.Consumes() }

// size measures a pool by its smaller side first, as that limits what it can serve.
type size struct{ smallerSide, total int }

func sizeOf(members []*member) size {
	var producers, consumers int
	for _, m := range members {
		if m.Role.Produces() {
			producers++
		}
		if m.Role.Consumes() {
			consumers++
		}
	}
	return size{min(producers, consumers), len(members)}
}

func (a size) complete() bool     { return a.smallerSide > 0 }
func (a size) compare(b size) int { return cmp.Or(a.smallerSide-b.smallerSide, a.total-b.total) }

// conflict is why a worker cannot be in the router with another.
type conflict struct {
	with   *member
	reason string
}

func (c *conflict) exclusion(m *member) Exclusion {
	e := Exclusion{Engine: m.Name(), URL: m.URL, Kind: Held, Against: c.with.Name(), Reason: c.reason}
	if !c.with.mine {
		e.Against += ", which this feed does not manage"
	}
	return e
}

func conflictOver(with *member, reasons []engine.Mismatch) *conflict {
	details := make([]string, len(reasons))
	for i, r := range reasons {
		details[i] = r.Detail
	}
	return &conflict{with, strings.Join(details, ". ")}
}

func mixedModels(m, with *member) *conflict {
	reason := fmt.Sprintf("the router would mix the models %q and %q", m.Model, with.Model)
	if m.spec != nil && with.spec != nil && fleet.SameCheckpoint(m.spec, with.spec) {
		return &conflict{with, reason + ", which load one checkpoint. " + fleet.ServedNameAdvice}
	}
	return &conflict{with, reason + ", so each needs a router of its own, and a feed with --model"}
}

// set is some workers of one group. The rules need to see only one of each spec.
type set struct {
	group   *group
	members []*member
	has     map[*member]bool
	// examples has a member for each of the distinct specs, and unknown one for each role of the members without a spec.
	examples, unknown []*member
	specs             []*engine.Spec
	hasSpec           map[*engine.Spec]bool
	// conflicts has the answers for these specs, by the newcomer's spec.
	conflicts map[*engine.Spec]*conflict
}

func (g *group) newSet(members ...*member) *set {
	s := &set{group: g, has: map[*member]bool{}, hasSpec: map[*engine.Spec]bool{}, conflicts: map[*engine.Spec]*conflict{}}
	for _, m := range members {
		s.add(m)
	}
	return s
}

func (s *set) add(m *member) {
	s.members, s.has[m] = append(s.members, m), true
	switch {
	case m.spec == nil && !slices.ContainsFunc(s.unknown, func(u *member) bool { return u.Role == m.Role }):
		s.unknown = append(s.unknown, m)
	case m.spec != nil && !s.hasSpec[m.spec]:
		s.examples, s.specs, s.hasSpec[m.spec] = append(s.examples, m), append(s.specs, m.spec), true
		clear(s.conflicts)
	}
}

// conflict returns nil unless m is known to fail with a member.
func (s *set) conflict(m *member) *conflict {
	if m.spec == nil || len(s.specs) == 0 {
		return nil
	}
	c, known := s.conflicts[m.spec]
	if !known {
		c = s.findConflict(m)
		s.conflicts[m.spec] = c
	}
	return c
}

func (s *set) findConflict(m *member) *conflict {
	if i := slices.IndexFunc(s.examples, func(e *member) bool { return e.Model != m.Model }); i >= 0 {
		return mixedModels(m, s.examples[i])
	}
	if s.group.key.regular {
		return nil
	}
	if i, reasons := plan.Clash(m.spec, s.specs); reasons != nil {
		return conflictOver(s.examples[i], reasons)
	}
	return nil
}

// unknownPartner returns a member whose spec is not known, and that the router could pair with m.
func (s *set) unknownPartner(m *member) *member {
	if i := slices.IndexFunc(s.unknown, func(u *member) bool { return meet(m.Role, u.Role) }); i >= 0 && !s.group.key.regular {
		return s.unknown[i]
	}
	return nil
}

// refusal says why m cannot join the set, or returns nil. A doubt keeps out only newcomers and guests.
func (s *set) refusal(m *member) *conflict {
	if c := s.conflict(m); c != nil || m.seated() && !m.guest || m.spec == nil {
		return c
	}
	if u := s.unknownPartner(m); u != nil && !s.group.Table.Settled {
		return &conflict{u, "its spec is not known until the registry is settled"}
	}
	own := s.group.poolOf[m.spec]
	if own == nil || s.hasSpec[m.spec] {
		return nil
	}
	// plan has put the two in different pools, over a revision that only one of them gives.
	for _, e := range s.examples {
		if other := s.group.poolOf[e.spec]; other != nil && other != own && meet(m.Role, e.Role) && plan.Unproven(m.spec, e.spec) {
			producer, consumer := m, e
			if !m.Role.Produces() || !e.Role.Consumes() {
				producer, consumer = e, m
			}
			return conflictOver(e, plan.Judge(producer.spec, consumer.spec).Doubts)
		}
	}
	return nil
}
