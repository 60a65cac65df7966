package registry

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// eventHosts bounds the hosts in an event, so that a wide engine's is small too.
const eventHosts = 64

// eventOf returns an event about b, of now.
func eventOf(b *view.Boot, kind engine.FleetEventKind) engine.FleetEvent {
	return engine.FleetEvent{At: store.Now(), Kind: kind, Engine: b.Summary.Name, BootID: b.Summary.BootID, Hosts: hostsOfEvent(&b.Summary)}
}

// hostsOfEvent puts first the hosts that say most: those that are dialled, then the nodes' names, then their other addresses.
func hostsOfEvent(s *engine.Summary) []string {
	candidates := s.ListenHosts()
	for i := range s.Nodes {
		candidates = append(candidates, s.Nodes[i].Name)
	}
	var hosts []string
	for _, host := range append(candidates, s.AllHosts()...) {
		if len(hosts) < eventHosts && !slices.Contains(hosts, host) {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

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
func (p *pendingRegistration) events(s *view.EtcdState, e *view.Entry, rec *store.Record) []engine.FleetEvent {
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
	case b.Record.Boot.EndedAt.IsZero() && (rec == nil || rec.Version == b.Record.Version) &&
		(!b.Record.Provisional || p.reg.Provisional) && p.roster.recovering(s, p.opts.Settle):
		return nil // Its leases lapsed because the registry was away, and the outage is the event.
	case b.Summary.State == engine.Down:
		event.Kind = engine.KindReturned
	case !b.Summary.Complete() && !p.reg.Provisional && p.completes(e):
		event.Kind = engine.KindCompleted
	default:
		return nil
	}
	if rec == nil {
		rec = b.Record
	}
	after := engine.Summary{Spec: rec.Spec, Hosts: rec.Boot.Hosts, Nodes: rec.Nodes}
	event.At, event.Hosts = store.Now(), hostsOfEvent(&after)
	return append(events, event)
}

// completes reports whether the boot has all its ranks and nodes after the registration.
func (p *pendingRegistration) completes(e *view.Entry) bool {
	_, complete := p.ranksAfter(e, &p.reg.Spec)
	staysLost := func(n engine.Node) bool { return n.Lost && (p.reg.Node == nil || p.reg.Node.Rank != n.Rank) }
	return complete && !slices.ContainsFunc(e.Boot.Summary.Nodes, staysLost)
}
