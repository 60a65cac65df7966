package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
)

func statusCommand() *cobra.Command {
	return operatorCommand(&cobra.Command{
		Use:   "status",
		Short: "Show the health of the registry and its etcd",
		Long: `Show one replica's account of itself and of etcd. The exit status is 1 if etcd has
no quorum or has raised an alarm.`,
		Example: `  kvregistry status
  kvregistry status --server https://registry-1.example:7600 -o json`,
		Args: arguments(0, 0),
	}, func(ctx context.Context, op *operator) error {
		status, err := op.Client.Status(ctx)
		// The status has its own lines for staleness, so it needs no caveat.
		if err := show(op, status, client.Freshness{Settled: true}, err, op.Printer.Status); err != nil {
			return err
		}
		if !status.Etcd.Quorum || len(status.Etcd.Alarms) > 0 {
			return exitWith(1, nil)
		}
		return nil
	})
}
