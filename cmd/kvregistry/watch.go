package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

func watchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch",
		Short: "Follow engines as a router sees them",
		Long: `Print the engines that are up, and then each change, until interrupted. The watch
reconnects by itself, and says so on standard error.`,
		Example: `  kvregistry watch
  kvregistry watch --role prefill -o json`,
		Args: arguments(0, 0),
	}
	readFilter := addSelectorFlags(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		filter, err := readFilter()
		if err != nil {
			return err
		}
		// A list fails at once on a wrong address or token, where a table would keep trying.
		if _, _, err := op.Cached().List(ctx, client.ListQuery{Filter: filter}); err != nil {
			return err
		}
		ctx, stop := untilInterrupted(ctx)
		defer stop()
		write := op.Change
		if op.format == "json" {
			write = op.ChangeJSON
		}
		table := op.NewTable(client.TableOptions{Filter: filter, OnStatus: op.WatchStatus, OnChange: func(s engine.Summary) {
			write(s)
			if op.Failed() != nil {
				stop()
			}
		}})
		defer table.Close()
		<-ctx.Done()
		return nil
	})
}
