package feed

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// groupKey is equal for the workers that may get the same requests. model is empty in a router that mixes models.
type groupKey struct {
	// regular workers are never paired.
	regular bool
	model   string
}

type groupMemory struct {
	// model is the one that the group serves, in a router that mixes models.
	model string
	// largerSince has the pools that are larger than the serving one, by id.
	largerSince map[string]time.Time
	// stalledSince is when the router began to lack a side of the chosen pool.
	stalledSince time.Time
	handedOver   bool
	// pools is plan's division of the boots in pooled, whose names are their keys.
	pooled []string
	pools  []plan.Pool
}

// group is one step's choice among the workers of one groupKey.
type group struct {
	*step
	key groupKey
	was groupMemory
	// memory is for the next step.
	memory groupMemory
	// members are the candidates, and entries are from the router's list.
	members, entries []*member
	pools            []*pool
	poolOf           map[*engine.Spec]*pool
}

type pool struct {
	id      string
	members []*member
}

func (s *step) keyOf(m *member) groupKey {
	key := groupKey{regular: !s.pairs(m.Role)}
	if !s.Router.MixesModels {
		key.model = m.Model
	}
	return key
}

// group divides the candidates and the router's list. A group that has served a model lasts, even with no worker.
func (s *step) group(candidates []*member) []*group {
	groups := map[groupKey]*group{}
	at := func(key groupKey) *group {
		if groups[key] == nil {
			was := s.prev.groups[key]
			groups[key] = &group{step: s, key: key, was: was, memory: groupMemory{model: was.model}}
		}
		return groups[key]
	}
	for key, was := range s.prev.groups {
		if was.model != "" {
			at(key)
		}
	}
	for _, m := range candidates {
		g := at(s.keyOf(m))
		g.members = append(g.members, m)
	}
	for _, m := range s.listed {
		g := at(s.keyOf(m))
		g.entries = append(g.entries, m)
	}
	order := func(g *group) string { return fmt.Sprint(g.key) }
	return slices.SortedFunc(maps.Values(groups), func(a, b *group) int { return cmp.Compare(order(a), order(b)) })
}

// choose sets held on the members that the router must not have, and Pool on the others.
func (g *group) choose() {
	g.yieldToForeign()
	if !g.key.regular {
		g.divide()
	}
	if g.Router.MixesModels {
		g.keepOneModel()
	}
	if g.Verify && !g.key.regular {
		g.verify()
	}
	if g.labelling && !g.key.regular {
		g.label()
		return
	}
	for _, m := range g.members {
		m.Pool = ""
	}
	if !g.key.regular {
		g.hold()
	}
}

// free returns the members that nothing has held back so far.
func (g *group) free() []*member {
	return filter(g.members, func(m *member) bool { return m.held == nil })
}

// yieldToForeign holds the members that fail with a worker that this feed cannot remove.
// When two feeds have added workers that fail together, only the later by name gives way.
func (g *group) yieldToForeign() {
	all, higherPriority := g.newSet(), g.newSet()
	for _, w := range g.entries {
		if !w.foreign() || w.phase == Retired || g.labelling && w.Pool != "" && !g.Router.MixesModels {
			continue
		}
		all.add(w)
		if w.owner.Name+w.owner.Filter <= g.Owner.Name+g.Owner.Filter {
			higherPriority.add(w)
		}
	}
	for _, m := range g.members {
		against := all
		if m.listed {
			against = higherPriority
		}
		if c := against.conflict(m); c != nil && (!g.labelling || c.with.Pool == "" || c.with.Model != m.Model) {
			m.held = c
		}
	}
	g.outstayStrays()
}

// outstayStrays keeps the workers that serve, where giving way to one that was added by hand would leave the router
// with no pair, or with another model. Only who added that worker can end its wrong pairs.
func (g *group) outstayStrays() {
	foreign := filter(g.entries, func(w *member) bool { return w.foreign() && w.phase == Routed })
	servesOn := sizeOf(slices.Concat(foreign, g.free())).complete()
	for _, m := range g.members {
		if c := m.held; c != nil && m.routed() && c.with.owner.Name == "" && (!servesOn || c.with.Model != m.Model) && g.Pairing != Warn {
			m.held = nil
			g.warn("the router has %s from someone else, and it fails with engines that serve: remove it there", c.with.URL)
			if m.mine {
				g.out.Mismatched = append(g.out.Mismatched, c.exclusion(m))
			}
		}
	}
}

