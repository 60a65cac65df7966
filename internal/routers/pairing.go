package routers

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// Pairing says how a feed keeps engines that fail together out of one request.
type Pairing string

// The values of --pairing. The empty one is PairingHold.
const (
	// PairingHold feeds one pool, and holds the other engines back.
	PairingHold Pairing = "hold"
	// PairingLabel feeds every pool, with a label by which the router keeps them apart.
	PairingLabel Pairing = "label"
	// PairingWarn feeds everything.
	PairingWarn Pairing = "warn"
)

// ParsePairing checks a value of --pairing.
func ParsePairing(value string) (Pairing, error) {
	if p := Pairing(value); p == PairingHold || p == PairingLabel || p == PairingWarn {
		return p, nil
	}
	return "", fmt.Errorf("--pairing is %q: want hold, label or warn", value)
}

// pairer chooses, step by step, which of the ready workers a router gets. The router
// never holds a prefill and a decode that it could pair and that are known to fail.
type pairer struct {
	mode  Pairing
	scope *Scope
	log   *slog.Logger
	// groups turns the whole namespace into workers.
	groups grouping

	// The rest is from the last step. specs has those of the router's workers by boot
	// id, as a worker outlasts its engine's place in the table.
	specs map[string]*engine.Spec
	// chosen stands in for a router that has restarted, or is between two pools.
	chosen map[string]Target
	// logged has the boots that were reported as held.
	logged       map[string]bool
	waitingSince time.Time
}

// choice is the outcome of one step.
type choice struct {
	Progress
	targets []Target
	// deferred wait only until the router shows whether it obeys labels.
	deferred []Target
	held     int
}

// choose picks among the wanted workers, which are by canonical endpoint. namespace
// has all engines that are not down, also those that the filter leaves out.
func (p *pairer) choose(wanted map[string]Target, namespace []engine.Summary, router Contents) (c choice) {
	r := newRules(router)
	wanted = p.usable(wanted, router, &c.Progress)
	labelling := p.mode == PairingLabel && router.Labels != LabelsIgnored
	if p.mode == PairingLabel && !labelling {
		c.Problems = append(c.Problems, errors.New("the router ignores pool labels, so the feed works as with --pairing hold; SMG 1.13 and llm-d obey them"))
	}
	separated := labelling && router.Labels == LabelsObeyed

	p.identify(r.Workers, wanted, namespace)
	members, fixed := p.members(r, wanted, namespace, separated)
	r.divide(slices.Concat(members, fixed))
	c.Problems = append(c.Problems, p.misnamed(namespace)...)
	held := r.decide(members, fixed, separated)
	isHeld := func(m *candidate) bool { return held[m] != nil }
	if labelling {
		fed := slices.DeleteFunc(slices.Clone(members), isHeld)
		maps.Copy(held, r.label(fed))
	}
	if !labelling || separated {
		c.held = p.reportHeld(members, held)
	} else {
		for m := range held {
			if m.mine {
				c.deferred = append(c.deferred, m.Target)
			}
		}
	}
	if p.mode != PairingWarn {
		members = slices.DeleteFunc(members, isHeld)
	} else if c.held > 0 {
		c.held, c.Problems = 0, append(c.Problems, errors.New("the router has engines that fail together, as --pairing is warn"))
	}
	p.admit(r, members, labelling, separated, &c)
	return c
}

// misnamed names the flag that would give one of our models its other side.
func (p *pairer) misnamed(namespace []engine.Summary) (problems []error) {
	engines := make([]*engine.Summary, len(namespace))
	for i := range namespace {
		engines[i] = &namespace[i]
	}
	found := fleet.FindMisnamed(engines)
	for _, model := range slices.Sorted(maps.Keys(found)) {
		if m := found[model]; p.scope.selectsButForRole(&m.Engine.Spec) {
			problems = append(problems, fmt.Errorf("model %q has only %s engines. %s. %s", model, m.Engine.Role, m, fleet.ServedNameAdvice))
		}
	}
	return problems
}

// usable returns the wanted workers that the router can take. No other may count as a side of a pool.
func (p *pairer) usable(wanted map[string]Target, router Contents, progress *Progress) map[string]Target {
	wanted = maps.Clone(wanted)
	for _, key := range slices.Sorted(maps.Keys(wanted)) {
		// An earlier feed may have left a worker that this one's filter does not select.
		if spec := p.scope.specs[wanted[key].Boots.firstID()]; wanted[key].Spec == nil && spec != nil && !p.scope.selects(spec) {
			delete(wanted, key)
			continue
		}
		err := router.Check(wanted[key])
		if errors.Is(err, errResolving) {
			progress.Busy = true
		} else if err != nil {
			progress.Problems = append(progress.Problems, fmt.Errorf("engine %s at %s is left out: %w", nameOf(wanted[key]), wanted[key].URL, err))
		}
		if err != nil {
			delete(wanted, key)
		}
	}
	return wanted
}

func nameOf(t Target) string {
	if len(t.Boots) == 0 {
		return t.URL
	}
	return t.Boots[0].Name
}

