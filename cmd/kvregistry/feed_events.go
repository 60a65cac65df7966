package main

import (
	"fmt"
	"math"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/feed/llmd"
)

const indexerKind = "dynamo-indexer"

// sourceFlags are those of the feeds that hand on KV event sources.
type sourceFlags struct {
	routingGroup string
	socketPort   int
	cmd          *cobra.Command
}

func addSourceFlags(cmd *cobra.Command) *sourceFlags {
	e := &sourceFlags{cmd: cmd}
	cmd.Flags().StringVar(&e.routingGroup, "routing-group", "default", "for dynamo-indexer, the `group` that engines are registered in")
	cmd.Flags().IntVar(&e.socketPort, "events-port", llmd.DefaultSocketPort,
		"for llm-d, the picker's socketPort, a `port` from which rankIndex counts; 0 ignores KV events")
	return e
}

func (e *sourceFlags) check(kind string) error {
	for flag, only := range map[string]string{"routing-group": indexerKind, "events-port": "llm-d"} {
		if kind != only && e.cmd.Flags().Changed(flag) {
			return fmt.Errorf("--%s is only for feed %s", flag, only)
		}
	}
	if e.socketPort < 0 || e.socketPort > math.MaxUint16 {
		return fmt.Errorf("--events-port is %d: want a port, or 0", e.socketPort)
	}
	return nil
}
