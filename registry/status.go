package registry

import (
	"context"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/version"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Status describes the replica and its etcd. It answers without etcd too,
// and when Cached it does not ask.
func (r *Registry) Status(ctx context.Context, c Consistency) engine.Status {
	if c == Cached {
		return r.ownStatus()
	}
	// Skip the Stale timeout: status is asked most when etcd is in trouble.
	asking, cancel := context.WithTimeout(ctx, 2*r.store.Timeouts.Round)
	defer cancel()
	err := r.barrier.Sync(asking)
	s := r.ownStatus()
	s.Etcd.Quorum = err == nil
	if err == nil {
		err = r.store.Describe(ctx, &s.Etcd)
	}
	if err != nil {
		s.Etcd.Error = err.Error()
	}
	return s
}

func (r *Registry) ownStatus() engine.Status {
	s := engine.Status{
		Version: version.String(), Format: store.Format, StartedAt: r.started.UTC(),
		Watchers: r.watchers.size(), Cache: r.resolver.cache.Status(),
	}
	r.view.Read(func(state *view.EtcdState) {
		health := *state.Health
		s.Settled, s.UnsettledReason, s.StaleSeconds = health.Settled(), health.UnsettledReason, freshnessOf(health, false).Stale.Seconds()
		s.StoredFormat = state.Format
		s.Etcd = engine.EtcdStatus{Embedded: r.store.Embedded, Quorum: !health.Unreachable}
		s.Replicas, s.Engines = max(len(state.Replicas), 1), countStates(slices.Collect(maps.Values(state.Namespaces))...)
		for _, n := range state.Namespaces {
			s.Workers += n.Workers
			s.Leases += n.Leases
		}
	})
	return s
}
