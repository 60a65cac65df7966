package feed

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	busyInterval = 100 * time.Millisecond
	// A router that is between two pools refuses requests, so at first it is read again almost at once.
	urgentInterval, urgentFor = 2 * time.Millisecond, time.Second
	// StuckAfter is how long a change may take before it is reported.
	StuckAfter = 10 * time.Second
)

// reconcile turns the groups' choices into changes that never let two workers meet that fail together.
func (s *step) reconcile(groups []*group) {
	chosen := map[string]*member{}
	for _, g := range groups {
		for _, m := range g.members {
			if m.held == nil || s.Pairing == Warn {
				chosen[m.key] = m
			} else {
				s.departures[m.Boots.firstID()] = departure{cause: "it is held back: " + m.held.reason, serves: true}
			}
			s.record(m)
		}
	}
	var additions []Worker
	for _, g := range groups {
		additions = append(additions, g.reconcile(chosen)...)
		s.next.groups[g.key] = g.memory
	}
	s.throttle(additions)
	if slices.ContainsFunc(s.listed, func(w *member) bool { return w.phase != Routed && w.phase != Stuck }) {
		s.recheck(busyInterval)
	}
}

// record puts a candidate's fate into the report and the memory.
func (s *step) record(m *member) {
	fed := m.held == nil || s.Pairing == Warn
	// Without a spec, only the memory has the label under which it can return.
	if fed || s.labelling && m.spec == nil {
		s.next.workers[m.key] = remembered{Worker: m.Worker, chosen: m.held == nil}
	}
	if !m.mine {
		return
	}
	if m.held != nil {
		e := m.held.exclusion(m)
		if !fed {
			s.leaveOut(m.Worker, e)
			return
		}
		s.out.Mismatched = append(s.out.Mismatched, e)
	}
	s.out.Fed++
	for _, b := range m.Boots {
		s.accounted[b.ID] = true
	}
	if m.lapsed {
		s.out.Kept++
		s.warn("the leases behind %s have lapsed, so it stays only while it answers probes: can its agent reach the registry?", m.URL)
	}
}

// reconcile decides the group's changes, and returns the workers that can be added now. chosen has those of all groups.
func (g *group) reconcile(chosen map[string]*member) (additions []Worker) {
	stale, staying, outgoing := g.sortEntries(chosen)
	var blocked []*member
	obstacles := map[*member]*member{}
	for _, m := range g.members {
		if chosen[m.key] != m || !m.mine {
			continue
		}
		entries := g.listedAt[m.key]
		if slices.ContainsFunc(entries, func(w *member) bool { return !w.mine }) {
			g.warn("the router has %s from someone else, so it will not follow restarts or drains: remove it there", m.URL)
			continue
		}
		switch {
		case m.listed && (!g.idle(m.key) || !slices.ContainsFunc(entries, func(w *member) bool { return w.Pool != m.Pool })):
			g.out.Keep = append(g.out.Keep, m.Worker)
		case m.listed && (entries[0].Pool == "" || g.obstacle(m, outgoing) == nil):
			g.out.Relabel = append(g.out.Relabel, m.Worker)
		case m.listed:
			g.out.Keep = append(g.out.Keep, m.Worker)
			g.out.Keep[len(g.out.Keep)-1].Pool = entries[0].Pool
		case len(entries) > 0 && !g.Router.Atomic:
			g.leaveOut(m.Worker, Exclusion{Kind: Waiting, Reason: "the router is not done with the last change of its endpoint"})
		default:
			obstacles[m] = g.obstacle(m, outgoing)
			if obstacles[m] == nil {
				additions = append(additions, m.Worker)
			} else {
				blocked = append(blocked, m)
			}
		}
	}
	if g.canHandOver(staying, outgoing[""], blocked) {
		stale = g.handOver(stale, outgoing[""].members, blocked)
	} else {
		for _, m := range blocked {
			g.waitFor(obstacles[m], m)
		}
	}
	g.remove(stale, staying)
	return additions
}

