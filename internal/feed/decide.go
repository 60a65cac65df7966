// Package feed keeps the workers of a stock router equal to the engines that can serve.
//
// Each step of Run reads a Table from the registry, a Listing from the Router and what the engines have answered. Decide turns
// them into Changes, and the Router applies those. Only Decide has rules, and it does no I/O. The subpackages
// have the routers. test/feed checks Decide's invariants against a model router.
package feed

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/internal/probe"
)

// Pairing says how a feed keeps engines that fail together out of one request.
type Pairing string

// The values of --pairing. The empty one is Hold.
const (
	// Hold feeds one pool, and holds the other engines back.
	Hold Pairing = "hold"
	// Label feeds every pool, with a label by which the router keeps them apart.
	Label Pairing = "label"
	// Warn feeds everything.
	Warn Pairing = "warn"
)

// ParsePairing checks a value of --pairing.
func ParsePairing(value string) (Pairing, error) {
	if p := Pairing(value); p == Hold || p == Label || p == Warn {
		return p, nil
	}
	return "", fmt.Errorf("--pairing is %q: want hold, label or warn", value)
}

// Config is the part of an Input that stays the same while a feed runs.
type Config struct {
	Filter  client.Filter
	Owner   Owner
	Pairing Pairing
	// SwitchAfter is how long another pool must be larger before it replaces one that serves.
	SwitchAfter time.Duration
	// Dials says that the feed may probe engines.
	Dials bool
	// Verify says that it also sends a real request through each new boot. It needs Dials.
	Verify bool
}

// Input is all that one decision depends on, besides the Memory.
type Input struct {
	Config
	Table  Table
	Router Listing
	// Refused is the result of Router.Check.
	Refused map[string]error
	// Probes has the results for the last Decision.Probe, by Worker.Key.
	Probes map[string]Probe
	// Results has those of the last Decision.Send, by Request.ID.
	Results map[string]probe.Result
	Now     time.Time
}

// Decision is the outcome of one step.
type Decision struct {
	Changes
	// Probe lists the workers to probe from now on.
	Probe []Worker
	// Send lists the real requests that should be out or done. Others are called off.
	Send []Request
	// Verified has the boots whose trials have ended in this step.
	Verified []Verified
	// ListDown asks for the down engines and the cordons in the next Tables.
	ListDown bool
	// Recheck, unless zero, is how soon the next step is needed.
	Recheck time.Duration
	Report
}

// Report says what a feed does and why.
type Report struct {
	// Fed counts the workers that the router should have. Kept counts those of them whose leases have lapsed.
	Fed, Kept int
	// LeftOut has each ready engine that the feed selects, and that the router neither has nor is being given.
	LeftOut []Exclusion
	// Mismatched has the engines that are fed beside one that they fail with: under Warn, or beside a stray that no feed added.
	Mismatched []Exclusion
	Warnings   []string
}

// Exclusion is why an engine is not in the router.
type Exclusion struct {
	Engine, URL string
	Kind        ExclusionKind
	// Against names the worker that a Held engine cannot be with, or that a Failed one was tried with.
	Against string
	// Leg is the leg of a Failed engine's probe that went wrong.
	Leg    engine.Role
	Reason string
}

// ExclusionKind says what would let an engine in.
type ExclusionKind string

const (
	// Held engines cannot be in the router with those that are.
	Held ExclusionKind = "held"
	// Refused engines have a fault of their own.
	Refused ExclusionKind = "refused"
	// Failed engines cannot serve a request that those in the router can.
	Failed ExclusionKind = "failed"
	// Waiting engines will be added without anyone's help.
	Waiting ExclusionKind = "waiting"
)

// Memory is what one decision passes to the next. The zero value is that of a feed that has just started.
type Memory struct {
	// workers has those that the feed gave the router, and those that it took out only for failed probes, by key.
	workers map[string]remembered
	// specs has those of the router's workers by boot id, as a worker outlasts its engine's place in the table.
	specs map[string]*engine.Spec
	// dpSpans has the widest DP range seen with each live boot, by id.
	dpSpans map[string]dpSpan
	groups  map[groupKey]groupMemory
	// failedAt has, by boot id, when a switch to the worker was last given up.
	failedAt map[string]time.Time
	// verified is by boot id.
	verified map[string]verification
	// blockedSince is when an addition began to wait for a removal.
	blockedSince time.Time
	labelling    bool
}

type remembered struct {
	Worker
	// chosen workers of one group, and one Pool, are known to work together.
	chosen       bool
	failingSince time.Time
}

