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
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const followInterval = 500 * time.Millisecond

func eventsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Say what happened: starts, ends, drains, cordons and evictions",
		Long: `List what happened in the namespace, the oldest first, in your time zone.

A time is how long ago (90m, 2d), the latest such clock time (03:00), today or yesterday,
a date (2026-01-31, or "2026-01-31 03:00"), or RFC 3339.`,
		Example: `  kvregistry events --since 1h
  kvregistry events --since 22:00 --until 06:00 --kind ended,evicted
  kvregistry events --host 192.0.2.10 --follow`,
		Args: arguments(0, 0),
	}
	readQuery := addEventFlags(cmd)
	follow := cmd.Flags().BoolP("follow", "f", false, "go on with new events until interrupted")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		q, err := readQuery()
		if err == nil && *follow && !q.Until.IsZero() {
			err = errors.New("give --follow or --until, and not both")
		}
		if err != nil {
			return usageError(cmd, err)
		}
		written, err := writeEvents(ctx, op, &q, true)
		if err == nil && *follow {
			return followEvents(ctx, op, &q)
		}
		if err == nil && written == 0 {
			op.Remark("No event matches in namespace %s.", op.Namespace())
		}
		return err
	})
}

func addEventFlags(cmd *cobra.Command) func() (client.FleetEventQuery, error) {
	var q client.FleetEventQuery
	since := cmd.Flags().String("since", "", "only events from this `time` on")
	until := cmd.Flags().String("until", "", "only events before this `time`")
	cmd.Flags().StringVar(&q.Engine, "engine", "", "only the engine of this `name`")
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

// writeEvents writes every page that there is now, and moves the query's cursor past them.
func writeEvents(ctx context.Context, op *operator, q *client.FleetEventQuery, withCaveats bool) (written int, err error) {
	write := op.FleetEvent
	if op.format == "json" {
		write = op.FleetEventJSON
	}
	for more := true; more && op.Failed() == nil; withCaveats = false {
		page, freshness, err := op.FleetEvents(ctx, *q)
		if err != nil {
			return written, err
		}
		if withCaveats {
			op.Caveat(freshness)
			op.EventsBegin(q.Since, page.KeptSince)
		}
		for _, event := range page.Events {
			write(event)
		}
		written, q.Cursor, more = written+len(page.Events), page.Cursor, page.More
	}
	return written, nil
}

// followEvents outlasts an outage, and misses nothing that is stored meanwhile.
func followEvents(ctx context.Context, op *operator, q *client.FleetEventQuery) error {
	ctx, stop := untilInterrupted(ctx)
	defer stop()
	for away := false; op.Failed() == nil && retry.Sleep(ctx, followInterval); {
		_, err := writeEvents(ctx, op, q, false)
		switch code := engine.CodeOf(err); {
		case ctx.Err() != nil:
		case err != nil && code != engine.CodeUnavailable && code != engine.CodeRateLimited:
			return err
		case err != nil && !away:
			op.Remark("disconnected, retrying: %v", err)
		case err == nil && away:
			op.Remark("connected again")
		}
		away = err != nil
	}
	return nil
}
