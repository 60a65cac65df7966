package main

import (
	"context"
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
  kvregistry ls --state all -o wide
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
	state := addChoiceFlag(cmd, "state", "", "", "only this state (default all but down)", states...)
	cmd.Flags().StringVar(&q.Host, "host", "", "only engines on this `host`")
	cmd.Flags().StringVar(&q.EngineID, "engine-id", "", "only the engine with this `id`")
	cmd.Flags().StringVar(&q.PairsWith, "pairs-with", "", "only ready engines that can pair with this `engine`")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) (err error) {
		q.Filter, err = readFilter()
		if err != nil {
			return err
		}
		q.State = engine.State(state.value)
		list, freshness, err := op.List(ctx, q)
		return show(op, list, freshness, err, func(list *engine.List) {
			switch {
			case op.format == "name":
				for _, s := range list.Engines {
					op.Line("%s", s.Name)
				}
			case len(list.Engines) > 0:
				listMarked(ctx, op, list.Engines)
				warnOfConflicts(ctx, op, list.Engines)
			default:
				others, _, _ := op.Namespaces(ctx) // Only a hint depends on it.
				op.NoEngines(op.Namespace(), others)
			}
		})
	}, "wide", "name")
}

// listMarked writes the table, in which an engine that has a finding is marked.
func listMarked(ctx context.Context, op *operator, listed []engine.Summary) {
	var marks map[string]string
	if found, _, err := op.Client.Findings(ctx); err != nil {
		op.Remark("warning: could not look for findings: %v", err)
	} else {
		marks = console.Marks(found)
	}
	op.Engines(listed, marks, op.format == "wide")
	if slices.ContainsFunc(listed, func(s engine.Summary) bool { return marks[s.Name] != "" }) {
		op.Remark("`kvregistry doctor` explains what is marked with !")
	}
}

// warnOfConflicts looks beyond the listed engines, since a filter may hide the other claimant.
func warnOfConflicts(ctx context.Context, op *operator, listed []engine.Summary) {
	names := make([]string, len(listed))
	for i := range listed {
		names[i] = listed[i].Name
	}
	conflicts, err := operate.Conflicts(ctx, op.Client, names...)
	if err != nil {
		op.Remark("warning: could not look for conflicts: %v", err)
	}
	op.Conflicts(conflicts)
}