// sortEntries divides the router's list. stale has this feed's workers to remove now, and staying the routed ones
// that remain. outgoing has, by label, all that may still get requests in a place that they are not chosen for.
func (g *group) sortEntries(chosen map[string]*member) (stale, staying []*member, outgoing map[string]*set) {
	outgoing = map[string]*set{"": g.newSet()}
	for _, w := range g.entries {
		m := chosen[w.key]
		wanted := m != nil && m.Boots.same(w.Boots)
		if w.phase == Routed && (wanted || w.foreign()) {
			staying = append(staying, w)
		}
		// A DP-aware router lists one worker several times.
		if w.mine && !wanted && g.idle(w.key) && w == g.listedAt[w.key][0] {
			stale = append(stale, w)
		}
		switch {
		case w.foreign() || w.phase == Retired || w.mine && g.Router.Atomic || g.Pairing == Warn:
		case wanted && w.Pool == m.Pool && w.phase != Leaving:
		// An addition that hangs must not hold up the fleet, if its engine is dead or its switch has been given up.
		case w.phase == Stuck && (!g.probe(w.Worker).Answering() || !g.next.failedAt[w.Boots.firstID()].IsZero()):
		default:
			outgoing[w.Pool] = cmp.Or(outgoing[w.Pool], g.newSet())
			outgoing[w.Pool].add(w)
		}
	}
	return stale, staying, outgoing
}

// idle reports whether the endpoint can take a change. A router's jobs run in any order, so it gets one at a time.
func (s *step) idle(key string) bool {
	return !slices.ContainsFunc(s.listedAt[key], func(w *member) bool { return w.phase != Routed })
}

// obstacle returns a worker that must leave, or get another label, before the router may have m.
func (g *group) obstacle(m *member, outgoing map[string]*set) *member {
	labels := []string{"", m.Pool}
	if m.Pool == "" {
		labels = slices.Sorted(maps.Keys(outgoing))
	}
	for _, label := range labels {
		s := outgoing[label]
		if s == nil {
			continue
		}
		if c := s.conflict(m); c != nil {
			return c.with
		}
		if unknown := s.unknownPartner(m); unknown != nil {
			return unknown
		}
	}
	return nil
}

func (g *group) waitFor(obstacle, m *member) {
	g.next.blockedSince = cmp.Or(g.prev.blockedSince, g.Now)
	switch waited := g.Now.Sub(g.next.blockedSince); {
	case waited < urgentFor:
		g.recheck(urgentInterval)
	case waited < StuckAfter:
		g.recheck(busyInterval)
	default:
		g.warn("engines that would fail with %s are not added until the router has dropped it", obstacle.URL)
	}
	g.leaveOut(m.Worker, Exclusion{Kind: Waiting, Reason: "the router must first drop workers that it may fail with"})
}

// canHandOver reports whether the outgoing workers serve now, and the blocked ones must replace them before anything serves again.
func (g *group) canHandOver(staying []*member, outgoing *set, blocked []*member) bool {
	if !g.Router.HandsOver || g.was.handedOver || g.labelling || g.key.regular || sizeOf(staying).complete() {
		return false
	}
	// An addition cannot be called back, and a label is left only by a hand-over that is not cleaned up yet.
	unsettled := func(w *member) bool { return w.otherSide || w.Pool != "" && w.phase != Retired }
	arriving := func(w *member) bool { return w.phase == Arriving || w.phase == Stuck }
	return !slices.ContainsFunc(g.entries, unsettled) && !slices.ContainsFunc(outgoing.members, arriving) &&
		sizeOf(slices.Concat(staying, filter(outgoing.members, g.stillServes))).complete() &&
		sizeOf(slices.Concat(staying, blocked)).complete()
}

func (s *step) stillServes(w *member) bool { return w.phase == Routed && s.departureOf(w).serves }

func (s *step) departureOf(w *member) departure {
	return cmp.Or(s.departures[w.Boots.firstID()], s.reports.against(w.Worker), departure{cause: "the registry does not have it as ready"})
}

