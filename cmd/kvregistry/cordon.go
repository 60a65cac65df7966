package main

import (
	"context"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func cordonCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cordon HOST...",
		Short: "Take every engine on a host out of routing, now and later",
		Long: `Take every engine on a host out of routing until uncordon, under whatever name it starts.
An engine that moves to another host is routed to again. Give the name of an agent's node or any of
its addresses. Names are not resolved.

With --wait, cordon fails if it knows no engine on a host, or if one of another namespace still
runs there.

Before the last ready prefill or decode engine of a model and revision goes, or the last that
pairs, cordon warns, and asks if it has a terminal. Without one, it stops there unless
--yes is given.`,
		Example: `  kvregistry cordon 192.0.2.10 --reason "new driver"
  kvregistry cordon node-3 node-4 --dry-run`,
		Args: arguments(1, math.MaxInt),
	}
	var req engine.CordonRequest
	cmd.Flags().StringVar(&req.Reason, "reason", "", "`text` to show with the host's engines")
	yes := cmd.Flags().BoolP("yes", "y", false, "go on after the warning")
	dryRun := cmd.Flags().Bool("dry-run", false, "list the engines, and change nothing")
	awaitIdle := addWaitFlags(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		hosts, fleet, affected, err := onHosts(ctx, op)
		if err != nil {
			return err
		}
		for _, host := range hosts {
			if !slices.ContainsFunc(affected, func(s engine.Summary) bool { return slices.Contains(s.AllHosts(), host) }) {
				op.Remark("warning: no engine runs on %s now; `kvregistry describe` shows how an engine spells its hosts", host)
			}
		}
		if *dryRun {
			op.Gaps(operate.Gaps(fleet, affected))
			op.wouldChange(affected, "drain")
			return nil
		}
		if err := op.confirmGaps(operate.Gaps(fleet, affected), *yes, false, "Cordon anyway?", "nothing was cordoned"); err != nil {
			return err
		}
		affected, err = changeHosts(ctx, op, hosts, "is cordoned", func(host string) error {
			_, err := op.Cordon(ctx, host, req)
			return err
		})
		if err != nil {
			return err
		}
		return awaitIdle(ctx, op, affected, hosts...)
	})
}

func uncordonCommand() *cobra.Command {
	return operatorCommand(&cobra.Command{
		Use:     "uncordon HOST...",
		Short:   "Let a host's engines be routed to again",
		Example: `  kvregistry uncordon 192.0.2.10`,
		Args:    arguments(1, math.MaxInt),
	}, func(ctx context.Context, op *operator) error {
		hosts, _, _, err := onHosts(ctx, op)
		if err != nil {
			return err
		}
		list, _, err := op.Client.Cordons(ctx)
		if err != nil {
			return err
		}
		for _, host := range hosts {
			if !slices.ContainsFunc(list.Cordons, func(c engine.Cordon) bool { return c.Host == host }) {
				op.Remark("warning: %s had no cordon; `kvregistry cordons` lists those that have", host)
			}
		}
		_, err = changeHosts(ctx, op, hosts, "has no cordon", func(host string) error { return op.Uncordon(ctx, host) })
		return err
	})
}

func cordonsCommand() *cobra.Command {
	return operatorCommand(&cobra.Command{
		Use:     "cordons",
		Short:   "List the cordoned hosts",
		Example: `  kvregistry cordons -o json`,
		Args:    arguments(0, 0),
	}, func(ctx context.Context, op *operator) error {
		list, freshness, err := op.Client.Cordons(ctx)
		return show(op, list, freshness, err, op.Printer.Cordons)
	})
}

// onHosts reads the arguments as hosts. It returns them with all live engines, and with those that run on them.
func onHosts(ctx context.Context, op *operator) (hosts []string, fleet, affected []engine.Summary, err error) {
	for _, arg := range op.args {
		host, err := engine.ParseHost("the host", arg)
		if err != nil {
			return nil, nil, nil, usageError(op.cmd, err)
		}
		hosts = append(hosts, host)
	}
	list, _, err := op.List(ctx, client.ListQuery{})
	if err != nil {
		return nil, nil, nil, err
	}
	for _, s := range list.Engines {
		if slices.ContainsFunc(s.AllHosts(), func(host string) bool { return slices.Contains(hosts, host) }) {
			affected = append(affected, s)
		}
	}
	return hosts, list.Engines, affected, nil
}

// changeHosts changes each host, and then shows and returns their engines.
func changeHosts(ctx context.Context, op *operator, hosts []string, outcome string, change func(string) error) ([]engine.Summary, error) {
	for _, host := range hosts {
		if err := change(host); err != nil {
			return nil, err
		}
		if op.format != "json" {
			op.Line("%s %s", host, outcome)
		}
	}
	_, _, affected, err := onHosts(ctx, op)
	if err == nil {
		op.changed(affected)
	}
	return affected, err
}
