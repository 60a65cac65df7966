// Package routers keeps the workers of a stock router equal to the ready engines.
package routers

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// A Router is something that a feed can fill. Its methods are never called concurrently.
type Router interface {
	// Inspect reads the router. It comes first in each step.
	Inspect(ctx context.Context, scope *Scope) (Contents, error)
	// Recall returns the workers that a feed of the same owner has left there.
	Recall(ctx context.Context) ([]Target, error)
	// Sync takes one step towards having exactly these workers of its own.
	Sync(ctx context.Context, targets []Target) Progress
	// Close waits for what Sync has left running, which ends with its ctx.
	Close()
}

// Progress is the outcome of one Sync.
type Progress struct {
	// Busy asks for another Sync soon, as the router is still working on a change.
	Busy bool
	// Urgent asks for it at once, as requests are refused meanwhile.
	Urgent bool
	// Problems are logged when they first appear. None of them ends the feed.
	Problems []error
}

// Options configure Run.
type Options struct {
	Filter client.Filter
	// SharedOwner says that feeds with other filters may have the same owner.
	SharedOwner bool
	Pairing     Pairing
	// Interval is how often the router is checked when nothing changes, and so
	// how soon a restarted one is refilled.
	Interval time.Duration
	// Probe keeps a worker whose leases have lapsed for as long as it answers. With nil,
	// such a worker is removed, and no engine is ever dialed.
	Probe *ProbeOptions
	// Metrics may be nil.
	Metrics *Metrics
	Log     *slog.Logger
}

const (
	urgentInterval = time.Millisecond
	busyInterval   = 100 * time.Millisecond
	listTimeout    = 2 * time.Second
)

type feed struct {
	Options
	client *client.Client
	table  *client.Table
	// whole has the engines that the filter leaves out too, as the router may pair them with ours.
	whole   *client.Table
	router  Router
	pairer  *pairer
	groups  grouping
	adopted adoptedTargets
	keeper  *keeper
	// everSettled means that the table has been settled at least once, so adopted is no longer needed.
	everSettled bool
	reported    map[string]bool
}

// Run feeds the router until ctx ends, and then leaves it as it is. It fails only
// if the registry refuses the filter or the token before the first snapshot.
func Run(ctx context.Context, c *client.Client, router Router, o Options) error {
	defer router.Close()
	changed := make(chan struct{}, 1)
	wake := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	if o.Metrics == nil {
		o.Metrics = NewMetrics()
	}
	o.Metrics.countFailedCalls(router)
	f := &feed{Options: o, client: c, router: router, keeper: newKeeper(c, o.Probe, o.Log, wake)}
	defer f.keeper.wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	f.table = c.NewTable(client.TableOptions{
		Filter: o.Filter,
		OnChange: func(s engine.Summary) {
			f.keeper.observe(s)
			wake()
		},
		OnStatus: func(s client.TableStatus) {
			o.Metrics.setRegistry(s)
			wake()
		},
	})
	defer f.table.Close()
	f.whole = f.table
	if filters(o.Filter) {
		f.whole = c.NewTable(client.TableOptions{OnChange: func(engine.Summary) { wake() }, OnStatus: func(client.TableStatus) { wake() }})
		defer f.whole.Close()
	}
	f.pairer = &pairer{mode: o.Pairing, scope: newScope(o.Filter, o.SharedOwner), log: o.Log}
	for {
		if err := refusal(f.table.Status()); err != nil {
			return err
		}
		o.Metrics.startStep()
		progress := f.step(ctx)
		if ctx.Err() == nil {
			f.report(progress.Problems)
		}
		o.Metrics.endStep(len(f.reported))
		pause := o.Interval
		if progress.Urgent {
			pause = min(pause, urgentInterval)
		} else if progress.Busy {
			pause = min(pause, busyInterval)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-time.After(pause):
		}
	}
}

func refusal(s client.TableStatus) error {
	code := engine.CodeOf(s.Err)
	if !s.Synced && (code == engine.CodeInvalid || code == engine.CodeUnauthenticated || code == engine.CodeForbidden) {
		return s.Err
	}
	return nil
}

func (f *feed) step(ctx context.Context) Progress {
	namespace, wholeStatus := f.whole.Engines()
	f.pairer.scope.update(namespace)
	contents, err := f.router.Inspect(ctx, f.pairer.scope)
	if err != nil {
		return Progress{Problems: []error{err}}
	}
	objections := f.keeper.takeObjections()
	live, status := f.table.Engines()
	if status.Synced && !wholeStatus.Synced {
		return Progress{Busy: true}
	}
	f.everSettled = f.everSettled || status.Settled
	var problems []error
	if f.adopted == nil {
		left, err := f.router.Recall(ctx)
		if err != nil {
			return Progress{Problems: []error{err}}
		}
		f.adopted = adopt(left)
		f.keeper.remember(left)
	}
	for _, s := range live {
		if s.Endpoint == "" && s.State == engine.Ready {
			problems = append(problems, fmt.Errorf("engine %s is left out: it has no endpoint", s.Name))
		}
	}
	wanted := f.groups.ready(live)
	if !f.everSettled && len(f.adopted) > 0 {
		if status.Connected {
			f.adopted.prune(wanted, append(f.down(ctx), live...))
		}
		maps.Copy(wanted, f.adopted)
	}
	problems = append(problems, f.keeper.amend(ctx, wanted, append(objections, live...), status.Settled)...)
	chosen := f.pairer.choose(wanted, namespace, contents)
	f.keeper.remember(slices.Concat(chosen.targets, chosen.deferred))
	f.Metrics.setWorkers(workerCounts{fed: len(chosen.targets), held: chosen.held, kept: f.keeper.kept()})
	progress := f.router.Sync(ctx, chosen.targets)
	progress.Busy, progress.Urgent = progress.Busy || chosen.Busy, chosen.Urgent
	progress.Problems = slices.Concat(progress.Problems, problems, chosen.Problems)
	return progress
}

// down lists the down engines, which a table leaves out. On an error it lists none, so no worker is dropped.
func (f *feed) down(ctx context.Context) []engine.Summary {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	list, _, err := f.client.Cached().List(ctx, client.ListQuery{State: engine.Down})
	if err != nil {
		return nil
	}
	return list.Engines
}

func (f *feed) report(problems []error) {
	current := map[string]bool{}
	for _, err := range problems {
		text := err.Error()
		if !f.reported[text] && !current[text] {
			f.Log.Warn(text)
		}
		current[text] = true
	}
	if len(current) == 0 && len(f.reported) > 0 {
		f.Log.Info("the earlier problems are over")
	}
	f.reported = current
}
