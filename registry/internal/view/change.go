package view

import (
	"bytes"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
)

// Change is what one update of the view means to the rest of the replica.
type Change struct {
	Seq uint64
	At  time.Time
	// Relisted means that anything may have changed, and no event says what.
	Relisted bool
	// Events are for watchers, in order.
	Events []Event
	// Touched has each engine that was written to, as it is now or, if it was forgotten, as it was.
	Touched []*Boot
	// Outdated are the cached lookups that nobody can ask for any more.
	Outdated []*cache.Group
	// NewReplica means that another replica has started, and waits to hear that the registry is settled.
	NewReplica bool
	// Lapse means that a lease has lapsed, and the other replicas wait for this one's Witness.
	Lapse bool
}

// Event is an engine's new summary or, without a Boot, a change of Settled.
type Event struct {
	Boot *Boot
	// NewState is set for a new boot or state, and not for other changes.
	NewState bool
	// Provisional is the same boot before this event, if its spec was provisional then.
	Provisional *Boot
	Settled     bool
}

// pendingChange collects an update's effects under the lock, at the cost of an append each.
type pendingChange struct {
	Change
	steps []step
	logs  []func(*zerolog.Logger)
}

// step is an engine before and after one revision or, with neither, a change of settled.
type step struct {
	old, next *Boot
	settled   bool
}

func (p *pendingChange) log(write func(*zerolog.Logger)) { p.logs = append(p.logs, write) }

// outdate gives up the cached lookups of old, unless next has the same workers.
func (p *pendingChange) outdate(old, next *Boot) {
	if old != nil && old.CacheGroup != nil && (next == nil || next.CacheGroup != old.CacheGroup) {
		p.Outdated = append(p.Outdated, old.CacheGroup)
	}
}

// finish turns the steps into events. The change is nil if nothing happened.
func (p *pendingChange) finish(seq uint64, now time.Time) (*Change, []func(*zerolog.Logger)) {
	if len(p.steps) == 0 && !p.Relisted && !p.NewReplica && !p.Lapse {
		return nil, p.logs
	}
	for _, s := range p.steps {
		switch {
		case s.next != nil:
			p.Touched = append(p.Touched, s.next)
			p.outdate(s.old, s.next)
			p.compare(s.old, s.next)
		case s.old != nil:
			p.Touched = append(p.Touched, s.old)
			p.outdate(s.old, nil)
		default:
			p.Events = append(p.Events, Event{Settled: s.settled})
		}
	}
	change := p.Change
	change.Seq, change.At = seq, now
	return &change, p.logs
}

func (p *pendingChange) compare(old, next *Boot) {
	switch {
	case old == nil:
		p.announce(next, true)
	case old.Summary.BootID != next.Summary.BootID:
		if !old.Summary.EndedForGood() {
			p.announce(old.supersededBy(next.Summary.BootID), true)
		}
		p.announce(next, true)
	case old.Summary.Version != next.Summary.Version || !bytes.Equal(old.Encode(Capped), next.Encode(Capped)):
		p.announce(next, old.Summary.State != next.Summary.State)
		if old.Summary.Provisional {
			p.Events[len(p.Events)-1].Provisional = old
		}
	}
}

func (p *pendingChange) announce(b *Boot, newState bool) {
	p.Events = append(p.Events, Event{Boot: b, NewState: newState})
	if !newState {
		return
	}
	p.log(func(log *zerolog.Logger) {
		s := &b.Summary
		line := log.Info().Str("namespace", s.Namespace).Str("engine", s.Name).Str("boot_id", s.BootID)
		if s.State == engine.Down || s.EndpointTaken() {
			line = line.Str("reason", s.Reason)
		}
		line.Msg("engine is " + string(s.State))
	})
}
