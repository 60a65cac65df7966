package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
)

func getCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get NAME",
		Short: "Show an engine's summary, or its workers",
		Example: `  kvregistry get prefill-0
  kvregistry get prefill-0 --workers -o json
  kvregistry get prefill-0 --workers --wait 30s`,
		Args: arguments(1, 1),
	}
	var q client.LookupQuery
	workers := cmd.Flags().Bool("workers", false, "look up the workers, with their KV addresses")
	cmd.Flags().DurationVar(&q.Wait, "wait", 0, "with --workers, wait up to 60s for every rank")
	cmd.Flags().StringVar(&q.BootID, "boot-id", "", "with --workers, fail unless this `uuid` is the current boot")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		q.Name = op.args[0]
		if *workers {
			lookup, freshness, err := op.Lookup(ctx, q)
			return show(op, lookup, freshness, err, op.Workers)
		}
		if q.Conditions != (client.Conditions{}) {
			return usageError(cmd, errors.New("--wait and --boot-id need --workers"))
		}
		summary, freshness, err := op.Get(ctx, q.Name)
		return show(op, summary, freshness, err, op.Engine)
	})
}
