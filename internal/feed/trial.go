package feed

import (
	"cmp"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/probe"
)

const (
	// VerifyWithin is the longest that a boot waits for real requests to prove something.
	VerifyWithin = 10 * time.Second
	// secondAfter is how long the first request of a trial may be silent before the second and the control follow.
	secondAfter = 2 * time.Second
	// silentAfter is when a trial's silent requests count as failed, if the control has taken at most controlWithin.
	// That is half of what the second request has had, so the fleet's load does not explain the silence.
	silentAfter, controlWithin = 9 * time.Second, (9*time.Second - secondAfter) / 2
)

// Request is a real request for a feed to send, once.
type Request struct {
	ID                 string
	Producer, Consumer *engine.Summary
}

// Verified says that a boot needs no further trial.
type Verified struct {
	Engine, With string
	// Doubt is empty if a request has worked. Otherwise it says why nothing is proved.
	Doubt string
}

// trial sends a request through a new boot. Unless that works at once, it sends
// a second, and a control: the same request through engines that serve.
type trial struct {
	partner                string
	first, second, control Request
	began                  time.Time
	// open trials have no outcome yet. doubled says that the second request and the control are out.
	open, doubled bool
}

type outcome int

const (
	pending outcome = iota
	worked
	failed
	unproved
)

func newTrial(id, partner string, subject, control Request, now time.Time) trial {
	t := trial{partner: partner, first: subject, second: subject, control: control, began: now, open: true}
	t.first.ID, t.second.ID, t.control.ID = id+"/first", id+"/second", id+"/control"
	return t
}

func (t *trial) requests() []Request {
	switch {
	case t.began.IsZero():
		return nil
	case t.doubled:
		return []Request{t.first, t.second, t.control}
	default:
		return []Request{t.first}
	}
}

// advance returns failed or unproved only once. It returns worked also for
// an answer that comes later, as an engine's first request can be its slowest.
func (t *trial) advance(s *step) (outcome, *probe.Failure) {
	first, second, control := s.Results[t.first.ID], s.Results[t.second.ID], s.Results[t.control.ID]
	if first.Worked() || second.Worked() {
		return worked, nil
	}
	if !t.open {
		return pending, nil
	}
	age := s.Now.Sub(t.began)
	t.doubled = t.doubled || first.Done || age >= secondAfter
	result, failure := judge(first, second, control, age)
	t.open = result == pending
	s.recheck(timerInterval)
	return result, failure
}

func judge(first, second, control probe.Result, age time.Duration) (outcome, *probe.Failure) {
	if control.Done && !control.Worked() {
		return unproved, control.Failure
	}
	overdue := age >= silentAfter && control.Worked() && control.Took <= controlWithin
	fails := func(r probe.Result) bool { return r.Failure != nil && (r.Done || overdue) }
	switch {
	case fails(first) && first.Failure.Inconclusive:
		return unproved, first.Failure
	case fails(second) && second.Failure.Inconclusive:
		return unproved, second.Failure
	case fails(first) && fails(second) && control.Worked():
		// An error says more than a silence.
		if first.Done {
			return failed, first.Failure
		}
		return failed, second.Failure
	case age >= VerifyWithin:
		return unproved, cmp.Or(control.Failure, first.Failure)
	default:
		return pending, nil
	}
}