// handOver returns the stale workers that take no part in it.
func (g *group) handOver(stale, outgoing, blocked []*member) []*member {
	var h HandOver
	// The workers that still serve go first, so that the router keeps those until last.
	for _, w := range slices.SortedStableFunc(slices.Values(outgoing), func(a, b *member) int {
		return trueFirst(g.stillServes(a), g.stillServes(b))
	}) {
		h.From = append(h.From, w.Worker)
	}
	for _, m := range slices.SortedStableFunc(slices.Values(blocked), func(a, b *member) int {
		return trueFirst(g.probeResult(a.Worker).Answering(), g.probeResult(b.Worker).Answering())
	}) {
		h.To = append(h.To, m.Worker)
	}
	g.out.HandOvers, g.memory.handedOver = append(g.out.HandOvers, h), true
	g.recheck(urgentInterval)
	return filter(stale, func(w *member) bool { return !g.stillServes(w) })
}

// remove also replaces the workers whose last partner has failed, as the router has counted those failures against them.
func (g *group) remove(stale, staying []*member) {
	type side struct {
		label string
		role  engine.Role
	}
	failed := map[side]bool{}
	for _, w := range stale {
		d := g.departureOf(w)
		g.out.Remove = append(g.out.Remove, Removal{w.Worker, d.cause})
		failed[side{w.Pool, w.Role}] = failed[side{w.Pool, w.Role}] || !d.serves
	}
	if !g.Router.BlamesBothSides || g.key.regular {
		return
	}
	for _, w := range staying {
		delete(failed, side{w.Pool, w.Role})
	}
	for _, w := range staying {
		partners := side{w.Pool, map[engine.Role]engine.Role{engine.Prefill: engine.Decode, engine.Decode: engine.Prefill}[w.Role]}
		if !failed[partners] || !w.mine || !g.idle(w.key) {
			continue
		}
		if i := slices.IndexFunc(g.out.Keep, func(k Worker) bool { return k.Key() == w.key }); i >= 0 {
			const cause = "its last partner has failed, so it is added again with a new circuit breaker"
			g.leaveOut(g.out.Keep[i], Exclusion{Kind: Waiting, Reason: cause})
			g.out.Remove, g.out.Keep = append(g.out.Remove, Removal{w.Worker, cause}), slices.Delete(g.out.Keep, i, i+1)
		}
	}
}

// throttle starts as many additions as leave the router room for removals: adding an engine that does not answer
// takes a job slot for half an hour. A few start unchecked, as the router may reach engines that the feed cannot.
func (s *step) throttle(additions []Worker) {
	slots := s.Router.JobSlots
	if slots == 0 {
		s.out.Add = additions
		return
	}
	// The smaller share leaves room for what an earlier feed, or a second one, has got stuck.
	room, uncheckedRoom, stuck := 2*slots, slots*3/10, false
	if !s.Dials {
		uncheckedRoom = slots * 8 / 10
	}
	for _, w := range s.listed {
		if w.phase == Arriving {
			room--
		}
		if (w.phase == Arriving && len(additions) > 0 || w.phase == Stuck) && !s.probe(w.Worker).Answering() {
			uncheckedRoom, stuck = uncheckedRoom-1, stuck || w.phase == Stuck
		}
	}
	for _, w := range AlternateRoles(additions) {
		answers := s.probeResult(w).Answering()
		if room > 0 && (answers || uncheckedRoom > 0) {
			s.out.Add, room = append(s.out.Add, w), room-1
			if !answers {
				uncheckedRoom--
			}
			continue
		}
		s.probe(w)
		if stuck && !answers {
			s.leaveOut(w, Exclusion{Kind: Refused, Reason: "it does not answer, and the router is stuck on other engines that do not"})
		} else {
			s.leaveOut(w, Exclusion{Kind: Waiting, Reason: "the router is busy with other additions"})
		}
	}
}
