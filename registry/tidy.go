package registry

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// tidy stores when boots expired, and forgets the names that have long been
// down. One replica does it at a time, and the fence makes two harmless.
func (r *Registry) tidy(ctx context.Context) {
	for retry.Sleep(ctx, time.Second) {
		var chores errgroup.Group
		chores.SetLimit(4)
		for _, at := range r.untidy() {
			chores.Go(func() error {
				_, err := r.write(ctx, at, r.chore)
				return err
			})
		}
		if err := chores.Wait(); err != nil && ctx.Err() == nil {
			r.opts.Log.Debug().Err(err).Msg("tidying failed, and will be tried again")
		}
	}
}

func (r *Registry) untidy() (due []ref) {
	const most = 512
	v := r.view
	v.mu.RLock()
	defer v.mu.RUnlock()
	if !v.leads() {
		return nil
	}
	for _, s := range v.spaces {
		if s.states[engine.Down] == 0 {
			continue
		}
		for _, e := range s.entries {
			if c, _ := r.chore(v, e); c != nil {
				if due = append(due, e.ref); len(due) == most {
					return due
				}
			}
		}
	}
	return due
}

func (r *Registry) chore(v *view, e *entry) (*change, error) {
	b := e.boot
	if b == nil || b.Summary.State != engine.Down || !v.settled() {
		return nil, nil
	}
	keep := r.opts.Retention
	if e.space.states[engine.Down] > r.opts.Engines {
		// Names that are never used twice must not fill the store.
		keep = min(keep, recentlyDown)
	}
	sticky := b.record.Drain != nil && b.record.Drain.Sticky
	if time.Since(b.downAt) > keep && !sticky {
		return &change{forget: true}, nil
	}
	if b.record.Boot.EndedAt.IsZero() {
		rec := *b.record
		rec.Boot.EndedAt = b.downAt
		return &change{record: &rec}, nil
	}
	return nil, nil
}