// identify gives the router's workers their specs, where those are known.
func (p *pairer) identify(listed []Listed, wanted map[string]Target, namespace []engine.Summary) {
	atEndpoint := map[string]*engine.Spec{}
	if slices.ContainsFunc(listed, func(w Listed) bool { return len(w.Boots) == 0 }) {
		for i := range namespace {
			if s := &namespace[i]; hasItsEndpoint(s) {
				atEndpoint[engine.CanonicalEndpoint(s.Endpoint)] = &s.Spec
			}
		}
	}
	specs := map[string]*engine.Spec{}
	for key, t := range wanted {
		id := t.Boots.firstID()
		t.Spec = cmp.Or(t.Spec, p.scope.specs[id], p.specs[id])
		specs[id], wanted[key] = t.Spec, t
	}
	for i := range listed {
		w := &listed[i]
		id := w.Boots.firstID()
		w.Spec = cmp.Or(w.Spec, p.scope.specs[id], specs[id])
		if id == "" {
			w.Spec = atEndpoint[engine.CanonicalEndpoint(w.URL)]
		} else if w.Mine || w.Healthy { // What a feed that is gone has left behind must not hold engines back for ever.
			w.Spec = cmp.Or(w.Spec, p.specs[id])
			specs[id] = w.Spec
		}
		if w.Spec != nil && w.Spec.Role != w.Role { // Added by hand, in a role that the engine did not register.
			retyped := *w.Spec
			retyped.Role, w.Spec = w.Role, &retyped
		}
	}
	delete(specs, "")
	p.specs = specs
}

// members returns the workers to choose among, and those in the router that are no part of the choice.
func (p *pairer) members(r *rules, wanted map[string]Target, namespace []engine.Summary, separated bool) (members, fixed []*candidate) {
	byKey := map[string]*candidate{}
	if p.scope.filter.Role != "" {
		for key, t := range p.groups.ready(namespace) {
			if p.scope.isOtherSide(t.Spec) && r.Check(t) == nil {
				byKey[key] = &candidate{Target: t, key: key}
			}
		}
	}
	for key, t := range wanted {
		if t.Spec != nil { // Without a spec, a label that is lost cannot be worked out again.
			t.Pool = ""
		}
		byKey[key] = &candidate{Target: t, key: key, mine: true}
	}
	someServed := false
	for _, w := range r.Workers {
		key := engine.CanonicalEndpoint(w.URL)
		m := byKey[key]
		fromOtherSide := w.Feed != "" && w.Spec != nil && p.scope.isOtherSide(w.Spec)
		switch {
		case w.Phase == Leaving || w.Phase == Retired:
		case m != nil && m.Boots.same(w.Boots) && (w.Mine || !m.mine):
			m.served, m.Pool = true, w.Pool
			someServed = someServed || r.pairs(m.Role)
		case w.Mine:
		case fromOtherSide && p.scope.specs[w.Boots.firstID()] != nil: // It is not ready, so its feed will remove it.
		case m == nil && (fromOtherSide || separated && w.Pool != ""):
			byKey[key] = &candidate{Target: w.Target, key: key, served: true}
		default:
			fixed = append(fixed, &candidate{Target: w.Target, key: key, spec: r.essence(w.Spec), feed: w.Feed})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		m := byKey[key]
		// The feeds of two roles share no memory, so they go by the router alone.
		if before, ok := p.chosen[key]; ok && !m.served && p.scope.filter.Role == "" && before.Boots.same(m.Boots) {
			m.served, m.Pool = !someServed, before.Pool
		}
		m.spec = r.essence(m.Spec)
		members = append(members, m)
	}
	return members, fixed
}

// decide returns the members to hold back. separated says that labels keep the pools apart.
func (r *rules) decide(members, fixed []*candidate, separated bool) map[*candidate]*conflict {
	// When two feeds have added workers that fail together, only one of them gives way.
	all, senior := newGroup(fixed...), newGroup()
	for _, f := range fixed {
		if f.feed <= r.Feed {
			senior.add(f)
		}
	}
	held := map[*candidate]*conflict{}
	members = slices.DeleteFunc(slices.Clone(members), func(m *candidate) bool {
		against := all
		if m.served {
			against = senior
		}
		if c := r.conflict(m, against); c != nil {
			held[m] = c
		}
		return held[m] != nil
	})
	unsettled := map[string]Phase{}
	for _, w := range r.Workers {
		if w.Phase != Routed {
			unsettled[engine.CanonicalEndpoint(w.URL)] = w.Phase
		}
	}
	for m, c := range r.hold(members, unsettled) {
		// Labels keep pairs right, but not the requests for one model from another's engines.
		if !separated || c.with.spec.Model.Name != m.spec.Model.Name {
			held[m] = c
		}
	}
	return held
}

// reportHeld logs each of our workers once for as long as it is held, and counts them.
func (p *pairer) reportHeld(members []*candidate, held map[*candidate]*conflict) (count int) {
	message := "an engine is held back"
	if p.mode == PairingWarn {
		message = "an engine is fed although requests will fail"
	}
	logged := map[string]bool{}
	for _, m := range members {
		c, id := held[m], m.Boots.firstID()
		if c == nil || !m.mine {
			continue
		}
		logged[id] = true
		if p.logged[id] {
			continue
		}
		var details []string
		for _, reason := range c.reasons {
			details = append(details, reason.Detail)
		}
		against := nameOf(c.with.Target)
		if !c.with.mine {
			against += ", which this feed does not manage"
		}
		p.log.Warn(message, "engine", nameOf(m.Target), "url", m.URL, "against", against, "reason", strings.Join(details, ". "))
	}
	p.logged = logged
	return len(logged)
}
