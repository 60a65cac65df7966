package feed

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/plan"
)

// The invariants, the rules of --verify, and two more things that Decide promises.
const (
	wrongPair    = "the router never holds a pair that fails"
	ownCause     = "a serving engine leaves only for a cause of its own, and then returns"
	switchRule   = "a switch is at once if a side is lost, and otherwise to a reached pool that has been larger for long"
	keepsModel   = "a router that serves one model keeps it"
	givesReasons = "every ready engine that is left out has a reason"
	needsProof   = "a boot is held for failed requests only if two failed while one worked on engines that serve"
	keptOut      = "a boot that is proved unable to transfer is not fed while its pool serves without it"
	triesSafely  = "a request is sent only through a pair whose verdict is pairs, and only while a pair serves"
	waitsBriefly = "a boot waits at most 10 s for its trial"
	pure         = "Decide is pure"
	misuse       = "an endpoint gets one change at a time"
)

// checker has what the checks remember. They use the world's truth and plan's rules, and nothing of the feed's state.
type checker struct {
	broken, evidence string
	// seen has each name's last summary in a table.
	seen map[string]*engine.Summary
	// kept has the last decision's workers that the router had then.
	kept []feed.Worker
	// model is the one that a router that mixes models has served.
	model   string
	history []moment
	// waitingSince and evidenceOn are by boot id.
	waitingSince map[string]time.Time
	evidenceOn   map[string]*evidence
	// counts shows that the runs reach the cases that the invariants are about.
	counts map[string]int
}

// moment is what the feed could know at one step.
type moment struct {
	at      time.Time
	serving []*engine.Summary
	// usable has the engines that a switch may count on.
	usable []*engine.Summary
}

func (w *world) breach(invariant, format string, args ...any) {
	if w.broken == "" {
		w.broken, w.evidence = invariant, fmt.Sprintf(format, args...)
		w.log("BREACH")
	}
}

func (w *world) checkRouter() {
	for p, d := range w.router.pairs {
		if fails := plan.Judge(&w.bootOf(p).registered.Spec, &w.bootOf(d).registered.Spec).Fails; len(fails) > 0 {
			w.breach(wrongPair, "it has %s and %s: %v", p.Boots, d.Boots, fails)
		}
	}
}

// decideChecked now and then decides twice.
func (w *world) decideChecked(in feed.Input) (feed.Decision, feed.Memory) {
	if w.random.IntN(40) > 0 {
		return feed.Decide(in, w.memory)
	}
	state := func() string {
		text, _ := json.Marshal(in)
		return fmt.Sprint(string(text), w.memory)
	}
	before := state()
	d, memory := feed.Decide(in, w.memory)
	again, _ := feed.Decide(in, w.memory)
	if state() != before || !reflect.DeepEqual(d, again) {
		w.breach(pure, "it has changed its arguments, or decided otherwise the second time")
	}
	return d, memory
}

// fed returns the boots that the router has, is being given, or is to get as soon as it can take them.
func (w *world) fed(in feed.Input, d feed.Decision) (engines []*engine.Summary) {
	workers := slices.Concat(d.Keep, d.Add, d.Relabel)
	for _, h := range d.HandOvers {
		workers = append(workers, h.To...)
	}
	for _, worker := range workers {
		engines = append(engines, w.bootOf(worker).registered)
	}
	for _, e := range d.LeftOut {
		if e.Kind == feed.Held || isOnTrial(e) || e.Kind == feed.Refused && in.Probes[engine.CanonicalEndpoint(e.URL)].Failed() && !in.Table.Settled {
			continue
		}
		engines = append(engines, cmp.Or(w.seen[e.Engine], w.current[e.Engine].registered))
	}
	return engines
}

func hasBoot(engines []*engine.Summary, id string) bool {
	return slices.ContainsFunc(engines, func(s *engine.Summary) bool { return s.BootID == id })
}

func only(engines []*engine.Summary, keep func(*engine.Summary) bool) []*engine.Summary {
	return slices.DeleteFunc(slices.Clone(engines), func(s *engine.Summary) bool { return !keep(s) })
}

// sides returns the size of the smaller side, and the total.
func sides(engines []*engine.Summary) []int {
	prefills := len(only(engines, func(s *engine.Summary) bool { return s.Role == engine.Prefill }))
	return []int{min(prefills, len(engines)-prefills), len(engines)}
}

