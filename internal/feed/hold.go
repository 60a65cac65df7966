package feed

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// switchTimeout is how long the router may lack a side of the chosen pool before another pool is tried.
	switchTimeout = 15 * time.Second
	// retrySwitchAfter keeps a pool that the router could not take from interrupting the serving one again and again.
	retrySwitchAfter = 5 * time.Minute
	// timerInterval is how closely these timers, and --switch-after, are kept.
	timerInterval = 250 * time.Millisecond
)

// hold keeps the serving workers and all that can join them, unless another pool is to take over.
func (g *group) hold() {
	members := g.byClaim(g.free())
	g.markGuests(members)
	serving := g.newSet()
	// With nobody seated, the best pool starts, and not the first engine.
	if len(members) > 0 && (members[0].seated() || len(g.pools) == 0) {
		for _, m := range members {
			if m.checked && !m.guest || serving.refusal(m) == nil {
				serving.add(m)
			}
		}
	}
	if next := g.successor(serving); next != nil {
		g.memory.stalledSince, g.memory.largerSince = g.Now, nil
		serving = g.newSet(next.members...)
		for _, m := range members {
			if !serving.has[m] && m.spec != nil && serving.refusal(m) == nil {
				serving.add(m)
			}
		}
	}
	for _, m := range members {
		if !serving.has[m] {
			m.held = cmp.Or(serving.refusal(m), &conflict{serving.members[0], "it is not in the pool that serves"})
		}
	}
}

// markGuests finds the workers that joined on a doubt, for want of a partner, and now have a pool of their own.
// They go over to that pool, unless the serving one would lose more than half of a side.
func (g *group) markGuests(members []*member) {
	seated := filter(members, func(m *member) bool { return m.seated() && g.poolOf[m.spec] != nil })
	isHost := func(m *member) bool { return g.poolOf[m.spec] == g.poolOf[seated[0].spec] }
	surplus := map[engine.Role]int{}
	for _, m := range seated {
		surplus[m.Role] += map[bool]int{true: 1, false: -1}[isHost(m)]
	}
	if sizeOf(filter(seated, isHost)).complete() && slices.Min(slices.Collect(maps.Values(surplus))) >= 0 {
		for _, m := range seated {
			m.guest = !isHost(m)
		}
	}
}

// successor returns the pool to switch to now, or nil.
func (g *group) successor(serving *set) *pool {
	rivals := slices.DeleteFunc(slices.Clone(g.pools), func(p *pool) bool {
		return !slices.ContainsFunc(p.members, func(m *member) bool { return !serving.has[m] })
	})
	if isRouted(serving.members) {
		for _, m := range serving.members {
			delete(g.next.failedAt, m.Boots.firstID())
		}
		return g.largerForLong(serving, rivals)
	}
	if len(rivals) == 0 {
		return nil
	}
	g.recheck(timerInterval)
	for _, m := range g.free() {
		g.probe(m.Worker)
	}
	best := g.best(rivals)
	switch {
	case len(serving.members) == 0:
		return best
	case !sizeOf(g.alive(best.members)).complete():
		return nil
	case !sizeOf(serving.members).complete():
		return best
	}
	// Both sides are ready, but the router lacks one.
	g.memory.stalledSince = cmp.Or(g.was.stalledSince, g.Now)
	timedOut := g.Now.Sub(g.memory.stalledSince) >= switchTimeout
	if timedOut || g.was.handedOver && isRouted(best.members) || !sizeOf(g.alive(serving.members)).complete() {
		for _, m := range filter(serving.members, func(m *member) bool { return !m.routed() }) {
			g.next.failedAt[m.Boots.firstID()] = g.Now
		}
	}
	if g.lastFailure(best.members).Before(g.lastFailure(serving.members)) {
		return best
	}
	// The feed of the other role has begun the switch that this one is waiting to make.
	if g.Filter.Role != "" && g.lastFailure(best.members).IsZero() && g.isLarger(best, serving) {
		return best
	}
	return nil
}

// largerForLong returns the largest of the pools that have been larger than the serving one for long enough.
func (g *group) largerForLong(serving *set, rivals []*pool) *pool {
	g.memory.largerSince = map[string]time.Time{}
	var due []*pool
	for _, p := range rivals {
		if !g.lastFailure(p.members).IsZero() || !g.isLarger(p, serving) {
			continue
		}
		since := cmp.Or(g.was.largerSince[p.id], g.Now)
		g.memory.largerSince[p.id] = since
		g.recheck(timerInterval)
		if g.Now.Sub(since) >= g.SwitchAfter && g.Table.Settled && g.canSwitchQuickly(serving, p) {
			due = append(due, p)
		}
	}
	if len(due) == 0 {
		return nil
	}
	return g.best(due)
}

// isLarger counts only the rival's workers that the feed has reached. A feed that reaches no engine goes by the registry.
func (g *group) isLarger(rival *pool, serving *set) bool {
	current := sizeOf(g.alive(serving.members))
	if sizeOf(rival.members).compare(sizeOf(filter(serving.members, (*member).routed))) <= 0 {
		return false
	}
	blind := true
	for _, m := range slices.Concat(rival.members, serving.members) {
		p := g.probe(m.Worker)
		blind = blind && (!g.Dials || p.Failures > 0 && !p.EverAnswered)
	}
	reached := filter(rival.members, func(m *member) bool { return blind || g.probeResult(m.Worker).Answering() })
	return sizeOf(reached).compare(current) > 0
}

// canSwitchQuickly is false while the router adds a worker that would have to go, or is busy with an endpoint that would have to come.
func (g *group) canSwitchQuickly(serving *set, to *pool) bool {
	busy := func(m *member) bool {
		return !m.listed && slices.ContainsFunc(g.listedAt[m.key], func(w *member) bool { return w.phase != Stuck })
	}
	arriving := func(m *member) bool { return m.listed && m.phase == Arriving }
	return !slices.ContainsFunc(serving.members, arriving) && !slices.ContainsFunc(to.members, busy)
}

// best prefers a pool that is still in the router, then one that is alive, one that has not failed, and the largest.
func (g *group) best(pools []*pool) *pool {
	return slices.MinFunc(pools, func(a, b *pool) int {
		x, y := sizeOf(g.alive(a.members)), sizeOf(g.alive(b.members))
		return cmp.Or(
			trueFirst(isRouted(a.members), isRouted(b.members)), trueFirst(x.complete(), y.complete()),
			g.lastFailure(a.members).Compare(g.lastFailure(b.members)), y.compare(x),
		)
	})
}

func isRouted(members []*member) bool { return sizeOf(filter(members, (*member).routed)).complete() }

// alive leaves out the workers that the router lacks and that fail their probes, while others answer.
func (g *group) alive(members []*member) []*member {
	return filter(members, func(m *member) bool { return m.routed() || !g.someAnswer || !g.probeResult(m.Worker).Failed() })
}

func (g *group) lastFailure(members []*member) (last time.Time) {
	for _, m := range members {
		if at := g.next.failedAt[m.Boots.firstID()]; at.After(last) {
			last = at
		}
	}
	return last
}
