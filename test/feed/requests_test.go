package feed

import (
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/probe"
	"github.com/kvregistry/kvregistry/plan"
)

// blockage is how a boot's transfers fail.
type blockage int

const (
	open blockage = iota
	rejects
	drops
)

type probeFault int

const (
	sound probeFault = iota
	// refusedByAll is a missing API key, and failsForAll a request that the engines' release does not take.
	refusedByAll
	failsForAll
	silentForAll
	// slowForAll is a busy fleet, where a request takes anything from 4 to 15 s.
	slowForAll
)

// request is a real one of the feed's. Its result is fixed when it is sent.
type request struct {
	feed.Request
	sent   time.Time
	result probe.Result
	// control says that both engines were in the router when its trial began. counted says that its end is in the evidence.
	control, counted bool
}

func (w *world) send(r feed.Request) *request {
	sent := &request{Request: r, sent: w.now, control: strings.HasSuffix(r.ID, "/control")}
	p, d := w.boots[r.Producer.BootID], w.boots[r.Consumer.BootID]
	failure := &probe.Failure{Leg: engine.Decode, At: r.Consumer.Name, How: "failed"}
	sent.result = probe.Result{Done: true, Failure: failure, Took: time.Duration(w.random.Int64N(int64(time.Second)))}
	switch {
	case w.probeFault == refusedByAll || !p.answers() || !d.answers():
		failure.Inconclusive = true
	case w.probeFault == silentForAll || p.blocked == drops || d.blocked == drops:
		sent.result.Took = 30 * time.Second
	case w.probeFault == failsForAll || p.blocked == rejects || d.blocked == rejects:
	default:
		sent.result.Failure = nil
	}
	if w.probeFault == slowForAll {
		sent.result.Took = max(sent.result.Took, 4*time.Second+time.Duration(w.random.Int64N(int64(11*time.Second))))
	}
	return sent
}

// runRequests does what the feed's sender does, and notes what the feed is shown.
func (w *world) runRequests() map[string]probe.Result {
	running, results := map[string]*request{}, map[string]probe.Result{}
	for _, wanted := range w.last.Send {
		r := w.requests[wanted.ID]
		if r == nil {
			r = w.send(wanted)
		}
		running[r.ID], results[r.ID] = r, r.result
		if w.now.Sub(r.sent) < r.result.Took {
			results[r.ID] = probe.Result{Failure: &probe.Failure{Leg: engine.Prefill, At: r.Producer.Name, How: "got no answer"}}
		}
		w.note(r, results[r.ID])
	}
	w.requests = running
	return results
}

// evidence is what the requests that a feed has sent for one boot have shown it.
type evidence struct {
	failures, controls int
	// heldAt is when the boot was last held for it.
	heldAt time.Time
}

func (e *evidence) proves() bool { return e.failures >= 2 && e.controls > 0 }

func subjectOf(r feed.Request) string {
	id, _, _ := strings.Cut(r.ID, "/")
	return id
}

func (w *world) note(r *request, shown probe.Result) {
	id := subjectOf(r.Request)
	if w.evidenceOn[id] == nil {
		w.evidenceOn[id] = &evidence{}
	}
	e := w.evidenceOn[id]
	if r.counted || !shown.Done && (r.control || w.now.Sub(r.sent) < 6*time.Second) {
		return
	}
	r.counted = shown.Done || r.result.Failure != nil
	switch {
	case r.control && shown.Worked():
		e.controls++
	case r.control:
	case shown.Worked():
		if !e.heldAt.IsZero() {
			w.counts["boots that passed after a failure"]++
		}
		*e = evidence{}
	// A silence that would have ended well is no evidence.
	case r.result.Failure != nil && !r.result.Failure.Inconclusive:
		e.failures++
	}
}

func isOnTrial(e feed.Exclusion) bool {
	return e.Kind == feed.Failed || e.Kind == feed.Waiting && strings.Contains(e.Reason, "real request")
}

func (w *world) checkVerify(in feed.Input, d feed.Decision) {
	for _, r := range d.Send {
		if w.requests[r.ID] != nil || !strings.HasSuffix(r.ID, "/first") {
			continue
		}
		if !in.Verify || !in.Dials || plan.Judge(&r.Producer.Spec, &r.Consumer.Spec).Outcome() != plan.Pairs || !w.routerHasBothSides(in) {
			w.breach(triesSafely, "it tries %s with %s", r.Producer.BootID, r.Consumer.BootID)
		}
		if w.probeFault != sound {
			w.counts["trials with a probe that is broken for everyone"]++
		}
	}
	waiting := map[string]time.Time{}
	for _, e := range slices.DeleteFunc(slices.Clone(d.LeftOut), func(e feed.Exclusion) bool { return !isOnTrial(e) }) {
		id := w.seen[e.Engine].BootID
		if e.Kind == feed.Failed {
			// No control works with a probe that is broken for everyone, so this also shows that such a probe holds nobody.
			if seen := w.evidenceOn[id]; seen == nil || !seen.proves() {
				w.breach(needsProof, "%s is held on %+v", id, seen)
			} else {
				seen.heldAt = w.now
			}
			continue
		}
		since, known := w.waitingSince[id]
		if !known {
			since = w.now
		}
		waiting[id] = since
		if w.now.Sub(since) >= feed.VerifyWithin {
			w.breach(waitsBriefly, "%s has waited since %v", id, since)
		}
	}
	w.waitingSince = waiting
	for _, worker := range d.Add {
		w.checkFedOnEvidence(worker, d)
	}
}

func (w *world) routerHasBothSides(in feed.Input) bool {
	has := func(role engine.Role) bool {
		return slices.ContainsFunc(in.Router.Workers, func(l feed.Listed) bool { return l.Role == role && l.Phase == feed.Routed })
	}
	return has(engine.Prefill) && has(engine.Decode)
}

// checkFedOnEvidence is for the step in which a trial ends. That must not be the boot's way in, if it proved the boot's fault.
func (w *world) checkFedOnEvidence(worker feed.Worker, d feed.Decision) {
	id := worker.Boots[0].ID
	ends := slices.ContainsFunc(d.Verified, func(v feed.Verified) bool { return v.Engine == worker.Name() })
	failures, controlled := 0, false
	for _, r := range w.requests {
		switch over := w.now.Sub(r.sent) >= r.result.Took; {
		case subjectOf(r.Request) != id || !over:
		case r.control:
			controlled = r.result.Worked()
		case r.result.Failure != nil && !r.result.Failure.Inconclusive:
			failures++
		}
	}
	if ends && failures == 2 && controlled {
		w.breach(keptOut, "%s is added", id)
	}
}
