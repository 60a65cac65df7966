package registry

import (
	"context"
	"maps"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// reapBatch bounds the names that are reaped in one second.
const reapBatch = 512

// reaper stores when boots expired or turned unready with no write, and forgets old events and the names that have
// long been down. The replica with the lowest id does it, and the fence makes two harmless.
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
		due, events := r.due()
		reaping.Go(func() error { return r.committer.store.CutEvents(ctx, surplusEvents(events, r.opts, store.Now())) })
		for _, at := range due {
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

// reaps reports whether a replica has the lowest id.
func reaps(s *view.EtcdState, self lease.ID) bool {
	for id := range s.Replicas {
		if id < self {
			return false
		}
	}
	return true
}

// due returns the names to reap and the namespaces' events, if it is this replica's job.
func (r *reaper) due() (due []store.Ref, events map[string]view.EventLog) {
	r.view.Read(func(s *view.EtcdState) {
		if !reaps(s, r.self) {
			return
		}
		events = maps.Clone(s.Events)
		for namespace := range s.Namespaces {
			for b := range s.Boots(namespace) {
				if b.Summary.State != engine.Down && b.UnfitAt.IsZero() == b.Record.UnreadyAt.IsZero() || len(due) == reapBatch {
					continue
				}
				if change, _ := r.reapChange(s, s.Entry(b.Ref())); change != nil {
					due = append(due, b.Ref())
				}
			}
		}
	})
	return due, events
}

func (r *reaper) reapChange(s *view.EtcdState, e *view.Entry) (*store.Change, error) {
	b := e.Boot
	if b == nil || !s.Health.Settled() {
		return nil, nil
	}
	if b.Summary.State != engine.Down {
		return unrecordedTurn(b), nil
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
		return &store.Change{Record: &rec, Events: unrecordedExpiry(b)}, nil
	}
	return nil, nil
}
