package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	// recently is how long a death is a warning. By then an engine is back, or has been replaced under another name.
	recently = 15 * time.Minute
	// longestStart leaves a large model time to load.
	longestStart = 15 * time.Minute
	// A crash loop is so many deaths within loopWindow, the last of them recently.
	loopDeaths = 3
	loopWindow = time.Hour
)

// ofEngine returns the findings that need no look at other engines.
func ofEngine(b *view.Boot, now time.Time) (findings []engine.Finding) {
	s := &b.Summary
	add := func(code string, severity engine.Severity, since time.Time, detail, advice string) {
		findings = append(findings, engine.Finding{
			Code: code, Severity: severity, Since: since, Engines: []string{s.Name}, Detail: s.Name + " " + detail, Advice: advice,
		})
	}
	if shutDown(s) {
		return nil
	}
	if name := s.Labels[engine.LabelSuperseded]; name != "" {
		if s.State != engine.Down {
			add(stillRunning, engine.SeverityWarning, s.StartedAt,
				"stands for an earlier boot of "+name+", which still runs and holds its GPUs",
				"Stop its agent: `kvregistry describe "+s.Name+"` shows the node. With --on-superseded exit, an agent does that itself.")
		}
		return findings
	}
	// One that is drained or cordoned is out of routing because somebody wants it so.
	inService := s.DrainingSince().IsZero()
	switch lost := s.LostNodes(); {
	case !inService:
	case s.State == engine.Down:
		severity := engine.SeverityWarning
		if now.Sub(b.DownAt) > recently {
			severity = engine.SeverityInfo
		}
		add(engineDown, severity, b.DownAt, death(b),
			"Read the engine's log, and start it again. If it is meant to stay down, give it a sticky drain.")
	case s.Reason == engine.ReasonStarting:
		if now.Sub(s.StartedAt) > longestStart {
			add(stuckStarting, engine.SeverityWarning, s.StartedAt, "is still starting",
				"Read the engine's log. It may be waiting for weights, a device or another rank.")
		}
	case s.State == engine.Incomplete && len(lost) > 0:
		add(missingRanks, engine.SeverityWarning, unfitSince(b), "has lost the lease of node "+FirstFew(lost, len(lost)),
			"Check that machine, its agent, and its way to the registry.")
	case s.State == engine.Incomplete:
		add(missingRanks, engine.SeverityWarning, unfitSince(b), lack(b),
			"Check those processes, and that all of them have the same boot id.")
	case s.EndpointTaken():
		add(conflict, engine.SeverityWarning, unfitSince(b), fmt.Sprintf("has lost its endpoint %s to %s", s.Endpoint, s.EndpointHolder),
			"Stop or evict the one that is left over, or give each its own port.")
	case s.State == engine.Unready:
		add(unready, engine.SeverityWarning, unfitSince(b), "is not ready: "+cmp.Or(s.Reason, "it gives no reason"),
			"Read the log of the engine and of its agent.")
	}
	if last, looping := loops(b, now); looping && inService {
		add(crashLoop, engine.SeverityWarning, last, fmt.Sprintf("has died %d times or more within an hour", loopDeaths),
			"`kvregistry describe "+s.Name+"` shows how each boot ended. Give it a sticky drain while you look.")
	}
	for _, warning := range s.Warnings {
		if warning == engine.WarningEngineIDReused {
			add(engineWarning, engine.SeverityInfo, s.StartedAt,
				"reuses an earlier boot's engine id, so peers that cache by id will not notice the restart",
				"Let the engine pick a new id at each start.")
		} else {
			add(engineWarning, engine.SeverityInfo, time.Time{}, "warns: "+warning, "The log of the engine's agent has more.")
		}
	}
	return findings
}

// unfitSince is when the boot turned unready, or zero if it has not or nobody knows.
func unfitSince(b *view.Boot) time.Time { return cmp.Or(b.Record.UnreadyAt, b.UnfitAt) }

// outSince is when an engine that is not ready left routing, or zero if nobody knows.
func outSince(b *view.Boot) time.Time {
	causes := []time.Time{unfitSince(b), b.DownAt, b.Summary.DrainingSince()}
	if len(b.Record.Past) > 0 && (b.Summary.Reason == engine.ReasonStarting || b.Summary.State == engine.Incomplete && causes[0].IsZero()) {
		causes = append(causes, b.Record.Past[0].EndedAt)
	}
	return earliest(causes...)
}

// earliest leaves out zero times.
func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if first.IsZero() || !t.IsZero() && t.Before(first) {
			first = t
		}
	}
	return first
}

// shutDown reports whether somebody means the engine to be down.
func shutDown(s *engine.Summary) bool {
	return s.State == engine.Down && (!died(s.Reason) || !s.DrainingSince().IsZero())
}

// died reports whether a boot that ended for this reason did so unasked. A superseded one never said goodbye.
func died(reason string) bool {
	return reason == engine.ReasonCrashed || reason == engine.ReasonExpired || reason == engine.ReasonSuperseded
}

func death(b *view.Boot) string {
	text, boot := "crashed", &b.Record.Boot
	switch {
	case b.Summary.Reason == engine.ReasonExpired:
		text = "stopped renewing its leases"
	case boot.Signal != "":
		text += " by " + boot.Signal
	case boot.ExitCode != nil:
		text += fmt.Sprintf(" with exit code %d", *boot.ExitCode)
	}
	if hosts := b.Summary.ListenHosts(); len(hosts) > 0 {
		text += " on " + FirstFew(hosts, len(hosts))
	}
	return text
}

func lack(b *view.Boot) string {
	if len(b.Summary.Missing) == 0 {
		return "has lost the process that registered its spec"
	}
	text := fmt.Sprintf("lacks %d of its ranks: %s", b.MissingCount, FirstFew(b.Summary.Missing, b.MissingCount))
	// The boot's own last hosts say more than an earlier boot's, which may have run elsewhere.
	left := hostsLeft(b, b.Record.Boot.Hosts)
	if len(left) == 0 && len(b.Record.Past) > 0 && len(hostsLeft(b, b.Record.Past[0].Hosts)) < len(b.Record.Past[0].Hosts) {
		left = hostsLeft(b, b.Record.Past[0].Hosts)
	}
	if len(left) > 0 {
		text += ". It had ranks on " + FirstFew(left, len(left)) + ", and has none there now"
	}
	return text
}

// hostsLeft returns those of the hosts on which the boot has no rank.
func hostsLeft(b *view.Boot, hosts []string) []string {
	return slices.DeleteFunc(slices.Clone(hosts), func(host string) bool { return view.HasSorted(b.Hosts, host) })
}

// loops reports whether the engine keeps dying, and when it last did.
func loops(b *view.Boot, now time.Time) (last time.Time, looping bool) {
	var deaths []time.Time
	if b.Summary.State == engine.Down {
		deaths = append(deaths, b.DownAt)
	}
	for i := range b.Record.Past {
		if past := &b.Record.Past[i]; died(past.Reason) && now.Sub(past.EndedAt) <= loopWindow {
			deaths = append(deaths, past.EndedAt)
		}
	}
	if len(deaths) < loopDeaths {
		return last, false
	}
	last = slices.MaxFunc(deaths, time.Time.Compare)
	return last, now.Sub(last) <= recently
}
