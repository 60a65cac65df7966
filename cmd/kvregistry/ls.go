package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func lsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ls",
		Short: "List engines",
		Example: `  kvregistry ls
  kvregistry ls -A --state all -o wide
  kvregistry ls --role decode --label zone=a
  kvregistry ls --pairs-with prefill-0 -o name`,
		Args: arguments(0, 0),
	}
	var q client.ListQuery
	readFilter := addSelectorFlags(cmd)
	states := []string{"all"}
	for _, s := range engine.States() {
		states = append(states, string(s))
	}
	state := addEnumFlag(cmd, "state", "", "", "only this state (default all but down)", states...)
	cmd.Flags().StringVar(&q.Host, "host", "", "only engines on this `host`")
	cmd.Flags().StringVar(&q.EngineID, "engine-id", "", "only the engine with this `id`")
	cmd.Flags().StringVar(&q.PairsWith, "pairs-with", "", "only ready engines that can pair with this `engine`")
	addAllNamespacesFlag(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) (err error) {
		q.Filter, err = readFilter()
		if err != nil {
			return err
		}
		q.State = engine.State(state.value)
		if op.AllNamespaces && q.PairsWith != "" {
			return usageError(cmd, errors.New("engines pair within a namespace: give --pairs-with with -n, and not with -A"))
		}
		scope, err := op.scope(ctx)
		if err != nil {
			return err
		}
		list, freshness, err := listIn(ctx, scope, q)
		return show(op, list, freshness, err, func(list *engine.List) {
			switch {
			case op.format == "name":
				for _, s := range list.Engines {
					op.Line("%s", op.Name(s.Namespace, s.Name))
				}
			case len(list.Engines) > 0:
				listMarked(ctx, op, scope, list.Engines)
				for _, c := range scope {
					warnOfConflicts(ctx, op, c, inNamespace(c, list.Engines))
				}
			default:
				others, _, _ := op.Namespaces(ctx) // Only a hint depends on it.
				op.NoEngines(op.Namespace(), others)
			}
		})
	}, "wide", "name")
}

// listMarked writes the table, in which an engine that has a finding is marked.
func listMarked(ctx context.Context, op *operator, scope []*client.Client, listed []engine.Summary) {
	found, _, err := findingsIn(ctx, scope)
	if err != nil {
		op.Remark("warning: could not look for findings: %v", err)
		found = new(engine.Findings)
	}
	mark := console.Marks(found)
	op.Engines(listed, mark, op.format == "wide")
	if slices.ContainsFunc(listed, func(s engine.Summary) bool { return mark(&s) != "" }) {
		op.Remark("`kvregistry doctor` explains what is marked with !")
	}
}

// warnOfConflicts looks beyond the listed engines, since a filter may hide the other claimant.
func warnOfConflicts(ctx context.Context, op *operator, c *client.Client, listed []engine.Summary) {
	if len(listed) == 0 {
		return
	}
	names := make([]string, len(listed))
	for i := range listed {
		names[i] = listed[i].Name
	}
	conflicts, err := operate.Conflicts(ctx, c, names...)
	if err != nil {
		op.Remark("warning: could not look for conflicts: %v", err)
	}
	for _, conflict := range conflicts {
		for i, name := range conflict.Engines {
			conflict.Engines[i] = op.Name(c.Namespace(), name)
		}
	}
	op.Conflicts(conflicts)
}
