package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func poolsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pools",
		Short: "Show which ready engines can serve together",
		Long: `Divide the ready engines into pools, in each of which no prefill engine fails with
any decode engine. Engines that no pool can take are listed with the reason.`,
		Example: `  kvregistry pools
  kvregistry pools --model qwen3-8b -o json`,
		Args: arguments(0, 0),
	}
	readFilter := addSelectorFlags(cmd)

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		filter, err := readFilter()
		if err != nil {
			return err
		}
		pools, freshness, err := op.Client.Pools(ctx, filter)
		return show(op, pools, freshness, err, op.Printer.Pools)
	})
}

func waitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait",
		Short: "Wait until a pool has enough ready engines",
		Long: `Wait until one pool has at least so many ready prefill and decode engines. The exit status
is 0 then, 1 on timeout, and 2 if the registry refuses the question.`,
		Example: `  kvregistry wait --model qwen3-8b
  kvregistry wait --revision b968826 --prefill 4 --decode 4 --timeout 20m`,
		Args: arguments(0, 0),
	}
	var want operate.Counts
	readFilter := addSelectorFlags(cmd)
	cmd.Flags().IntVar(&want.Prefill, "prefill", 1, "the `number` of prefill engines")
	cmd.Flags().IntVar(&want.Decode, "decode", 1, "the `number` of decode engines")
	timeout := cmd.Flags().Duration("timeout", 10*time.Minute, "how long to wait; 0 asks once")

	return operatorCommand(cmd, func(ctx context.Context, op *operator) error {
		filter, err := readFilter()
		if err != nil {
			return err
		}
		if min(want.Prefill, want.Decode) < 0 || want == (operate.Counts{}) || *timeout < 0 {
			return usageError(cmd, errors.New("--prefill, --decode and --timeout cannot be negative, and one of the first two must be above 0"))
		}
		outcome, err := operate.Wait(ctx, op.Client, filter, want, *timeout)
		switch code := engine.CodeOf(err); {
		case code == engine.CodeUnavailable || code == engine.CodeRateLimited:
			return fmt.Errorf("no answer within %v: %w", *timeout, err)
		case err != nil:
			return exitWith(2, err)
		case op.format == "json":
			op.JSON(outcome)
		case outcome.Met:
			op.Line("%s", console.Closest(outcome))
		default:
			op.Printer.Pools(outcome.Pools)
		}
		if !outcome.Met {
			return fmt.Errorf("timed out after %v: %s", *timeout, console.Closest(outcome))
		}
		return nil
	})
}
