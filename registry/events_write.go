package registry

import (
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// eventHosts bounds the hosts in an event, so that a wide engine's is small too.
const eventHosts = 64

// eventOf returns an event about b, of now.
func eventOf(b *view.Boot, kind engine.FleetEventKind) engine.FleetEvent {
	return engine.FleetEvent{At: store.Now(), Kind: kind, Engine: b.Summary.Name, BootID: b.Summary.BootID, Hosts: firstHosts(b.AllHosts)}
}

func firstHosts(hosts []string) []string { return hosts[:min(len(hosts), eventHosts)] }

func endOf(b *view.Boot, reason string) engine.FleetEvent {
	event := eventOf(b, engine.KindEnded)
	event.Reason = reason
	return event
}

// unrecordedExpiry returns the end of a boot that has expired, unless a commit has recorded it.
// etcd writes nothing when a lease lapses, so the name's next commit does.
func unrecordedExpiry(b *view.Boot) []engine.FleetEvent {
	if b == nil || b.Summary.State != engine.Down || !b.Record.Boot.EndedAt.IsZero() {
		return nil
	}
	event := endOf(b, engine.ReasonExpired)
	event.At = b.DownAt
	return []engine.FleetEvent{event}
}

// events says what a registration means. rec is the name's record after it, or nil if that stays.
func (p *pendingRegistration) events(e *view.Entry, rec *store.Record) []engine.FleetEvent {
	b, event := e.Boot, engine.FleetEvent{Engine: e.Name, BootID: p.reg.BootID, Revision: p.reg.Model.Revision}
	events := unrecordedExpiry(b)
	switch {
	case b == nil && p.reg.Generation != 0:
		event.Kind = engine.KindReturned
	case b == nil || b.Summary.BootID != p.reg.BootID:
		event.Kind, event.Restart = engine.KindStarted, b != nil
		if b != nil && b.Summary.State != engine.Down {
			events = append(events, endOf(b, engine.ReasonSuperseded))
		}
	case b.Summary.State == engine.Down:
		event.Kind = engine.KindReturned
	case b.Summary.State == engine.Incomplete && !p.reg.Provisional && p.completes(e):
		event.Kind = engine.KindCompleted
	default:
		return nil
	}
	if rec == nil {
		rec = b.Record
	}
	after := engine.Summary{Spec: rec.Spec, Hosts: rec.Boot.Hosts}
	event.At, event.Hosts = store.Now(), firstHosts(after.AllHosts())
	return append(events, event)
}

// completes reports whether the boot has all its ranks after the registration.
func (p *pendingRegistration) completes(e *view.Entry) bool {
	_, complete := p.ranksAfter(e, &p.reg.Spec)
	return complete
}