// step is the working state of one Decide.
type step struct {
	Input
	prev, next Memory
	out        Decision

	// labelling says that Pool labels keep the pools apart in this step.
	labelling bool
	// listed has the router's workers, and listedAt the same by key.
	listed   []*member
	listedAt map[string][]*member
	// departures says, by boot id, why a worker is not chosen.
	departures map[string]departure
	specs      specIndex
	reports    reports
	// accounted has the boot ids that are fed, or have an Exclusion.
	accounted map[string]bool
	probed    map[string]Worker
	// someAnswer shows that a failed probe is not the feed's own fault.
	someAnswer bool
	// ready has the ready engines by boot id, and trials counts the open ones. Only Verify sets them.
	ready  map[string]*engine.Summary
	trials int
}

// Decide says what the router should have. It changes neither of its arguments, and depends on nothing else.
func Decide(in Input, memory Memory) (Decision, Memory) {
	s := &step{
		Input: in, prev: memory, labelling: in.Pairing == Label && in.Router.ObeysLabels,
		listedAt: map[string][]*member{}, departures: map[string]departure{}, specs: newSpecIndex(in.Table, memory),
		accounted: map[string]bool{}, probed: map[string]Worker{}, reports: reports{Table: in.Table},
		someAnswer: slices.ContainsFunc(slices.Collect(maps.Values(in.Probes)), Probe.Answering),
	}
	s.next = Memory{
		workers: map[string]remembered{}, specs: map[string]*engine.Spec{}, dpSpans: map[string]dpSpan{},
		groups: map[groupKey]groupMemory{}, failedAt: map[string]time.Time{}, labelling: s.labelling,
		verified: map[string]verification{},
	}
	s.Verify = in.Verify && in.Dials
	if s.Verify {
		s.recallVerifications()
	}
	s.readRouter()
	s.Router.PairsBoth = in.Router.PairsBoth && !s.onlyStandalone()
	groups := s.group(s.candidates())
	for _, g := range groups {
		g.choose()
	}
	s.reconcile(groups)
	s.finishReport()
	for _, key := range slices.Sorted(maps.Keys(s.probed)) {
		s.out.Probe = append(s.out.Probe, s.probed[key])
	}
	return s.out, s.next
}

// probe asks for the worker to be probed, and returns the result so far.
func (s *step) probe(w Worker) Probe {
	if !s.Dials {
		return Probe{}
	}
	s.probed[w.Key()] = w
	return s.probeResult(w)
}

func (s *step) probeResult(w Worker) Probe {
	if p := s.Probes[w.Key()]; p.BootID == w.Boots.firstID() {
		return p
	}
	return Probe{}
}

func (s *step) recheck(after time.Duration) { s.out.Recheck = min(cmp.Or(s.out.Recheck, after), after) }

func (s *step) warn(format string, args ...any) {
	s.out.Warnings = append(s.out.Warnings, fmt.Sprintf(format, args...))
}

// leaveOut gives each engine of the worker this reason.
func (s *step) leaveOut(w Worker, e Exclusion) {
	for _, b := range w.Boots {
		e.Engine, e.URL, s.accounted[b.ID] = b.Name, w.URL, true
		s.out.LeftOut = append(s.out.LeftOut, e)
	}
}

func (s *step) finishReport() {
	for _, e := range s.Table.Engines {
		if e.State != engine.Ready || s.accounted[e.BootID] || !s.selects(&e.Spec) {
			continue
		}
		if e.Endpoint == "" {
			s.leaveOut(NewWorker(e), Exclusion{Kind: Refused, Reason: "it has no endpoint"})
		} else {
			s.leaveOut(NewWorker(e), Exclusion{Kind: Waiting, Reason: "its endpoint has other engines, which are not all ready"})
		}
	}
	hasPairs := slices.ContainsFunc(s.listed, func(m *member) bool { return m.phase == Routed && m.Role != engine.Both })
	if s.Pairing == Label && !s.labelling && hasPairs {
		s.warn("the router ignores pool labels, so the feed works as with --pairing hold; SMG 1.13 and llm-d obey them")
	}
	if len(s.out.Mismatched) > 0 && s.Pairing == Warn {
		s.warn("the router has engines that fail together, as --pairing is warn")
	}
	misnamed := fleet.FindMisnamed(s.Table.Engines)
	for _, model := range slices.Sorted(maps.Keys(misnamed)) {
		if m := misnamed[model]; s.selectsButForRole(&m.Engine.Spec) {
			s.warn("model %q has only %s engines. %s. %s", model, m.Engine.Role, m, fleet.ServedNameAdvice)
		}
	}
}
