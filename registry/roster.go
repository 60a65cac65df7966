package registry

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	rosterInterval = 250 * time.Millisecond
	// servedInterval is how often one of the replicas notes that it serves. It dates a crash of the last one.
	servedInterval = 15 * time.Second
	// shortestOutage keeps an election or a pause of a running replica out of the events.
	shortestOutage = 5 * time.Second
	// lostReplicaMemory is how long a lost replica that nothing has replaced stays in the roster.
	lostReplicaMemory = 24 * time.Hour
)

// rosterKeeper keeps the roster, from which follow the registry's own outages and its lost replicas.
// Every replica runs one, and a compare-and-swap lets only one of them record an outage.
type rosterKeeper struct {
	store *store.Store
	view  *view.View
	self  store.Replica
	log   *zerolog.Logger

	// loaded is when this replica began to serve.
	loaded time.Time
	// head and served are from when this replica last reached etcd.
	head   string
	served time.Time
	// outage waits to be stored.
	outage []engine.FleetEvent
	// accountedFor is the Unix time in milliseconds up to which every outage is stored.
	accountedFor atomic.Int64
}

func (k *rosterKeeper) run(ctx context.Context) {
	select {
	case <-k.view.Loaded():
		k.loaded = store.Now()
	case <-ctx.Done():
		return
	}
	for joined := false; retry.Sleep(ctx, rosterInterval); {
		var next *store.Roster
		k.view.Read(func(s *view.EtcdState) { next = k.decide(s) })
		if next != nil {
			step, cancel := context.WithTimeout(ctx, k.store.Timeouts.Step)
			swapped, _ := k.store.SwapRoster(step, k.head, next, k.outage) // The next round tries again.
			cancel()
			if swapped && !joined {
				joined = true
				k.log.Info().Str("name", k.self.Name).Msg("joined the roster")
			}
		}
	}
	k.leave(context.WithoutCancel(ctx))
}

// decide returns the roster to store, or nil.
func (k *rosterKeeper) decide(s *view.EtcdState) *store.Roster {
	if _, present := s.Replicas[k.self.ID]; !present || s.Health.Unreachable || s.Format != store.Format {
		return nil
	}
	now := slices.MaxFunc([]time.Time{k.loaded, s.Health.LastContact.UTC().Truncate(time.Millisecond)}, time.Time.Compare)
	if len(k.outage) > 0 && s.Roster.ServedAt.After(k.outage[0].At) {
		k.outage = nil
	}
	until := now
	if k.served.IsZero() {
		until = k.loaded
	}
	if since, reason := k.interruption(s, until); reason != "" && len(k.outage) == 0 {
		k.outage = []engine.FleetEvent{{At: since, Until: until, Kind: engine.KindOutage, Reason: reason}}
	}
	k.head, k.served = s.Head, now
	if len(k.outage) == 0 {
		k.accountedFor.Store(now.UnixMilli())
	}
	replicas := []store.Replica{k.self}
	if !k.store.Embedded {
		replicas = rollCall(s.Roster.Replicas, s.Replicas, k.self, now)
	}
	if len(k.outage) == 0 && now.Sub(s.Roster.ServedAt) < servedInterval && slices.Equal(replicas, s.Roster.Replicas) {
		return nil
	}
	return &store.Roster{ServedAt: now, Replicas: replicas, Revision: s.Roster.Revision}
}

// interruption says why no replica has served since some time until now, or gives no reason if one has.
func (k *rosterKeeper) interruption(s *view.EtcdState, now time.Time) (since time.Time, reason string) {
	since = slices.MaxFunc([]time.Time{k.served, s.Roster.ServedAt}, time.Time.Compare)
	started, peerRuns, missed := k.served.IsZero(), false, false
	for _, r := range s.Roster.Replicas {
		_, present := s.Replicas[r.ID]
		peerRuns = peerRuns || present && r.ID != k.self.ID && !k.store.Embedded
		missed = missed || r.ID == k.self.ID && !r.LostAt.IsZero()
	}
	switch gap := now.Sub(since); {
	case since.IsZero():
	case !started && !s.Continues([]byte(k.head)) && s.Roster.Revision == 0:
		reason = "etcd lost its data, and the events before this one"
	case peerRuns && (started || missed) && gap < servedInterval+shortestOutage: // That replica served meanwhile.
	case started && gap > 0 && len(s.Roster.Replicas) == 0:
		reason = "no replica ran"
	case started && gap > 0:
		reason = "no replica served, from at most " + servedInterval.String() + " after this time"
	case gap >= shortestOutage:
		reason = "no replica reached etcd"
	}
	return since, reason
}

// rollCall marks the replicas that are not present as lost. One that joins takes the place of a lost one, and
// at any time that of an earlier one with its name, whose presence key may have outlasted it.
func rollCall(roster []store.Replica, present map[lease.ID]store.Presence, self store.Replica, now time.Time) (next []store.Replica) {
	joins := !slices.ContainsFunc(roster, func(r store.Replica) bool { return r.ID == self.ID })
	namesakes := func(r store.Replica) func(store.Replica) bool {
		return func(other store.Replica) bool { return r.Name != "" && other.Name == r.Name }
	}
	vacancy := joins && !slices.ContainsFunc(roster, namesakes(self))
	if joins {
		roster = append(slices.Clone(roster), self)
	}
	for i, r := range roster {
		switch _, runs := present[r.ID]; {
		case runs:
			r.LostAt = time.Time{}
		case slices.ContainsFunc(roster[i+1:], namesakes(r)):
			continue
		case vacancy:
			vacancy = false
			continue
		case r.LostAt.IsZero():
			r.LostAt = now
		case now.Sub(r.LostAt) > lostReplicaMemory:
			continue
		}
		next = append(next, r)
	}
	return next
}

// leave tells the others that this replica stops on purpose.
func (k *rosterKeeper) leave(ctx context.Context) {
	if _, health := k.view.Status(); health.Unreachable || k.served.IsZero() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, k.store.Timeouts.Probe)
	defer cancel()
	for range 3 { // Replicas are often stopped together.
		roster, err := k.store.ReadRoster(ctx)
		if err != nil {
			return
		}
		roster.ServedAt = store.Now()
		roster.Replicas = slices.DeleteFunc(roster.Replicas, func(r store.Replica) bool { return r.ID == k.self.ID })
		if swapped, err := k.store.SwapRoster(ctx, k.head, &roster, nil); swapped || err != nil {
			return
		}
	}
}

// recovering reports whether engines may still be returning from an outage of the registry, which then explains their lapses.
func (k *rosterKeeper) recovering(s *view.EtcdState, settle time.Duration) bool {
	if s.Health.Settled() {
		return false
	}
	outages := s.Events[store.OwnEvents].Batches
	stored := len(outages) > 0 && outages[len(outages)-1].At().After(s.Health.LastFault.Add(-settle))
	// An engine can be back before the outage is stored.
	return stored || time.Since(time.UnixMilli(k.accountedFor.Load())) >= shortestOutage
}