// hasCause reports whether the feed has been shown a cause for the worker to leave.
func (w *world) hasCause(in feed.Input, worker feed.Worker) bool {
	// checkVerify has seen the evidence.
	if slices.ContainsFunc(w.last.LeftOut, func(e feed.Exclusion) bool { return e.Kind == feed.Failed && e.Engine == worker.Name() }) {
		return true
	}
	if in.Probes[worker.Key()].Failed() && (!in.Table.Settled || w.bootOf(worker).registered.State != engine.Ready) {
		return true
	}
	for _, s := range slices.Concat(in.Table.Engines, in.Table.Reports) {
		withdrawn := s.EndedForGood() || s.State == engine.Draining || s.State == engine.Unready
		if s.Name == worker.Name() && (s.BootID != worker.Boots[0].ID || withdrawn) {
			return true
		}
	}
	return in.Table.Settled && !in.Dials && w.bootOf(worker).registered.State != engine.Ready
}

func (w *world) checkDecision(in feed.Input, d feed.Decision) {
	fed := w.fed(in, d)
	// An engine serves if it and a partner were kept in the last step, are still routed, and have no cause to leave.
	routed := slices.DeleteFunc(w.kept, func(worker feed.Worker) bool {
		return !w.router.has(worker) || w.router.jobs[worker.URL] != nil || w.hasCause(in, worker)
	})
	var serving []*engine.Summary
	for _, worker := range routed {
		isPartner := func(other feed.Worker) bool { return w.router.meets(worker, other) || w.router.meets(other, worker) }
		if slices.ContainsFunc(routed, isPartner) {
			serving = append(serving, w.bootOf(worker).registered)
		}
	}
	w.remember(in, serving)
	for _, s := range serving {
		if !hasBoot(fed, s.BootID) {
			w.checkSwitch(in, s, fed)
		}
	}
	w.checkModel(in, d)
	w.checkLostSide(in, fed)
	w.checkReasons(in, d, fed)
	w.kept = slices.DeleteFunc(slices.Clone(d.Keep), func(worker feed.Worker) bool { return !w.router.has(worker) })
}

func (w *world) remember(in feed.Input, serving []*engine.Summary) {
	now := moment{at: w.now, serving: serving}
	blind := !in.Dials || !slices.ContainsFunc(serving, func(s *engine.Summary) bool { return in.Probes[key(s)].EverAnswered })
	for _, s := range slices.Concat(in.Table.Engines, serving) {
		usable := s.State == engine.Ready && (blind || w.boots[s.BootID].answers())
		if (usable || hasBoot(serving, s.BootID)) && !hasBoot(now.usable, s.BootID) {
			now.usable = append(now.usable, s)
		}
	}
	w.history = append(slices.DeleteFunc(w.history, func(m moment) bool { return w.now.Sub(m.at) > switchAfter }), now)
}

func key(s *engine.Summary) string { return engine.CanonicalEndpoint(s.Endpoint) }

// checkSwitch is for a serving engine that leaves without a cause of its own.
func (w *world) checkSwitch(in feed.Input, left *engine.Summary, fed []*engine.Summary) {
	ofModel := func(s *engine.Summary) bool { return s.Model.Name == left.Model.Name }
	fed = only(fed, ofModel)
	// An engine that was fed on a doubt goes over to its own pool once it has one.
	doubted := func(s *engine.Summary) bool { return s.Role != left.Role && plan.Unproven(&s.Spec, &left.Spec) }
	if sides(fed)[0] > 0 && slices.ContainsFunc(fed, doubted) {
		return
	}
	if in.Pairing == feed.Label && in.Router.ObeysLabels || sides(fed)[0] == 0 {
		w.breach(ownCause, "%s leaves", left.BootID)
		return
	}
	w.counts["engines that left in a switch to a larger pool"]++
	revision := ""
	for _, s := range fed {
		revision = cmp.Or(revision, s.Model.Revision)
	}
	if w.now.Sub(w.history[0].at) < switchAfter {
		w.breach(switchRule, "%s leaves in a switch when the feed has only just started", left.BootID)
	}
	for _, m := range w.history {
		// Without a pooling rule of its own, the check takes the most that the new pool can have had.
		rival := only(m.usable, func(s *engine.Summary) bool {
			return ofModel(s) && (revision == "" || s.Model.Revision == revision || s.Model.Revision == "")
		})
		if slices.Compare(sides(rival), sides(only(m.serving, ofModel))) <= 0 {
			w.breach(switchRule, "%s leaves for a pool that was no larger %v ago", left.BootID, w.now.Sub(m.at))
		}
	}
}

