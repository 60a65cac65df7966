package registry

import (
	"errors"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/follow"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Consistency says whether a read must reflect every acknowledged write.
type Consistency bool

// The consistencies.
const (
	Fresh  Consistency = false
	Cached Consistency = true
)

// Freshness says how far an answer can be relied on. Reads return it with a refusal too.
type Freshness struct {
	// Stale, if not zero, is how long the replica has been without etcd.
	Stale time.Duration
	// Settled is false while live engines may look absent, incomplete or expired.
	Settled bool
}

// freshnessOf takes whether the caller's own read of etcd failed.
func freshnessOf(h view.Health, failed bool) Freshness {
	if failed || h.Unreachable {
		return Freshness{Stale: max(time.Since(h.LastContact), time.Millisecond)}
	}
	return Freshness{Settled: h.Settled()}
}

// unavailableIfStale replaces a refusal that a stale replica cannot be sure of.
func (f Freshness) unavailableIfStale(err error) error {
	if f.Stale > 0 && isUncertain(err) {
		return engine.Errorf(engine.CodeUnavailable,
			"this replica has not reached etcd for %.1f s, and does not hold what you ask for: try again, or another replica",
			f.Stale.Seconds())
	}
	return err
}

// uncertain marks a refusal that a write unseen by this replica could overturn.
type uncertain struct{ error }

func (u uncertain) Unwrap() error { return u.error }

func isUncertain(err error) bool {
	_, is := errors.AsType[uncertain](err)
	return is
}

// reader reads the view at a given consistency.
type reader struct {
	view    *view.View
	barrier *follow.Barrier
	// soleWriter is set for the embedded etcd. Its only writer acknowledges
	// nothing before the view has it, so every read is fresh.
	soleWriter bool
}

// refresh brings the view up to date if the read needs that, and reports
// whether it had to and could not.
func (r *reader) refresh(c Consistency) (failed bool) {
	at, health := r.view.Status()
	if c == Cached || health.Unreachable || r.soleWriter && at.Following.Err() == nil {
		return health.Unreachable
	}
	return !r.barrier.SyncPromptly()
}

// read calls see under the view's read lock, and returns its error.
func (r *reader) read(c Consistency, see func(*view.EtcdState) error) (freshness Freshness, err error) {
	failed := r.refresh(c)
	r.view.Read(func(s *view.EtcdState) {
		if s.Revision == 0 {
			err = engine.Errorf(engine.CodeUnavailable, "this replica has not read etcd since it started: try again, or another replica")
			return
		}
		freshness, err = freshnessOf(*s.Health, failed), see(s)
	})
	return freshness, freshness.unavailableIfStale(err)
}
