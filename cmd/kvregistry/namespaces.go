package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

const allNamespacesFlag = "all-namespaces"

func addAllNamespacesFlag(cmd *cobra.Command) {
	cmd.Flags().BoolP(allNamespacesFlag, "A", false, "in every namespace that the token covers")
}

// wantsAllNamespaces lets -n on the command line win over a variable for -A, and the reverse.
func wantsAllNamespaces(cmd *cobra.Command) (bool, error) {
	all, _ := cmd.Flags().GetBool(allNamespacesFlag) // It is false for a command without the flag.
	switch named := cmd.Flag("namespace").Changed && !fromVariable(cmd, "namespace"); {
	case !all || !named:
		return all, nil
	case fromVariable(cmd, allNamespacesFlag):
		return false, nil
	default:
		return false, errors.New("give -n or -A, and not both")
	}
}

// scope returns a client for each namespace that the command works in, by name. There is at least one.
func (op *operator) scope(ctx context.Context) (clients []*client.Client, err error) {
	if !op.AllNamespaces {
		return []*client.Client{op.Client}, nil
	}
	known, _, err := op.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	names := slices.Concat(known.Granted, known.Vacant)
	for _, namespace := range known.Namespaces {
		names = append(names, namespace.Name)
	}
	if len(names) == 0 {
		names = []string{op.Namespace()}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		clients = append(clients, op.In(name))
	}
	return clients, nil
}

// where names the scope in a message.
func (op *operator) where() string { return op.Where(op.Namespace()) }

// gather merges one read of each namespace. The freshness is the worst of them.
func gather[T any](scope []*client.Client, read func(*client.Client) (*T, client.Freshness, error), merge func(all, next *T)) (
	all *T, worst client.Freshness, err error,
) {
	for i, c := range scope {
		next, freshness, err := read(c)
		if err != nil {
			return nil, freshness, err
		}
		if i == 0 {
			all, worst = next, freshness
			continue
		}
		merge(all, next)
		worst.Stale, worst.Age = worst.Stale || freshness.Stale, max(worst.Age, freshness.Age)
		worst.Settled = worst.Settled && freshness.Settled
	}
	return all, worst, nil
}

func listIn(ctx context.Context, scope []*client.Client, q client.ListQuery) (*engine.List, client.Freshness, error) {
	read := func(c *client.Client) (*engine.List, client.Freshness, error) { return c.List(ctx, q) }
	return gather(scope, read, func(all, next *engine.List) {
		all.Engines, all.Settled = append(all.Engines, next.Engines...), all.Settled && next.Settled
	})
}

// findingsIn has the gravest first, and those about the registry itself once.
func findingsIn(ctx context.Context, scope []*client.Client) (*engine.Findings, client.Freshness, error) {
	read := func(c *client.Client) (*engine.Findings, client.Freshness, error) { return c.Findings(ctx) }
	found, freshness, err := gather(scope, read, func(all, next *engine.Findings) {
		all.Findings = append(all.Findings, slices.DeleteFunc(next.Findings, func(f engine.Finding) bool { return f.Namespace == "" })...)
		all.Restarts, all.Rollouts = append(all.Restarts, next.Restarts...), append(all.Rollouts, next.Rollouts...)
	})
	if err == nil {
		slices.SortStableFunc(found.Findings, func(a, b engine.Finding) int { return a.Severity.Compare(b.Severity) })
	}
	return found, freshness, err
}

// inNamespace returns the engines of one namespace.
func inNamespace(c *client.Client, engines []engine.Summary) []engine.Summary {
	return slices.DeleteFunc(slices.Clone(engines), func(s engine.Summary) bool { return s.Namespace != c.Namespace() })
}
