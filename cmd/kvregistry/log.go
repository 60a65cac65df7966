package main

import (
	"log/slog"
	"os"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cli/logging"
)

// addLogFlags adds the log's flags, and returns what opens it. Each line
// names the command, as an agent shares stderr with its engine.
func addLogFlags(cmd *cobra.Command) (open func() (*slog.Logger, error)) {
	var options logging.Options
	cmd.Flags().StringVar(&options.Level, "log-level", "info", "the log's `level`: debug, info, warn or error")
	cmd.Flags().StringVar(&options.Format, "log-format", "auto", "the log's `format`: text, json, or auto for text on a terminal")
	return func() (*slog.Logger, error) {
		log, err := logging.New(os.Stderr, options)
		return slog.New(zerolog.NewSlogHandler(log)).With("kvregistry", cmd.Name()), err
	}
}
