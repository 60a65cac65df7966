package main

import (
	"context"
	"fmt"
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
there is no answer, or no engine to look at.`,
		Example: `  kvregistry doctor
  kvregistry doctor -A
  kvregistry doctor -n team-a -o json`,
		Args: arguments(0, 0),
	}
	all := cmd.Flags().Bool("all", false, "list every finding, and not only ten of a kind")
	addAllNamespacesFlag(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		found, err := examine(ctx, op, *all)
		if err != nil {
			return exitWith(2, err)
		}
		if console.Endangered(found) {
			return exitWith(1, nil)
		}
		return nil
	})
}

// examine writes the findings. It fails for a namespace that holds nothing, so that a mistyped one does not pass for healthy.
func examine(ctx context.Context, op *operator, all bool) (*engine.Findings, error) {
	scope, err := op.scope(ctx)
	if err != nil {
		return nil, err
	}
	found, freshness, err := findingsIn(ctx, scope)
	if err != nil {
		return nil, err
	}
	known, _, err := op.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	write := func(found *engine.Findings) { op.Printer.Findings(op.Namespace(), found, all) }
	if slices.ContainsFunc(known.Namespaces, func(n engine.Namespace) bool { return op.AllNamespaces || n.Name == op.Namespace() }) ||
		slices.ContainsFunc(found.Findings, func(f engine.Finding) bool { return f.Namespace != "" }) {
		return found, show(op, found, freshness, nil, write)
	}
	if console.Endangered(found) { // The registry's own trouble may be why there is no engine.
		_ = show(op, found, freshness, nil, write)
	} else {
		op.Caveat(freshness)
	}
	op.OtherNamespaces(op.Namespace(), known)
	return nil, fmt.Errorf("there is no engine in %s", op.where())
}
