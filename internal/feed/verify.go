package feed

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

const (
	// A boot that has failed is tried again after a pause that doubles from retryFirst to retryLongest.
	retryFirst, retryLongest = 10 * time.Second, time.Minute
	// proofLasts ends a hold that no later trial confirms, since the probe may have broken for everyone.
	proofLasts = 10 * time.Minute
	// maxTrials bounds the load that a large scale-up puts on the engines that serve.
	maxTrials = 32
	// evidence follows what happened to the leg that failed.
	evidence = " (two requests failed, and the same one worked on engines that serve)"
)

// verification is what real requests have shown of one boot.
type verification struct {
	// cleared boots are not tried again. passed says that a request has worked.
	cleared, passed bool
	// suspect says that a trial has failed, which no later one has made up for.
	suspect bool
	// since is when the boot began to wait for its first trial.
	since time.Time
	trial trial
	// rounds counts the trials that are over, and retryAt is when the next is due.
	rounds  int
	retryAt time.Time
	// proof holds the boot back from provedAt on.
	proof    Exclusion
	provedAt time.Time
}

// verifier is one step's work on a group's verifications.
type verifier struct {
	*group
	// serving has the routed members that nothing speaks against.
	serving *set
	// The rest is by spec, so that many engines cost no more than one.
	partners map[*engine.Spec][]*member
	controls map[*engine.Spec]*Request
	verdicts map[[2]*engine.Spec]bool
}

// verify takes the members out of the group, and out of its pools, that wait for a real request or have failed one.
func (g *group) verify() {
	v := verifier{g, g.newSet(), map[*engine.Spec][]*member{}, map[*engine.Spec]*Request{}, map[[2]*engine.Spec]bool{}}
	for _, m := range g.free() {
		if m.routed() && g.summaryOf(m) != nil && !v.before(m).suspect {
			v.serving.add(m)
		}
	}
	out := map[*member]bool{}
	for _, m := range g.free() {
		next, exclusion := v.advance(m)
		g.next.verified[m.Boots.firstID()] = next
		if exclusion.Kind == "" {
			continue
		}
		out[m], g.departures[m.Boots.firstID()] = true, departure{cause: "it fails real requests"}
		if m.mine {
			g.leaveOut(m.Worker, exclusion)
		}
	}
	if len(out) == 0 {
		return
	}
	stays := func(m *member) bool { return !out[m] }
	g.members = filter(g.members, stays)
	for _, p := range g.pools {
		p.members = filter(p.members, stays)
	}
	g.pools = slices.DeleteFunc(g.pools, func(p *pool) bool { return !sizeOf(p.members).complete() })
	maps.DeleteFunc(g.poolOf, func(_ *engine.Spec, p *pool) bool { return !sizeOf(p.members).complete() })
}

func (v verifier) before(m *member) verification { return v.prev.verified[m.Boots.firstID()] }

// advance returns the member's next verification, and why it is left out, if it is.
func (v verifier) advance(m *member) (verification, Exclusion) {
	s := v.before(m)
	if s.cleared || m.seated() && !s.suspect {
		return verification{cleared: true, passed: s.passed}, Exclusion{}
	}
	canTry := v.summaryOf(m) != nil && len(v.partnersOf(m)) > 0
	// What cannot be tried again may have been mended, so it is fed rather than leave its pool without a side.
	if !canTry && (s.provedAt.IsZero() || !v.hasSubstitute(m)) {
		return verification{suspect: s.suspect}, Exclusion{}
	}
	if s.since.IsZero() {
		s.since = v.Now
	}
	if canTry && !s.trial.open && !v.Now.Before(s.retryAt) && v.trials < maxTrials {
		s.trial, v.trials = v.newTrial(m, s.rounds), v.trials+1
	}
	outcome, failure := s.trial.advance(v.step)
	switch outcome {
	case worked:
		v.out.Verified = append(v.out.Verified, Verified{Engine: m.Name(), With: s.trial.partner})
		return verification{cleared: true, passed: true}, Exclusion{}
	case failed:
		s.suspect, s.provedAt = true, v.Now
		s.proof = Exclusion{Kind: Failed, Against: s.trial.partner, Leg: failure.Leg, Reason: "it " + failure.How + evidence}
		fallthrough
	case unproved:
		s.retryAt, s.rounds = v.Now.Add(min(retryFirst<<min(s.rounds, 8), retryLongest)), s.rounds+1
	case pending:
	}
	switch {
	case v.Now.Sub(s.provedAt) < proofLasts:
		v.out.Send = append(v.out.Send, s.trial.requests()...)
		return s, s.proof
	case outcome == unproved || v.Now.Sub(s.since) >= VerifyWithin:
		why := "nothing was proved in time"
		if failure != nil {
			why = failure.Error()
		}
		v.out.Verified = append(v.out.Verified, Verified{Engine: m.Name(), With: s.trial.partner, Doubt: why})
		return verification{cleared: true}, Exclusion{}
	}
	v.out.Send = append(v.out.Send, s.trial.requests()...)
	v.recheck(timerInterval)
	if m.seated() {
		return s, Exclusion{}
	}
	// Passing would not let it in.
	if c := v.serving.conflict(m); c != nil && !v.labelling && v.Pairing != Warn {
		return s, c.exclusion(m)
	}
	return s, Exclusion{Kind: Waiting, Reason: "a real request is being sent through it"}
}

