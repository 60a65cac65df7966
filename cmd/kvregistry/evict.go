package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func evictCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "evict NAME",
		Short: "End an engine's boot for good",
		Long: `End an engine's boot for good. Its peers drop its addresses, and it cannot register
again until it restarts with a new boot id. Its processes are not touched.
On a terminal, evict asks first.`,
		Example: `  kvregistry evict prefill-0
  kvregistry evict prefill-0 --boot-id 7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11 --yes`,
		Args: arguments(1, 1),
	}
	pin := cmd.Flags().String("boot-id", "", "fail unless this `uuid` is the current boot")
	reason := cmd.Flags().String("reason", "", "`text` to keep in the events")
	yes := cmd.Flags().BoolP("yes", "y", false, "do not ask")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		if cmd.Flags().Changed("boot-id") && *pin == "" {
			return usageError(cmd, errors.New("--boot-id cannot be empty"))
		}
		list, _, err := op.List(ctx, client.ListQuery{State: "all"})
		if err != nil {
			return err
		}
		chosen, err := operate.Selection{Names: op.args}.From(list.Engines)
		if err != nil {
			return err
		}
		// Always pinned, so that a boot which starts while we ask is spared.
		name, bootID := chosen[0].Name, cmp.Or(*pin, chosen[0].BootID)
		op.Gaps(operate.Gaps(list.Engines, chosen))
		if op.Answers != nil && !*yes && !op.Confirm(fmt.Sprintf("Evict boot %s of %s for good?", bootID, name)) {
			return errors.New("nothing was evicted")
		}
		if err := op.EvictWith(ctx, name, engine.EvictRequest{BootID: bootID, Reason: *reason}); err != nil {
			return err
		}
		now, freshness, err := op.Get(ctx, name)
		return show(op, now, freshness, err, op.State)
	})
}