// checkLostSide wants both sides fed whenever a pool has them, of engines that no probe speaks against.
func (w *world) checkLostSide(in feed.Input, fed []*engine.Summary) {
	if !w.plain || !in.Table.Settled || w.router.MixesModels && w.model == "" {
		return
	}
	sound := only(in.Table.Engines, func(s *engine.Summary) bool {
		return !in.Probes[key(s)].Failed() && (w.evidenceOn[s.BootID] == nil || !w.evidenceOn[s.BootID].proves())
	})
	for _, pool := range plan.NewPools(sound).Pools {
		ofModel := only(fed, func(s *engine.Summary) bool { return s.Model.Name == pool.Model })
		if sides(ofModel)[0] == 0 && (!w.router.MixesModels || pool.Model == w.model) {
			w.breach(switchRule, "the feed stays with one side, and there is the pool %+v", pool)
		}
	}
}

func (w *world) checkModel(in feed.Input, d feed.Decision) {
	if !w.router.MixesModels {
		return
	}
	// A feed that has just started knows only the router.
	if w.now.Sub(w.feedDownUntil) < tick {
		w.model = ""
		for _, worker := range in.Router.Workers {
			if worker.Phase == feed.Routed {
				w.model = worker.Model
			}
		}
	}
	for p, decode := range w.router.pairs {
		if w.router.jobs[p.URL] == nil && w.router.jobs[decode.URL] == nil && w.model == "" {
			w.model = p.Model
		}
	}
	for _, s := range w.fed(in, d) {
		if w.model != "" && s.Model.Name != w.model {
			w.breach(keepsModel, "it served %s, and gets %s", w.model, s.BootID)
		}
	}
}

func (w *world) checkReasons(in feed.Input, d feed.Decision, fed []*engine.Summary) {
	for _, s := range in.Table.Engines {
		i := slices.IndexFunc(d.LeftOut, func(e feed.Exclusion) bool { return e.Engine == s.Name })
		switch {
		case s.State != engine.Ready || i < 0 && hasBoot(fed, s.BootID):
		case i < 0 || d.LeftOut[i].Reason == "":
			w.breach(givesReasons, "%s has none", s.BootID)
		case d.LeftOut[i].Kind == feed.Refused && in.Probes[key(s)].Answering():
			w.breach(ownCause, "%s answers, and is left out: %s", s.BootID, d.LeftOut[i].Reason)
		default:
			w.counts["engines left out as "+string(d.LeftOut[i].Kind)]++
		}
	}
	w.counts["hand-overs"] += len(d.HandOvers)
	w.counts["workers kept on probes"] += d.Kept
}

// checkCalm is for the end of a run. Every engine has returned that can, and no switch is left half done.
func (w *world) checkCalm() {
	reachable := only(w.table.Engines, func(s *engine.Summary) bool {
		return !w.boots[s.BootID].closedToRouter && !w.boots[s.BootID].closedToFeed
	})
	served := map[string]bool{}
	for p := range w.router.pairs {
		served[p.Model] = true
	}
	for _, pool := range plan.NewPools(reachable).Pools {
		if w.plain && !served[pool.Model] && (!w.router.MixesModels || pool.Model == w.model) {
			w.breach(switchRule, "nothing serves, and there is the pool %+v", pool)
		}
	}
	for _, s := range reachable {
		var others []*engine.Spec
		for _, worker := range slices.Concat(w.last.Keep, w.last.Add) {
			if other := &w.bootOf(worker).registered.Spec; other.Model.Name == s.Model.Name {
				others = append(others, other)
			}
		}
		_, reasons := plan.Clash(&s.Spec, others)
		doubted := slices.ContainsFunc(others, func(other *engine.Spec) bool { return plan.Unproven(&s.Spec, other) })
		otherModel := w.router.MixesModels && len(others) == 0
		_, routed := w.router.workers[s.Endpoint]
		if !routed && reasons == nil && !doubted && !otherModel && w.router.jobs[s.Endpoint] == nil && !w.isStuck() {
			w.breach(ownCause, "%s has not returned: %+v", s.BootID, w.last.LeftOut)
		}
	}
}

// isStuck reports whether the router is trying to add an engine that it cannot reach, for which others may have to wait.
func (w *world) isStuck() bool {
	return slices.ContainsFunc(slices.Concat(w.last.Keep, w.last.Add), func(worker feed.Worker) bool { return !w.router.reaches(worker) })
}
