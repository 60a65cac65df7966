package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/console"
)

func doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Say what is wrong now, and what to do about it",
		Long: `List what is wrong in the namespace now, the gravest and newest first, with the way out.

The exit status is 0 if all is well, 1 if anything stops or endangers serving, and 2 if
there is no answer.`,
		Example: `  kvregistry doctor
  kvregistry doctor -n team-a -o json`,
		Args: arguments(0, 0),
	}
	all := cmd.Flags().Bool("all", false, "list every finding, and not only ten of a kind")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		found, freshness, err := op.Client.Findings(ctx)
		err = show(op, found, freshness, err, func(found *engine.Findings) {
			op.Printer.Findings(op.Namespace(), found, *all)
			remarkIfEmpty(ctx, op)
		})
		if err != nil {
			return exitWith(2, err)
		}
		if console.Endangered(found) {
			return exitWith(1, nil)
		}
		return nil
	})
}

// remarkIfEmpty keeps a mistyped namespace from passing for a healthy one.
func remarkIfEmpty(ctx context.Context, op *operator) {
	known, _, err := op.Namespaces(ctx)
	if err == nil && !slices.ContainsFunc(known.Namespaces, func(n engine.Namespace) bool { return n.Name == op.Namespace() }) {
		op.NoEngines(op.Namespace(), known)
	}
}
