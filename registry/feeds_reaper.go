package registry

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// feedReaper stores that a feed is lost, and forgets one that has been replaced or has long been lost.
// The replica with the lowest id does it, and the fence makes two harmless.
type feedReaper struct {
	committer *committer
	view      *view.View
	self      lease.ID
	opts      *Options
	// lapsedAt is when each feed was first seen without its lease. A fault of the registry clears it.
	lapsedAt map[lease.ID]time.Time
}

func (r *feedReaper) run(ctx context.Context) {
	for retry.Sleep(ctx, time.Second) {
		for id, namespace := range r.due() {
			_, err := r.committer.write(ctx, store.FeedsOf(namespace), func(s *view.EtcdState, _ *view.Entry) (*store.Change, error) {
				return r.reapChange(s, namespace, id), nil
			})
			if err != nil {
				r.opts.Log.Debug().Err(err).Msg("reaping a feed failed, and will be tried again")
				break
			}
		}
	}
}

// due returns the feeds to reap, with their namespaces.
func (r *feedReaper) due() map[lease.ID]string {
	due, before := map[lease.ID]string{}, r.lapsedAt
	r.lapsedAt = map[lease.ID]time.Time{}
	r.view.Read(func(s *view.EtcdState) {
		if !s.Health.Settled() || !reaps(s, r.self) {
			return
		}
		for namespace, feeds := range s.Feeds {
			for id := range feeds.Records {
				if feeds.Leased[id] {
					continue
				}
				r.lapsedAt[id] = before[id]
				if !before[id].After(s.Health.LastFault) {
					r.lapsedAt[id] = time.Now()
				}
				if len(due) < reapBatch && r.reapChange(s, namespace, id) != nil {
					due[id] = namespace
				}
			}
		}
	})
	return due
}

func (r *feedReaper) reapChange(s *view.EtcdState, namespace string, id lease.ID) *store.Change {
	feeds := s.Feeds[namespace]
	f := feeds.Records[id]
	if f == nil || feeds.Leased[id] || !s.Health.Settled() {
		return nil
	}
	for otherID := range feeds.Leased {
		if other := feeds.Records[otherID]; other != nil && other.SharesJobWith(f) {
			return forgetting(feeds, id)
		}
	}
	if !f.LostAt.IsZero() {
		if store.Now().Sub(f.LostAt) > r.opts.EventRetention {
			return forgetting(feeds, id)
		}
		return nil
	}
	// A live feed gets two tries to report again, however short the time to settle is.
	if time.Since(r.lapsedAt[id]) < 2*engine.RenewalInterval(time.Duration(f.Report.TTLSeconds)*time.Second) {
		return nil
	}
	lost := *f
	lost.LostAt = r.lapsedAt[id].UTC().Truncate(time.Millisecond)
	event := engine.FleetEvent{At: lost.LostAt, Kind: engine.KindFeedLost, Router: f.Report.RouterName()}
	return &store.Change{Feeds: &store.FeedChange{Put: &lost}, Events: []engine.FleetEvent{event}}
}
