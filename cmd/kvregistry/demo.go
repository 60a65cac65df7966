package main

import (
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cli/demo"
)

func demoCommand() *cobra.Command {
	var o demo.Options
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Show what a router and a decoder learn when a prefill restarts",
		Long: `Start a registry and two stand-in engines as real processes, kill and restart the
prefill, and show what a router and a decoder learn, and how fast. It needs no GPU,
touches no other registry, and cleans up after itself.`,
		Example: `  kvregistry demo
  kvregistry demo --keep --listen 127.0.0.1:7600`,
		Args: arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			o.Binary, err = os.Executable()
			if err != nil {
				return err
			}
			// A closed pipe, as in `demo | head`, must not skip the cleaning up.
			signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
			ctx, stop := untilInterrupted(cmd.Context())
			defer stop()
			o.Out = cmd.OutOrStdout()
			err = demo.Run(ctx, o)
			if err != nil && ctx.Err() != nil {
				return errors.New("interrupted")
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&o.Keep, "keep", false, "then keep a small changing fleet running, for the dashboard")
	cmd.Flags().StringVar(&o.Listen, "listen", "127.0.0.1:0", "the registry's `address`; port 0 picks a free one")
	scopeVariables(cmd)
	return cmd
}
