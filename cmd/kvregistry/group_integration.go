package main

import (
	"log/slog"

	"github.com/spf13/cobra"
)

func integrationCommands() []*cobra.Command { return []*cobra.Command{agentCommand(), feedCommand()} }

// integrationLog marks each line, as an agent shares stderr with its engine.
func integrationLog(cmd *cobra.Command, component string) *slog.Logger {
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)).With("kvregistry", component)
}
