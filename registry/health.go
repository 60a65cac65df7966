package registry

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// Why a replica is unsettled.
const (
	whyStarted       = "the registry has just started"
	whyAway          = "etcd is unreachable"
	whyBack          = "etcd has just come back"
	whyLeasesDropped = "etcd dropped leases that were being renewed"
)

// Trust says how far an answer can be relied on.
type Trust struct {
	// Stale, if not zero, is how long the replica has been without etcd.
	Stale time.Duration
	// Settled is false while live engines may look absent, incomplete or expired.
	Settled bool
}

// health is what the replica knows of its own standing. The view's lock guards it.
type health struct {
	started time.Time
	contact time.Time
	away    bool
	// gone is closed while away.
	gone chan struct{}
	// why is empty when settled.
	why   string
	until time.Time
}

func newHealth() health {
	now := time.Now()
	return health{started: now, contact: now, gone: make(chan struct{}), why: whyStarted}
}

// sinceStart is a monotonic time that fits an atomic integer.
func (h *health) sinceStart(t time.Time) int64 { return int64(t.Sub(h.started)) }

func (v *view) settled() bool { return v.health.why == "" }

// trust needs the read lock. failed says that the caller's own barrier did.
func (v *view) trust(failed bool) Trust {
	if failed || v.health.away {
		return Trust{Stale: max(time.Since(v.health.contact), time.Millisecond)}
	}
	return Trust{Settled: v.settled()}
}

// disturb starts, or starts again, the time that workers get to return.
func (v *view) disturb(why string, now time.Time) {
	if v.settled() {
		v.feed.bookmark(false, now)
		v.note(v.opts.Log.Warn().Str("why", why), "unsettled")
	}
	v.health.why, v.health.until = why, now.Add(v.opts.Settle)
}

// settle ends that time once it is over.
func (v *view) settle(now time.Time) {
	if h := &v.health; !v.settled() && !h.away && v.revision > 0 && !now.Before(h.until) {
		h.why = ""
		v.feed.bookmark(true, now)
		v.note(v.opts.Log.Info(), "settled")
	}
}

func (v *view) relisted(first bool, now time.Time) {
	v.regain(now)
	if !first {
		v.disturb(whyBack, now)
		return
	}
	v.disturb(whyStarted, now)
	v.settle(now)
}

func (v *view) regain(at time.Time) {
	if v.health.contact = at; v.health.away {
		v.health.away, v.health.gone = false, make(chan struct{})
		v.disturb(whyBack, time.Now())
		v.note(v.opts.Log.Info(), "etcd is reachable")
	}
}

// contact records the outcome of a barrier that began at the given time.
func (v *view) contact(began time.Time, err error) {
	v.mu.Lock()
	defer v.unlock()
	if err == nil {
		v.regain(began)
	} else if !v.health.away {
		v.health.away = true
		close(v.health.gone)
		v.disturb(whyAway, time.Now())
		v.note(v.opts.Log.Error().Err(err), "etcd is unreachable; answering from memory")
	}
}

// keepTime does what falls due without an event: lapses and settling.
func (r *Registry) keepTime(ctx context.Context) {
	for v := r.view; retry.Sleep(ctx, 50*time.Millisecond); {
		v.mu.Lock()
		now := time.Now()
		v.expire(now)
		v.settle(now)
		v.unlock()
	}
}

// Consistency says whether a read must reflect every acknowledged write.
type Consistency bool

// The consistencies.
const (
	Fresh  Consistency = false
	Cached Consistency = true
)

// refresh brings the view up to date if the read needs that, and reports
// whether it had to and could not.
func (r *Registry) refresh(c Consistency) (failed bool) {
	r.view.mu.RLock()
	away, following := r.view.health.away, r.view.following.Err() == nil
	r.view.mu.RUnlock()
	// An embedded etcd's only writer acknowledges nothing before the view has it.
	if c == Cached || away || r.store.Embedded && following {
		return away
	}
	return !r.syncPromptly()
}

// read runs see on the view, under the read lock.
func (r *Registry) read(c Consistency, see func(*view) error) (Trust, error) {
	failed := r.refresh(c)
	v := r.view
	v.mu.RLock()
	defer v.mu.RUnlock()
	if v.revision == 0 {
		return Trust{}, errStarting()
	}
	trust := v.trust(failed)
	return trust, trust.doubt(see(v))
}

// doubt keeps a stale replica from passing its ignorance off as an answer.
func (t Trust) doubt(err error) error {
	if _, unsure := err.(notHeld); unsure && t.Stale > 0 { //nolint:errorlint // notHeld is never wrapped.
		return engine.Errorf(engine.CodeUnavailable, "this replica has not reached etcd for %.1f s, and does not hold what you ask for: try again, or another replica", t.Stale.Seconds())
	}
	return err
}

// notHeld marks a refusal that a write unseen by this replica could overturn.
type notHeld struct{ error }

func (n notHeld) Unwrap() error { return n.error }

func errStarting() error {
	return engine.Errorf(engine.CodeUnavailable, "this replica has not read etcd since it started: try again, or another replica")
}
