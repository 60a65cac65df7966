package registry

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// A boot's turns between ready and unready are events. A registration stores the turn that it declares, and the
// reaper one that no write tells of, such as a lapse of one node's lease. The record's UnreadyAt keeps them from storing one twice.

// turned returns a copy of rec, and the event, for a boot that turns unready at a time or, with the zero time, ready.
func turned(b *view.Boot, rec *store.Record, unreadyAt time.Time, reason string) (*store.Record, engine.FleetEvent) {
	next, event := *rec, eventOf(b, engine.KindReady)
	next.UnreadyAt = unreadyAt
	if !unreadyAt.IsZero() {
		event.Kind, event.At, event.Reason = engine.KindUnready, unreadyAt, reason
	}
	return &next, event
}

// noteTurn adds to a registration's change the turn that it makes, if any. old is what its lease held.
func (p *pendingRegistration) noteTurn(e *view.Entry, old *store.LeaseRecord, change *store.Change) {
	b := e.Boot
	if b == nil || b.Summary.BootID != p.reg.BootID {
		return
	}
	var unreadyAt time.Time
	returns := b.Summary.State == engine.Down && p.lease.UnreadyReason != engine.ReasonStarting
	switch recorded := !b.Record.UnreadyAt.IsZero(); {
	case !p.lease.Ready && !recorded && (b.Fit() || !b.UnfitAt.IsZero() || returns):
		unreadyAt = cmp.Or(b.UnfitAt, store.Now())
	case p.lease.Ready && (recorded || old != nil && !old.Ready) && p.leavesFit(e):
	default:
		return
	}
	rec, event := turned(b, cmp.Or(change.Record, b.Record), unreadyAt, p.lease.UnreadyReason)
	if rec.UnreadyAt != b.Record.UnreadyAt {
		change.Record = rec
	}
	change.Events = append(change.Events, event)
}

// leavesFit reports whether nothing else keeps the boot unready once this lease is ready.
func (p *pendingRegistration) leavesFit(e *view.Entry) bool {
	s := &e.Boot.Summary
	return s.EndpointHolder == "" && (s.Complete() || !p.reg.Provisional && p.completes(e)) &&
		!slices.ContainsFunc(e.OtherLeases(p.lease.ID), func(l *store.LeaseRecord) bool { return !l.Ready })
}

// unrecordedTurn returns the change that stores a live boot's turn, or nil if there is none to store.
func unrecordedTurn(b *view.Boot) *store.Change {
	var (
		unreadyAt time.Time
		reason    string
	)
	switch recorded := !b.Record.UnreadyAt.IsZero(); {
	case !recorded && !b.UnfitAt.IsZero():
		unreadyAt, reason = b.UnfitAt, b.Fault()
	case !recorded || !b.Fit():
		return nil
	}
	rec, event := turned(b, b.Record, unreadyAt, reason)
	return &store.Change{Record: rec, Events: []engine.FleetEvent{event}}
}
