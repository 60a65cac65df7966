package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const followInterval = 500 * time.Millisecond

func eventsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Say what happened: starts, ends, readiness, drains, cordons and outages",
		Long: `List what happened in the namespace, the oldest first, in your time zone.

A time is how long ago (90m, 2d), the latest such clock time (03:00), today or yesterday,
a date (2026-01-31, or "2026-01-31 03:00"), or RFC 3339.`,
		Example: `  kvregistry events --since 1h
  kvregistry events --since 22:00 --until 06:00 --kind unready,ended,outage
  kvregistry events -A --host 192.0.2.10 --follow`,
		Args: arguments(0, 0),
	}
	readQuery := addEventFlags(cmd)
	follow := cmd.Flags().BoolP("follow", "f", false, "go on with new events until interrupted")
	addAllNamespacesFlag(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		q, err := readQuery()
		if err == nil && *follow && !q.Until.IsZero() {
			err = errors.New("give --follow or --until, and not both")
		}
		if err != nil {
			return usageError(cmd, err)
		}
		log := &eventLog{operator: op, query: q, cursors: map[string]string{}, outages: map[int64]bool{}}
		written, err := log.writeNew(ctx, true)
		if err == nil && *follow {
			return log.follow(ctx)
		}
		if err == nil && written == 0 {
			op.Remark("No event matches in %s.", op.where())
		}
		return err
	})
}

func addEventFlags(cmd *cobra.Command) func() (client.FleetEventQuery, error) {
	var q client.FleetEventQuery
	since := cmd.Flags().String("since", "", "only events from this `time` on")
	until := cmd.Flags().String("until", "", "only events before this `time`")
	cmd.Flags().StringVar(&q.Engine, "engine", "", "only the engine of this `name`, and the cordons of its hosts")
	cmd.Flags().StringVar(&q.Host, "host", "", "only engines and cordons on this `host`")
	known := strings.ReplaceAll(strings.Trim(fmt.Sprint(engine.FleetEventKinds()), "[]"), " ", ", ")
	kinds := cmd.Flags().StringSlice("kind", nil, "only these `kinds`, with commas: "+known)

	return func() (_ client.FleetEventQuery, err error) {
		now := time.Now()
		for _, name := range []string{"since", "until", "engine", "host"} {
			if flag := cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
				return q, fmt.Errorf("--%s cannot be empty", name)
			}
		}
		for _, name := range *kinds {
			kind := engine.FleetEventKind(strings.ToLower(strings.TrimSpace(name)))
			if !slices.Contains(engine.FleetEventKinds(), kind) {
				return q, fmt.Errorf("--kind has %q: want some of %s", name, known)
			}
			q.Kinds = append(q.Kinds, kind)
		}
		q.Since, q.Until, err = operate.ParsePeriod(*since, *until, now)
		return q, err
	}
}

// eventLog writes the events of the command's namespaces, each once.
type eventLog struct {
	*operator
	query client.FleetEventQuery
	// cursors are by namespace.
	cursors map[string]string
	// outages has the times of those that were written, since every namespace lists them.
	outages map[int64]bool
}

// writeNew writes the events that have been stored since the last call. Those of several namespaces are in the order of their times.
func (l *eventLog) writeNew(ctx context.Context, withCaveats bool) (written int, err error) {
	scope, err := l.scope(ctx)
	var events []console.NamespacedEvent
	for i := 0; i < len(scope) && err == nil; i++ {
		c := scope[i]
		for more, first := true, withCaveats; more; first = false {
			l.query.Cursor = l.cursors[c.Namespace()]
			page, freshness, failure := c.FleetEvents(ctx, l.query)
			if failure != nil {
				err = failure
				break
			}
			if first && i == 0 {
				l.Caveat(freshness)
				l.EventsHorizon(page)
			}
			if first {
				l.MissingEvents(c.Namespace(), l.query.Since, page)
			}
			events, l.cursors[c.Namespace()], more = append(events, l.unseen(c.Namespace(), page.Events)...), page.Cursor, page.More
		}
	}
	if len(scope) > 1 {
		slices.SortStableFunc(events, func(a, b console.NamespacedEvent) int { return a.At.Compare(b.At) })
	}
	write := l.FleetEvent
	if l.format == "json" {
		write = l.FleetEventJSON
	}
	for _, event := range events {
		write(event)
	}
	return len(events), err
}

func (l *eventLog) unseen(namespace string, events []engine.FleetEvent) (unseen []console.NamespacedEvent) {
	for _, event := range events {
		if event.Kind != engine.KindOutage {
			unseen = append(unseen, console.NamespacedEvent{FleetEvent: event, Namespace: namespace})
		} else if !l.outages[event.At.UnixMilli()] {
			unseen, l.outages[event.At.UnixMilli()] = append(unseen, console.NamespacedEvent{FleetEvent: event}), true
		}
	}
	return unseen
}

// follow outlasts an outage, and misses nothing that is stored meanwhile.
func (l *eventLog) follow(ctx context.Context) error {
	ctx, stop := untilInterrupted(ctx)
	defer stop()
	for away := false; l.Failed() == nil && retry.Sleep(ctx, followInterval); {
		_, err := l.writeNew(ctx, false)
		switch code := engine.CodeOf(err); {
		case ctx.Err() != nil:
		case err != nil && code != engine.CodeUnavailable && code != engine.CodeRateLimited:
			return err
		case err != nil && !away:
			l.Remark("disconnected, retrying: %v", err)
		case err == nil && away:
			l.Remark("connected again")
		}
		away = err != nil
	}
	return nil
}
