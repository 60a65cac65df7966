package console

import (
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// clockTime is in the reader's zone, and names it.
func clockTime(t time.Time) string { return t.Local().Format(time.DateTime + " MST") }

// FleetEvent writes one line.
func (p *Printer) FleetEvent(e engine.FleetEvent) {
	subject, boot, hosts := e.Engine, unlessZero("boot %s", shortID(e.BootID)), unlessZero("on %s", joinFirst(e.Hosts, 2))
	if e.Engine == "" {
		subject, hosts = joinFirst(e.Hosts, 1), ""
	}
	what := unlessZero("%q", e.Reason)
	if e.Kind == engine.KindEnded {
		what = outcome(engine.Boot{Reason: e.Reason, ExitCode: e.ExitCode, Signal: e.Signal})
	}
	p.Line("%s  %-10s  %s  %s", clockTime(e.At), e.Kind, subject, joinNonEmpty(
		what, unlessZero("by %s", e.By), either(e.Sticky, "sticky", ""), either(e.Restart, "a restart", ""), boot, unlessZero("revision %s", e.Revision), hosts))
}

// FleetEventJSON is FleetEvent as one line of JSON.
func (p *Printer) FleetEventJSON(e engine.FleetEvent) { p.encode(e) }

// EventsBegin says how far back the events go, where less is kept than was asked for.
func (p *Printer) EventsBegin(asked, kept time.Time) {
	if !asked.IsZero() && kept.After(asked) {
		p.Remark("The oldest event that the registry has is from %s.", clockTime(kept))
	}
}