// hasSubstitute reports whether the member's pool has another of its role that is known to be there.
func (v verifier) hasSubstitute(m *member) bool {
	p := v.poolOf[m.spec]
	return p != nil && slices.ContainsFunc(p.members, func(other *member) bool {
		return other.Role == m.Role && !v.before(other).suspect && (other.routed() || v.before(other).passed)
	})
}

// newTrial takes another partner each round, so that the fault of one is not held against the member for good.
func (v verifier) newTrial(m *member, round int) trial {
	others := filter(v.partnersOf(m), func(other *member) bool { return other != m })
	partner := others[(v.trials+round)%len(others)]
	control := v.controlWith(partner)
	if control == nil {
		control = v.anyControl()
	}
	return newTrial(fmt.Sprint(m.Boots.firstID(), "/", v.Now.UnixNano()), partner.Name(), *v.request(m, partner), *control, v.Now)
}

// partnersOf returns those with which the member can be tried: the ones that are known to work, if there are any.
// It returns none while no pair serves, as a failure would then prove nothing.
func (v verifier) partnersOf(m *member) []*member {
	if found, known := v.partners[m.spec]; known {
		return found
	}
	var possible, found []*member
	if v.serving.conflict(m) == nil {
		possible = v.serving.members
	}
	if p := v.poolOf[m.spec]; p != nil {
		possible = slices.Concat(possible, p.members)
	}
	if v.anyControl() != nil {
		possible = filter(possible, func(other *member) bool { return v.request(m, other) != nil })
		found = filter(possible, func(other *member) bool { return v.serving.has[other] || v.before(other).passed })
		if len(found) == 0 {
			found = possible
		}
	}
	// A member of the role both is among the partners of its own spec.
	if len(found) == 1 && found[0].spec == m.spec && !v.serving.has[found[0]] {
		found = nil
	}
	v.partners[m.spec] = found
	return found
}

// controlWith returns a request through the member and another that serves, or nil.
func (v verifier) controlWith(m *member) *Request {
	if !v.serving.has[m] {
		return nil
	}
	for _, other := range v.serving.members {
		if r := v.request(m, other); r != nil && other != m {
			return r
		}
	}
	return nil
}

func (v verifier) anyControl() *Request {
	for _, m := range v.serving.examples {
		control, known := v.controls[m.spec]
		if !known {
			control = v.controlWith(m)
			v.controls[m.spec] = control
		}
		if control != nil {
			return control
		}
	}
	return nil
}

// request is nil unless the two have the verdict pairs, since a mismatch can end a stock decoder.
func (v verifier) request(a, b *member) *Request {
	if !a.Role.Produces() || !b.Role.Consumes() {
		a, b = b, a
	}
	if !a.Role.Produces() || !b.Role.Consumes() || v.summaryOf(a) == nil || v.summaryOf(b) == nil {
		return nil
	}
	specs := [2]*engine.Spec{a.spec, b.spec}
	pairs, known := v.verdicts[specs]
	if !known {
		pairs = plan.Judge(a.spec, b.spec).Outcome() == plan.Pairs
		v.verdicts[specs] = pairs
	}
	if !pairs {
		return nil
	}
	return &Request{Producer: v.summaryOf(a), Consumer: v.summaryOf(b)}
}

// summaryOf is nil unless the table has the member's first engine as ready.
func (s *step) summaryOf(m *member) *engine.Summary {
	if m.spec == nil {
		return nil
	}
	return s.ready[m.Boots.firstID()]
}

// recallVerifications carries them over for every boot that lives, so that one which flaps is not tried again.
func (s *step) recallVerifications() {
	s.ready = make(map[string]*engine.Summary, len(s.Table.Engines))
	for _, e := range s.Table.Engines {
		if e.State == engine.Ready {
			s.ready[e.BootID] = e
		}
		if was, known := s.prev.verified[e.BootID]; known {
			// A trial lasts only while each step asks for its requests, which verify does.
			s.next.verified[e.BootID] = verification{cleared: was.cleared, passed: was.passed, suspect: was.suspect}
			if was.trial.open {
				s.trials++
			}
		}
	}
}
