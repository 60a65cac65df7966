package routers

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// candidate is a worker that one step's choice must take into account.
type candidate struct {
	// Target.Pool is the label that the worker has now, until it is given another.
	Target
	key string
	// spec has only what the pairing rules read, and equal ones are one pointer. It is nil if unknown.
	spec *engine.Spec
	mine bool
	// served says that the router has this boot, or is about to.
	served bool
	// feed is Listed.Feed.
	feed string
}

// rules answers, for one step, which workers a router must not hold together.
// Its cost follows the number of distinct specs.
type rules struct {
	Contents
	specs map[string]*engine.Spec
	// poolOf has the id of each spec's pool, once divide has run.
	poolOf map[*engine.Spec]string
}

func newRules(c Contents) *rules {
	return &rules{Contents: c, specs: map[string]*engine.Spec{}, poolOf: map[*engine.Spec]string{}}
}

// essence returns the one copy of what the rules read in s.
func (r *rules) essence(s *engine.Spec) *engine.Spec {
	if s == nil {
		return nil
	}
	e := &engine.Spec{Role: s.Role, Connector: s.Connector, Model: s.Model, KV: s.KV, Parallel: s.Parallel, Features: s.Features}
	e.Parallel.DPOffset = 0
	key := digest(e)
	r.specs[key] = cmp.Or(r.specs[key], e)
	return r.specs[key]
}

// pairs reports whether the router takes a worker of this role as a side of a pair.
func (r *rules) pairs(role engine.Role) bool { return role != engine.Both || r.PairsBoth }

// meet reports whether the router could pair workers of these roles.
func (r *rules) meet(a, b engine.Role) bool {
	return r.pairs(a) && r.pairs(b) && (a.Produces() && b.Consumes() || b.Produces() && a.Consumes())
}

// pool is a plan.Pool with its members.
type pool struct {
	id      string
	members []*candidate
}

// pools divides the members as `kvregistry pools` would, leaving out those that the router does not pair.
func (r *rules) pools(members []*candidate) (pools []pool) {
	var summaries []*engine.Summary
	byName := map[string]*candidate{}
	for _, m := range members {
		if m.spec != nil && r.pairs(m.Role) && byName[m.key] == nil {
			byName[m.key] = m
			summaries = append(summaries, &engine.Summary{Name: m.key, State: engine.Ready, Spec: *m.spec})
		}
	}
	for _, p := range plan.NewPools(summaries).Pools {
		found := pool{id: p.ID}
		for _, name := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(p.Prefill, p.Decode)))) {
			found.members = append(found.members, byName[name])
		}
		pools = append(pools, found)
	}
	return pools
}

// divide notes the pool of each spec among the step's workers.
func (r *rules) divide(all []*candidate) {
	for _, p := range r.pools(all) {
		for _, m := range p.members {
			r.poolOf[m.spec] = p.id
		}
	}
}

func commonestFirst(counts map[string]int) []string {
	return slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
}

// group is a set of members, among which the rules need to see only one of each spec.
type group struct {
	members map[*candidate]bool
	// examples has a member for each distinct spec.
	examples           []*candidate
	produces, consumes bool
	// conflicts has the answers for these examples, by the newcomer's spec.
	conflicts map[*engine.Spec]*conflict
}

func newGroup(members ...*candidate) *group {
	g := &group{members: map[*candidate]bool{}, conflicts: map[*engine.Spec]*conflict{}}
	for _, m := range members {
		g.add(m)
	}
	return g
}

func (g *group) add(m *candidate) {
	g.members[m] = true
	g.produces, g.consumes = g.produces || m.Role.Produces(), g.consumes || m.Role.Consumes()
	if !slices.ContainsFunc(g.examples, func(e *candidate) bool { return e.spec == m.spec }) {
		g.examples = append(g.examples, m)
		clear(g.conflicts)
	}
}

func (g *group) hasBothSides() bool { return g.produces && g.consumes }

func (g *group) hasPartnerFor(m *candidate) bool {
	return m.Role.Produces() && g.consumes || m.Role.Consumes() && g.produces
}
