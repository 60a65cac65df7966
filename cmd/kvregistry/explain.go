package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func explainCommand() *cobra.Command {
	return operatorCommand(&cobra.Command{
		Use:   "explain PRODUCER CONSUMER",
		Short: "Say why two engines can or cannot pair",
		Long: `Say why two engines can or cannot pair. Give each as a name, an engine id, a boot id, or a
host:port or URL out of a log line.

"may pair" means that nothing is known to fail but there are doubts, which never refuse a pair.

The exit status is 0 if they can or may pair, 1 if they cannot, and 2 if there is no answer.`,
		Example: `  kvregistry explain prefill-0 decode-0
  kvregistry explain tcp://192.0.2.10:5600 decode-0
  kvregistry explain prefill-0-7b0c6a1e 192.0.2.20:8000 -o json`,
		Args: arguments(2, 2),
	}, func(ctx context.Context, op *operator) error {
		explanation, freshness, err := operate.Explain(ctx, op.Client, op.args[0], op.args[1])
		if err := show(op, explanation, freshness, err, op.Explanation); err != nil {
			return exitWith(2, err)
		}
		if !explanation.CanPair {
			return exitWith(1, nil)
		}
		return nil
	})
}
