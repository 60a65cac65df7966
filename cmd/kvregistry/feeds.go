package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

func feedsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "feeds",
		Short: "Show what each router holds, and what its feed leaves out",
		Long: `List the feeds that report, each with its router, the workers that get requests, and the
engines that are held, refused, failed or stuck, with the reasons.

A feed that has died stays as lost until another feeds its router, or for a week. If the
router is gone too, --forget removes the feed. That needs an admin token.`,
		Example: `  kvregistry feeds
  kvregistry feeds -A -o json
  kvregistry feeds --forget 1f0c9e7d42c1d2a7`,
		Args: arguments(0, 0),
	}
	forget := cmd.Flags().String("forget", "", "remove the lost feed with this `id`, which ends its finding")
	addAllNamespacesFlag(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		if cmd.Flag("forget").Changed {
			return forgetFeed(ctx, op, *forget)
		}
		scope, err := op.scope(ctx)
		if err != nil {
			return err
		}
		read := func(c *client.Client) (*engine.Feeds, client.Freshness, error) { return c.Feeds(ctx) }
		feeds, freshness, err := gather(scope, read, func(all, next *engine.Feeds) { all.Feeds = append(all.Feeds, next.Feeds...) })
		return show(op, feeds, freshness, err, func(feeds *engine.Feeds) { op.Printer.Feeds(op.Namespace(), feeds) })
	})
}

func forgetFeed(ctx context.Context, op *operator, id string) error {
	if op.AllNamespaces {
		return usageError(op.cmd, errors.New("--forget works in one namespace: give -n in place of -A"))
	}
	if err := engine.CheckFeedID(id); err != nil {
		return usageError(op.cmd, err)
	}
	if err := op.ForgetFeed(ctx, id); err != nil {
		return err
	}
	op.Remark("Feed %s is forgotten. If it still runs, it will report again.", id)
	return nil
}
