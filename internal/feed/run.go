package feed

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// Options configure Run.
type Options struct {
	Config
	// Interval is how often the router is checked when nothing changes, and so how soon a restarted one is refilled.
	Interval time.Duration
	Probe    ProbeOptions
	Report   ReportOptions
	Metrics  *Metrics
	Log      *slog.Logger
}

type loop struct {
	Options
	router  Router
	source  *source
	prober  *prober
	sender  *sender
	journal journal
	memory  Memory

	observer *observer
	reporter *reporter
}

// Run feeds the router until ctx ends, and then leaves it as it is. It fails only
// if the registry refuses the token before the first snapshot.
func Run(ctx context.Context, c *client.Client, router Router, o Options) error {
	changed := make(chan struct{}, 1)
	wake := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	if n, ok := router.(Notifier); ok {
		n.Notify(wake)
	}
	if _, ok := router.(Index); ok {
		o.Pairing, o.Verify, o.Report.Kind = Hold, false, ""
	}
	ctx, cancel := context.WithCancel(ctx)
	l := &loop{Options: o, router: router, prober: newProber(o.Probe, wake), journal: journal{log: o.Log}}
	l.sender = newSender(o.Probe.APIKey, wake)
	l.source = startSource(ctx, c, o.Interval, wake, o.Metrics.setRegistry)
	defer router.Close()
	defer l.source.close()
	defer l.prober.running.Wait()
	defer l.sender.running.Wait()
	defer cancel()
	defer l.startReporting(ctx, c)()
	for {
		if err := l.source.refusal(); err != nil {
			return err
		}
		o.Metrics.startStep()
		recheck, problems := l.step(ctx)
		if ctx.Err() != nil {
			return nil
		}
		o.Metrics.endStep(l.journal.problems(problems))
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-time.After(min(cmp.Or(recheck, o.Interval), o.Interval)):
		}
	}
}

func (l *loop) step(ctx context.Context) (recheck time.Duration, problems []string) {
	listing, err := l.router.List(ctx)
	if err != nil {
		l.reporter.latest.Store(new(l.observer.unreadable(err.Error())))
		return 0, []string{err.Error()}
	}
	table, tableErr := l.source.read(ctx)
	if index, ok := l.router.(Index); ok {
		table = l.forIndex(table)
		listing.Workers = index.Recognize(table)
	}
	selected := slices.DeleteFunc(slices.Clone(table.Engines), func(e *engine.Summary) bool {
		return e.Endpoint == "" || !l.selectsButForRole(&e.Spec)
	})
	in := Input{
		Config: l.Config, Table: table, Router: listing,
		Refused: l.router.Check(ctx, selected), Probes: l.prober.results(), Results: l.sender.results(), Now: time.Now(),
	}
	d, memory := Decide(in, l.memory)
	l.memory = memory
	l.source.listDown.Store(d.ListDown)
	l.prober.follow(ctx, d.Probe)
	l.sender.follow(ctx, d.Send)
	l.Metrics.setWorkers(d.Report)
	problems = l.journal.decision(d)
	refusals := l.router.Apply(ctx, d.Changes)
	l.reporter.latest.Store(new(l.observer.step(in, d, memory, refusals)))
	for _, err := range append(refusals, tableErr) {
		if err != nil {
			problems = append(problems, err.Error())
		}
	}
	if len(d.Add)+len(d.Relabel)+len(d.Remove) > 0 && !listing.Atomic {
		return min(cmp.Or(d.Recheck, busyInterval), busyInterval), problems
	}
	return d.Recheck, problems
}
