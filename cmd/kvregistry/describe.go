package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func describeCommand() *cobra.Command {
	return operatorCommand(&cobra.Command{
		Use:   "describe NAME",
		Short: "Show an engine's ranks, leases and earlier boots",
		Example: `  kvregistry describe prefill-0
  kvregistry describe prefill-0 -o json`,
		Args: arguments(1, 1),
	}, func(ctx context.Context, op *operator) error {
		description, freshness, err := operate.Describe(ctx, op.Client, op.args[0])
		return show(op, description, freshness, err, op.Description)
	})
}
