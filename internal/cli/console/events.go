package console

import (
	"cmp"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// clockTime is in the reader's zone, and names it.
func clockTime(t time.Time) string { return t.Local().Format(time.DateTime + " MST") }

// NamespacedEvent is an event with its namespace, which is empty for the registry's own.
type NamespacedEvent struct {
	engine.FleetEvent
	Namespace string `json:"namespace,omitzero"`
}

// FleetEvent writes one line.
func (p *Printer) FleetEvent(e NamespacedEvent) {
	subject, boot, hosts := e.Engine, unlessZero("boot %s", shortID(e.BootID)), unlessZero("on %s", joinFirst(e.Hosts, 2))
	if e.Engine == "" {
		subject, hosts = joinFirst(e.Hosts, 1), ""
	}
	what := unlessZero("%q", e.Reason)
	switch e.Kind {
	case engine.KindEnded:
		what = outcome(engine.Boot{Reason: e.Reason, ExitCode: e.ExitCode, Signal: e.Signal})
	case engine.KindOutage:
		subject, what = "the registry", "for "+shortDuration(e.Until.Sub(e.At))+": "+e.Reason
	case engine.KindHeld, engine.KindReleased:
		subject, what = joinFirst(e.Engines, 4), joinNonEmpty(either(e.Kind == engine.KindHeld, "out of ", "into ")+e.Router, what)
	case engine.KindSwitched, engine.KindFeedLost:
		subject, what = e.Router, e.Reason
	}
	p.Line("%s  %-10s  %s  %s", clockTime(e.At), e.Kind, p.Name(e.Namespace, subject), joinNonEmpty(
		what, unlessZero("by %s", e.By), either(e.Sticky, "sticky", ""), either(e.Restart, "a restart", ""), boot,
		unlessZero("revision %s", e.Revision), hosts))
}

// FleetEventJSON is FleetEvent as one line of JSON.
func (p *Printer) FleetEventJSON(e NamespacedEvent) { p.encode(e) }

// MissingEvents says for which times a namespace's events are not all there.
func (p *Printer) MissingEvents(namespace string, asked time.Time, page *engine.FleetEvents) {
	for _, gap := range page.Gaps {
		if gap.Cause == engine.GapRoom {
			p.Remark("warning: events of %s from %s to %s were dropped, as namespace %s had too many",
				cmp.Or(gap.Engine, "any kind"), clockTime(gap.Since), clockTime(gap.Until), namespace)
		}
	}
	if !p.AllNamespaces && len(page.Gaps) == 0 && !asked.IsZero() && page.KeptSince.After(asked) {
		p.Remark("The oldest event that the registry has is from %s.", clockTime(page.KeptSince))
	}
}

// EventsHorizon says if some of the time that was asked for is too long ago, which is the same in every namespace.
func (p *Printer) EventsHorizon(page *engine.FleetEvents) {
	for _, gap := range page.Gaps {
		if gap.Cause == engine.GapAge {
			p.Remark("warning: events from before %s are no longer kept", clockTime(gap.Until))
		}
	}
}
