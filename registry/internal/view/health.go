package view

import (
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Why a replica is unsettled.
const (
	reasonStarted       = "the registry has just started"
	reasonUnreachable   = "etcd is unreachable"
	reasonBack          = "etcd has just come back"
	reasonLeasesDropped = "etcd dropped leases that were being renewed"
	reasonNoWitness     = "a lease has lapsed, and another replica has not said whether it was renewing it"
	reasonBehind        = "this replica is behind with its renewals at etcd"
	reasonReplicaLost   = "a replica has stopped renewing, so the leases that it held may have lapsed"
	reasonShedding      = "a replica is short of CPU, and refuses registrations"
	reasonElections     = "etcd keeps electing leaders, and each gives every lease its whole TTL again"
)

// electionMemory is how soon after an election another one unsettles the replica.
const electionMemory = time.Minute

// Health says whether the replica reaches etcd, and whether it is settled. After
// a start or a fault it is unsettled: live engines may not have registered again yet.
type Health struct {
	Unreachable bool
	LastContact time.Time
	// Lost is closed when etcd becomes unreachable.
	Lost chan struct{}
	// UnsettledReason is empty when settled.
	UnsettledReason string
	// LastFault is the latest start or fault.
	LastFault time.Time
	settlesAt time.Time
	// presenceLost is set from the lapse of the replica's own key until its return.
	presenceLost bool
	// term is etcd's, and elected is when it was seen to rise.
	term    uint64
	elected time.Time
}

// Settled reports whether an engine that is absent or expired really is.
func (h Health) Settled() bool { return h.UnsettledReason == "" }

// NoteContact records the outcome of a read of etcd that began at the given time.
func (v *View) NoteContact(began time.Time, err error) {
	v.update(nil, func(now time.Time) {
		if err == nil {
			v.markReachable(began)
		} else if !v.health.Unreachable {
			v.health.Unreachable = true
			close(v.health.Lost)
			v.markUnsettled(reasonUnreachable, now)
			v.pending.log(func(log *zerolog.Logger) { log.Error().Err(err).Msg("etcd is unreachable; answering from memory") })
		}
	})
}

// NoteTerm records etcd's raft term. One election only delays a dead engine's
// expiry by a TTL, but a run of them can put it off for ever.
func (v *View) NoteTerm(term uint64) {
	if _, health := v.Status(); term <= health.term {
		return
	}
	v.update(nil, func(now time.Time) {
		h := &v.health
		if now.Sub(h.elected) < electionMemory {
			v.markUnsettled(reasonElections, now)
		}
		if h.term != 0 {
			h.elected = now
		}
		h.term = term
	})
}

func (v *View) markReachable(at time.Time) {
	v.health.LastContact = at
	if v.health.Unreachable {
		v.health.Unreachable, v.health.Lost = false, make(chan struct{})
		v.markUnsettled(reasonBack, time.Now())
		v.pending.log(func(log *zerolog.Logger) { log.Info().Msg("etcd is reachable") })
	}
}

// markUnsettled starts, or starts again, the time that workers get to return.
func (v *View) markUnsettled(reason string, now time.Time) {
	if v.health.Settled() {
		v.pending.steps = append(v.pending.steps, step{settled: false})
		v.pending.log(func(log *zerolog.Logger) { log.Warn().Str("why", reason).Msg("unsettled") })
	}
	v.health.UnsettledReason, v.health.LastFault, v.health.settlesAt = reason, now, now.Add(v.opts.Settle)
}

// checkKeeping keeps the replica unsettled for as long as leases that are renewed on time could lapse, or not return.
func (v *View) checkKeeping(now time.Time) {
	switch h := &v.health; {
	case h.Unreachable:
	case v.opts.Keeper.Behind():
		v.markUnsettled(reasonBehind, now)
	case h.presenceLost:
		v.markUnsettled(reasonLeasesDropped, now)
	case v.anyShedsWrites():
		v.markUnsettled(reasonShedding, now)
	}
}

func (v *View) anyShedsWrites() bool {
	for _, p := range v.state.Replicas {
		if p.State == store.PresenceSheddingWrites {
			return true
		}
	}
	return false
}

func (v *View) settleIfDue(now time.Time) {
	if h := &v.health; !h.Settled() && !h.Unreachable && v.state.Revision > 0 && !now.Before(h.settlesAt) && !h.presenceLost &&
		!v.opts.Keeper.Behind() && !v.anyShedsWrites() {
		h.UnsettledReason = ""
		v.pending.steps = append(v.pending.steps, step{settled: true})
		v.pending.log(func(log *zerolog.Logger) { log.Info().Msg("settled") })
	}
}

// notePresence handles a write to a replica's presence key. Its lease is as short
// as any worker's, so when etcd drops live leases it goes among the first. A replica
// that is starved or behind loses it too, before any lease that it has answered for.
//
// A replica that joins a settled registry need not wait to settle. An old key
// would prove nothing, as its writer may be dead, so a settled replica answers
// each new key by writing its own again.
func (v *View) notePresence(w write, now time.Time) {
	own := w.Lease == v.opts.Self
	before, known := v.state.Replicas[w.Lease]
	if own {
		v.health.presenceLost = w.deleted
	}
	switch {
	case w.deleted && before.State == store.PresenceLeaving:
	case w.deleted && own:
		v.markUnsettled(reasonLeasesDropped, now)
	case w.deleted:
		v.markUnsettled(reasonReplicaLost, now)
	case own:
	case w.presence.Dropped != 0 && w.presence.Dropped != before.Dropped: // It is lower after a restore.
		v.markUnsettled(reasonLeasesDropped, now)
	case w.presence.State == store.PresenceLeaving:
	case w.presence.State != store.PresenceSettled:
		v.pending.NewReplica = v.pending.NewReplica || !known && v.health.Settled()
	case v.health.UnsettledReason == reasonStarted:
		v.health.settlesAt = time.Time{}
	}
}
