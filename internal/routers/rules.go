package routers

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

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
	known map[[2]*engine.Spec][]engine.Mismatch
	// assumed has, by model, the revision that its engines without one are taken to have.
	assumed map[string]string
}

func newRules(c Contents) *rules {
	return &rules{
		Contents: c, specs: map[string]*engine.Spec{},
		known: map[[2]*engine.Spec][]engine.Mismatch{}, assumed: map[string]string{},
	}
}

// essence returns the one copy of what the rules read in s.
func (r *rules) essence(s *engine.Spec) *engine.Spec {
	if s == nil {
		return nil
	}
	e := &engine.Spec{Role: s.Role, Connector: s.Connector, Model: s.Model, KV: s.KV, Parallel: s.Parallel, Features: s.Features}
	e.Parallel.DPOffset = 0
	e.Model.Revision = cmp.Or(e.Model.Revision, r.assumed[e.Model.Name])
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

// failures returns why requests would fail if the router had both, or nil.
func (r *rules) failures(a, b *engine.Spec) []engine.Mismatch {
	if a == nil || b == nil {
		return nil
	}
	failures, ok := r.known[[2]*engine.Spec{a, b}]
	if !ok {
		failures = r.check(a, b)
		r.known[[2]*engine.Spec{a, b}] = failures
	}
	return failures
}

func (r *rules) check(a, b *engine.Spec) []engine.Mismatch {
	sameModel, regular := a.Model.Name == b.Model.Name, !r.pairs(a.Role) && !r.pairs(b.Role)
	switch {
	case !sameModel && r.MixesModels && (regular || r.meet(a.Role, b.Role)):
		return []engine.Mismatch{{Code: plan.ModelMismatch, Detail: "the router would mix the models " +
			strconv.Quote(a.Model.Name) + " and " + strconv.Quote(b.Model.Name) + ", so each needs a router of its own, and a feed with --model"}}
	case !sameModel || !r.meet(a.Role, b.Role):
		return nil
	}
	for _, pair := range [...][2]*engine.Spec{{a, b}, {b, a}} {
		if !pair[0].Role.Produces() || !pair[1].Role.Consumes() {
			continue
		}
		if failures := plan.Judge(pair[0], pair[1]).Fails; len(failures) > 0 {
			return failures
		}
	}
	return nil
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
		if m.spec != nil && r.pairs(m.Role) {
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

// assumeRevisions gives a model that has no pool one, if it is enough to take its engines
// without a revision to have that of the others. Such a fleet usually works.
func (r *rules) assumeRevisions(members []*candidate) {
	without, given := map[string]bool{}, map[string]map[string]int{}
	for _, m := range members {
		switch {
		case m.spec == nil || !r.pairs(m.Role):
		case m.spec.Model.Revision == "":
			without[m.spec.Model.Name] = true
		case given[m.spec.Model.Name] == nil:
			given[m.spec.Model.Name] = map[string]int{m.spec.Model.Revision: 1}
		default:
			given[m.spec.Model.Name][m.spec.Model.Revision]++
		}
	}
	for model := range without {
		ofModel := slices.DeleteFunc(slices.Clone(members), func(m *candidate) bool { return m.spec == nil || m.spec.Model.Name != model })
		if given[model] == nil || len(r.pools(ofModel)) > 0 {
			continue
		}
		// The empty revision comes last, and undoes the tries.
		for _, revision := range append(commonestFirst(given[model]), "") {
			r.assumed[model] = revision
			for _, m := range ofModel {
				m.spec = r.essence(m.Spec)
			}
			if len(r.pools(ofModel)) > 0 {
				break
			}
		}
	}
	maps.DeleteFunc(r.assumed, func(_, revision string) bool { return revision == "" })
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
}

func newGroup(members ...*candidate) *group {
	g := &group{members: map[*candidate]bool{}}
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
	}
}

func (g *group) hasBothSides() bool { return g.produces && g.consumes }

func (g *group) hasPartnerFor(m *candidate) bool {
	return m.Role.Produces() && g.consumes || m.Role.Consumes() && g.produces
}

// conflict is why a member cannot be in the router with another.
type conflict struct {
	with    *candidate
	reasons []engine.Mismatch
}

// conflict returns nil if m fails with no member of g.
func (r *rules) conflict(m *candidate, g *group) *conflict {
	for _, other := range g.examples {
		if reasons := r.failures(m.spec, other.spec); len(reasons) > 0 {
			return &conflict{other, reasons}
		}
	}
	return nil
}
