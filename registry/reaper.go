package registry

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/server/admission"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// reapBatch bounds the names that are reaped in one second.
const reapBatch = 512

// reaper stores when boots expired, and forgets the names that have long been
// down. The replica with the lowest id does it, and the fence makes two harmless.
type reaper struct {
	committer *committer
	view      *view.View
	self      lease.ID
	opts      *Options
}

func (r *reaper) run(ctx context.Context) {
	for retry.Sleep(ctx, time.Second) {
		var reaping errgroup.Group
		reaping.SetLimit(4)
		for _, at := range r.due() {
			reaping.Go(func() error {
				_, err := r.committer.write(ctx, at, r.reapChange)
				return err
			})
		}
		if err := reaping.Wait(); err != nil && ctx.Err() == nil {
			r.opts.Log.Debug().Err(err).Msg("reaping failed, and will be tried again")
		}
	}
}

// due returns the names to reap, if it is this replica's job.
func (r *reaper) due() (due []store.Ref) {
	r.view.Read(func(s *view.EtcdState) {
		for id := range s.Replicas {
			if id < r.self {
				return
			}
		}
		for namespace, n := range s.Namespaces {
			if n.States[engine.Down] == 0 {
				continue
			}
			for b := range s.Boots(namespace) {
				if b.Summary.State != engine.Down || len(due) == reapBatch {
					continue
				}
				if change, _ := r.reapChange(s, s.Entry(b.Ref())); change != nil {
					due = append(due, b.Ref())
				}
			}
		}
	})
	return due
}

func (r *reaper) reapChange(s *view.EtcdState, e *view.Entry) (*store.Change, error) {
	b := e.Boot
	if b == nil || b.Summary.State != engine.Down || !s.Health.Settled() {
		return nil, nil
	}
	keep := r.opts.Retention
	crowded := !admission.Fits(e.Space.ViewBytes, e.Space.ViewBytes/2, r.opts.MaxViewBytes-s.ViewBytes)
	if crowded || e.Space.States[engine.Down] > r.opts.MaxEngines {
		// Names that are never used twice must not fill the store or the view.
		keep = min(keep, recentlyDown)
	}
	sticky := b.Record.Drain != nil && b.Record.Drain.Sticky
	if store.Now().Sub(b.DownAt) > keep && !sticky {
		return &store.Change{Forget: true}, nil
	}
	if b.Record.Boot.EndedAt.IsZero() {
		rec := *b.Record
		rec.Boot.EndedAt = b.DownAt
		return &store.Change{Record: &rec}, nil
	}
	return nil, nil
}
