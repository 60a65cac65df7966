package operate

import (
	"context"
	"slices"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/plan"
)

// Conflicts returns what the named engines claim along with any other live engine of the namespace.
func Conflicts(ctx context.Context, c *client.Client, names ...string) ([]plan.Conflict, error) {
	all, _, err := c.List(ctx, client.ListQuery{})
	if err != nil {
		return nil, err
	}
	named := make(map[string]bool, len(names))
	for _, name := range names {
		named[name] = true
	}
	return slices.DeleteFunc(plan.Conflicts(pointers(all.Engines)), func(conflict plan.Conflict) bool {
		return !slices.ContainsFunc(conflict.Engines, func(name string) bool { return named[name] })
	}), nil
}
