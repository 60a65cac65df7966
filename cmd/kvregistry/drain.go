package main

import (
	"context"
	"math"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func drainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain [NAME...]",
		Short: "Take engines out of routing",
		Long: `Take engines out of routing. They can still be looked up, so transfers finish.

Before the last ready prefill or decode engine of a model and revision goes, drain
warns, and asks if it has a terminal. Without one, a drain that names no engine stops
there unless --yes is given.`,
		Example: `  kvregistry drain prefill-0 --reason "slow GPU"
  kvregistry drain --model qwen3-8b --revision 47719a2
  kvregistry drain --label zone=a --dry-run`,
		Args: arguments(0, math.MaxInt),
	}
	var req engine.DrainRequest
	targets := addTargetFlags(cmd)
	cmd.Flags().StringVar(&req.Reason, "reason", "", "`text` to show with the engine")
	cmd.Flags().BoolVar(&req.Sticky, "sticky", false, "keep the drain when the engine restarts")
	yes := cmd.Flags().BoolP("yes", "y", false, "go on after the warning")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		fleet, chosen, err := targets.find(ctx, op, func(s engine.Summary) bool { return req.Sticky || s.State != engine.Down })
		if err != nil {
			return err
		}
		if req.Sticky && targets.Host != "" {
			op.Remark("note: a sticky drain follows these names to any host. `kvregistry cordon %s` holds the host, whatever starts on it", targets.Host)
		}
		if err := op.confirmGaps(operate.Gaps(fleet, chosen), *yes || targets.dryRun, len(op.args) > 0, "Drain anyway?", "nothing was drained"); err != nil {
			return err
		}
		return targets.apply(op, chosen, func(name, bootID string) (*engine.Summary, error) {
			req.BootID = bootID
			return op.Drain(ctx, name, req)
		})
	})
}

func undrainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "undrain [NAME...]",
		Short: "Put drained engines back into routing",
		Example: `  kvregistry undrain prefill-0
  kvregistry undrain --host 192.0.2.10`,
		Args: arguments(0, math.MaxInt),
	}
	targets := addTargetFlags(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		_, chosen, err := targets.find(ctx, op, func(s engine.Summary) bool { return s.State != engine.Down || s.Drain != nil })
		if err != nil {
			return err
		}
		return targets.apply(op, chosen, func(name, bootID string) (*engine.Summary, error) { return op.Undrain(ctx, name, bootID) })
	})
}
