package main

import (
	"context"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

func cordonCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cordon HOST...",
		Short: "Take every engine on a host out of routing, now and later",
		Long: `Take every engine on a host out of routing until uncordon, under whatever name it starts.
An engine that moves to another host is routed to again. Give the name of an agent's node or any of
its addresses. Names are not resolved.

With --wait, cordon fails if it knows no engine on a host, or if one of another namespace still
runs there. With -A it cordons the host in every namespace of the token that the registry knows now.

Before the last ready prefill or decode engine of a model and revision goes, or the last that
pairs, cordon warns, and asks if it has a terminal. Without one, it stops there unless
--yes is given.`,
		Example: `  kvregistry cordon 192.0.2.10 --reason "new driver"
  kvregistry cordon -A node-3 node-4 --dry-run`,
		Args: arguments(1, math.MaxInt),
	}
	var req engine.CordonRequest
	cmd.Flags().StringVar(&req.Reason, "reason", "", "`text` to show with the host's engines")
	yes := cmd.Flags().BoolP("yes", "y", false, "go on after the warning")
	dryRun := cmd.Flags().Bool("dry-run", false, "list the engines, and change nothing")
	awaitIdle := addWaitFlags(cmd)
	addAllNamespacesFlag(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		on, err := readHosts(ctx, op)
		if err != nil {
			return err
		}
		all, affected, err := on.engines(ctx)
		if err != nil {
			return err
		}
		for _, host := range on.hosts {
			if !slices.ContainsFunc(affected, func(s engine.Summary) bool { return slices.Contains(s.AllHosts(), host) }) {
				op.Remark("warning: no engine runs on %s now; `kvregistry describe` shows how an engine spells its hosts", host)
			}
		}
		gaps := on.gaps(all, affected)
		if *dryRun {
			op.Gaps(gaps)
			op.wouldChange(affected, "drain")
			return nil
		}
		if err := op.confirmGaps(gaps, *yes, false, "Cordon anyway?", "nothing was cordoned"); err != nil {
			return err
		}
		affected, err = on.change(ctx, "is cordoned", func(c *client.Client, host string) error {
			_, err := c.Cordon(ctx, host, req)
			return err
		})
		if err != nil {
			return err
		}
		return awaitIdle(ctx, op, affected, on.hosts...)
	})
}

func uncordonCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uncordon HOST...",
		Short: "Let a host's engines be routed to again",
		Example: `  kvregistry uncordon 192.0.2.10
  kvregistry uncordon -A node-3 node-4`,
		Args: arguments(1, math.MaxInt),
	}
	addAllNamespacesFlag(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		on, err := readHosts(ctx, op)
		if err != nil {
			return err
		}
		read := func(c *client.Client) (*engine.Cordons, client.Freshness, error) { return c.Cordons(ctx) }
		list, _, err := gather(on.scope, read, func(all, next *engine.Cordons) { all.Cordons = append(all.Cordons, next.Cordons...) })
		if err != nil {
			return err
		}
		for _, host := range on.hosts {
			if !slices.ContainsFunc(list.Cordons, func(c engine.Cordon) bool { return c.Host == host }) {
				op.Remark("warning: %s had no cordon; `kvregistry cordons` lists those that have", host)
			}
		}
		_, err = on.change(ctx, "has no cordon", func(c *client.Client, host string) error { return c.Uncordon(ctx, host) })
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

// hostSet is the hosts that a command has as its arguments, in the namespaces of its scope.
type hostSet struct {
	op    *operator
	scope []*client.Client
	hosts []string
}

func readHosts(ctx context.Context, op *operator) (on hostSet, err error) {
	on.op = op
	for _, arg := range op.args {
		host, err := engine.ParseHost("the host", arg)
		if err != nil {
			return on, usageError(op.cmd, err)
		}
		on.hosts = append(on.hosts, host)
	}
	on.scope, err = op.scope(ctx)
	return on, err
}

// engines returns all live engines, and those that run on the hosts.
func (on hostSet) engines(ctx context.Context) (all, affected []engine.Summary, err error) {
	list, _, err := listIn(ctx, on.scope, client.ListQuery{})
	if err != nil {
		return nil, nil, err
	}
	for _, s := range list.Engines {
		if slices.ContainsFunc(s.AllHosts(), func(host string) bool { return slices.Contains(on.hosts, host) }) {
			affected = append(affected, s)
		}
	}
	return list.Engines, affected, nil
}

// gaps judges each namespace by itself, as no engine stands in for one of another.
func (on hostSet) gaps(all, leaving []engine.Summary) (gaps []fleet.Gap) {
	for _, c := range on.scope {
		for _, gap := range operate.Gaps(inNamespace(c, all), inNamespace(c, leaving)) {
			for i, name := range gap.Leaving {
				gap.Leaving[i] = on.op.Name(c.Namespace(), name)
			}
			gaps = append(gaps, gap)
		}
	}
	return gaps
}

// change changes each host in each namespace, and then shows and returns their engines.
func (on hostSet) change(ctx context.Context, outcome string, apply func(c *client.Client, host string) error) ([]engine.Summary, error) {
	for _, c := range on.scope {
		for _, host := range on.hosts {
			if err := apply(c, host); err != nil {
				return nil, err
			}
			if on.op.format != "json" {
				on.op.Line("%s %s", on.op.Name(c.Namespace(), host), outcome)
			}
		}
	}
	_, affected, err := on.engines(ctx)
	if err == nil {
		on.op.changed(affected)
	}
	return affected, err
}