// divide finds the pools as `kvregistry pools` would. They are worked out again only when the boots change.
func (g *group) divide() {
	byKey := map[string]*member{}
	for _, m := range g.free() {
		if m.spec != nil {
			byKey[m.key], g.memory.pooled = m, append(g.memory.pooled, m.key, m.Boots.firstID())
		}
	}
	g.memory.pools = g.was.pools
	if !slices.Equal(g.memory.pooled, g.was.pooled) {
		var engines []*engine.Summary
		for key, m := range byKey {
			engines = append(engines, &engine.Summary{Name: key, State: engine.Ready, Spec: *m.spec})
		}
		g.memory.pools = plan.NewPools(engines).Pools
	}
	g.poolOf = map[*engine.Spec]*pool{}
	for _, planned := range g.memory.pools {
		p := &pool{id: planned.ID}
		for _, key := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(planned.Prefill, planned.Decode)))) {
			p.members, g.poolOf[byKey[key].spec] = append(p.members, byKey[key]), p
		}
		g.pools = append(g.pools, p)
	}
}

// keepOneModel holds all models but one. Once that one has served, no other replaces it, even if all its engines are gone.
func (g *group) keepOneModel() {
	routed := filter(g.entries, func(w *member) bool { return !w.foreign() && w.phase == Routed && w.Model != "" })
	// A new feed cannot tell whether a router with one side has served.
	if g.memory.model == "" && (sizeOf(routed).complete() || len(routed) > 0 && g.prev.workers == nil) {
		g.memory.model = commonest(routed, func(w *member) string { return w.Model })[0]
	}
	members := filter(g.byClaim(g.free()), func(m *member) bool { return m.Model != "" })
	if len(members) == 0 {
		return
	}
	first := members[0]
	if len(g.pools) > 0 {
		first = g.best(g.pools).members[0]
	}
	model := cmp.Or(g.Filter.Model, g.memory.model, first.Model)
	served := &member{Worker: Worker{URL: fmt.Sprintf("model %q", model), Model: model}, mine: true}
	if i := slices.IndexFunc(members, func(m *member) bool { return m.Model == model }); i >= 0 {
		served = members[i]
	}
	for _, m := range members {
		if m.Model != model {
			m.held = mixedModels(m, served)
		}
	}
	g.pools = slices.DeleteFunc(g.pools, func(p *pool) bool { return p.members[0].Model != model })
}

// commonest returns the members' values but "", the commonest first.
func commonest(members []*member, value func(*member) string) []string {
	counts := map[string]int{}
	for _, m := range members {
		counts[value(m)]++
	}
	delete(counts, "")
	return slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], cmp.Compare(a, b)) })
}

// byClaim orders members by their claim to a place: those that were chosen or are in the router, and then
// the others. Among equals, the pool that has more of them goes first, and then the commoner spec.
func (g *group) byClaim(members []*member) []*member {
	type cohort struct {
		pool   *pool
		seated bool
	}
	cohorts, specs := map[cohort]int{}, map[*engine.Spec]int{}
	cohortOf := func(m *member) cohort { return cohort{g.poolOf[m.spec], m.seated()} }
	for _, m := range members {
		specs[m.spec]++
		if g.poolOf[m.spec] != nil {
			cohorts[cohortOf(m)]++
		}
	}
	return slices.SortedStableFunc(slices.Values(members), func(a, b *member) int {
		return cmp.Or(
			trueFirst(a.checked, b.checked), trueFirst(a.wasChosen, b.wasChosen), trueFirst(a.seated(), b.seated()),
			cohorts[cohortOf(b)]-cohorts[cohortOf(a)], specs[b.spec]-specs[a.spec],
		)
	})
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	default:
		return 1
	}
}

func filter(members []*member, keep func(*member) bool) (kept []*member) {
	for _, m := range members {
		if keep(m) {
			kept = append(kept, m)
		}
	}
	return kept
}
