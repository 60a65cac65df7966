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
	// Problems are logged when they first appear. None of them ends the feed.
	Problems []error
}

// Options configure Run.
type Options struct {
	Filter client.Filter
	// Interval is how often the router is checked when nothing changes, and so
	// how soon a restarted one is refilled.
	Interval time.Duration
	Log      *slog.Logger
}

const (
	busyInterval = 100 * time.Millisecond
	listTimeout  = 2 * time.Second
)

type feed struct {
	Options
	client  *client.Client
	table   *client.Table
	router  Router
	groups  grouping
	adopted adoptedTargets
	// everSettled means that the table has been settled at least once, so adopted is no longer needed.
	everSettled bool
	reported    map[string]bool
}

// Run feeds the router until ctx ends, and then leaves it as it is. It fails only
// if the registry refuses the filter or the token before the first snapshot.
func Run(ctx context.Context, c *client.Client, router Router, o Options) error {
	defer router.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changed := make(chan struct{}, 1)
	wake := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	f := &feed{Options: o, client: c, router: router}
	f.table = c.NewTable(client.TableOptions{
		Filter:   o.Filter,
		OnChange: func(engine.Summary) { wake() },
		OnStatus: func(client.TableStatus) { wake() },
	})
	defer f.table.Close()
	for {
		if err := refusal(f.table.Status()); err != nil {
			return err
		}
		progress := f.step(ctx)
		if ctx.Err() == nil {
			f.report(progress.Problems)
		}
		pause := o.Interval
		if progress.Busy {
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
	live, status := f.table.Engines()
	f.everSettled = f.everSettled || status.Settled
	var problems []error
	if !f.everSettled && f.adopted == nil {
		left, err := f.router.Recall(ctx)
		if err != nil {
			return Progress{Problems: []error{err}}
		}
		f.adopted = adopt(left)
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
	var targets []Target
	for _, key := range slices.Sorted(maps.Keys(wanted)) {
		targets = append(targets, wanted[key])
	}
	progress := f.router.Sync(ctx, targets)
	progress.Problems = append(progress.Problems, problems...)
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
