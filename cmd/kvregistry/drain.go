package main

import (
	"context"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func drainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain [NAME...]",
		Short: "Take engines out of routing",
		Long: `Take engines out of routing. They can still be looked up, so transfers finish.

Before the last ready prefill or decode engine of a model and revision goes, or the last that
pairs, drain warns, and asks if it has a terminal. Without one, a drain that names no engine stops
there unless --yes is given.`,
		Example: `  kvregistry drain prefill-0 --reason "slow GPU"
  kvregistry drain --model qwen3-8b --revision 47719a2
  kvregistry drain decode-0 --wait
  kvregistry drain --label zone=a --dry-run`,
		Args: arguments(0, math.MaxInt),
	}
	var req engine.DrainRequest
	targets := addTargetFlags(cmd)
	cmd.Flags().StringVar(&req.Reason, "reason", "", "`text` to show with the engine")
	cmd.Flags().BoolVar(&req.Sticky, "sticky", false, "keep the drain when the engine restarts")
	yes := cmd.Flags().BoolP("yes", "y", false, "go on after the warning")
	awaitIdle := addWaitFlags(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		fleet, chosen, err := targets.find(ctx, op, func(s engine.Summary) bool { return req.Sticky || s.State != engine.Down })
		if err != nil {
			return err
		}
		if req.Sticky && targets.Host != "" {
			op.Remark("note: a sticky drain follows these names to any host. `kvregistry cordon %s` holds the host, whatever starts on it",
				targets.Host)
		}
		gaps := operate.Gaps(fleet, chosen)
		if err := op.confirmGaps(gaps, *yes || targets.dryRun, len(op.args) > 0, "Drain anyway?", "nothing was drained"); err != nil {
			return err
		}
		err = targets.apply(op, chosen, func(name, bootID string) (*engine.Summary, error) {
			req.BootID = bootID
			return op.Drain(ctx, name, req)
		})
		if err != nil || targets.dryRun {
			return err
		}
		return awaitIdle(ctx, op, chosen, targets.hosts()...)
	})
}

// addWaitFlags adds --wait, and returns the function that does the waiting if it was given.
// That fails unless the hosts that it gets are then known to be free of work.
func addWaitFlags(cmd *cobra.Command) func(context.Context, *operator, []engine.Summary, ...string) error {
	wait := cmd.Flags().Bool("wait", false, "return when the engines' agents see no work left in them")
	timeout := cmd.Flags().Duration("timeout", 10*time.Minute, "how long --wait waits")
	return func(ctx context.Context, op *operator, drained []engine.Summary, hosts ...string) error {
		if !*wait {
			return nil
		}
		err := operate.AwaitIdle(ctx, op.Client, drained, *timeout)
		if err == nil && len(hosts) > 0 {
			err = operate.CheckVacated(ctx, op.Client, hosts, op.AllNamespaces)
		}
		if err == nil {
			op.Remark("no work is left")
		}
		return err
	}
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
