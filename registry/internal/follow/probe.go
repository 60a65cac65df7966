package follow

import (
	"context"
	"errors"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	probeInterval = 400 * time.Millisecond
	// stallProbes is how many probes in a row may find the watch stuck.
	stallProbes = 3
)

// Prober keeps asking etcd, because a watch says nothing when its member
// freezes or its packets vanish.
type Prober struct {
	Follower *Follower
	Barrier  *Barrier
}

// Run probes until ctx ends.
func (p Prober) Run(ctx context.Context) {
	var (
		last view.Position
		// verified is a revision of etcd at which the view was found to lack nothing.
		verified int64
		stuck    int
	)
	for retry.Sleep(ctx, probeInterval) {
		_ = p.Barrier.Sync(ctx) // The view notes the outcome.
		at, _ := p.Follower.View.Status()
		moved := at.Following != last.Following || at.Revision != last.Revision
		last = at
		latest := p.Follower.etcdRevision.Load()
		if moved || latest <= at.Revision || latest == verified {
			stuck = 0
			continue
		}
		// etcd moved on and the watch did not, which is fine if only other keys changed.
		switch behind, err := p.behind(ctx); {
		case err != nil:
		case behind:
			stuck++
		default:
			verified, stuck = latest, 0
		}
		if stuck >= stallProbes {
			at.Abandon(errors.New("the watch fell silent while etcd moved on"))
		}
	}
}

// behind reports whether the view lacks a write or a lapse. A lapse only lowers the number of keys.
func (p Prober) behind(ctx context.Context) (bool, error) {
	s := p.Follower.Store
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Round)
	defer cancel()
	written, keys, err := s.Census(ctx)
	if err != nil {
		return false, err
	}
	at, _ := p.Follower.View.Status()
	return written > at.Revision || keys != at.KeyCount, nil
}
