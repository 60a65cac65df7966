// Command kvregistry runs the registry, and talks to a running one.
package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"
)

func main() {
	root := &cobra.Command{Use: "kvregistry", SilenceUsage: true, SilenceErrors: true}
	root.AddCommand(serverCommands()...)
	root.AddCommand(integrationCommands()...)
	if err := root.Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "kvregistry:", err)
		os.Exit(1)
	}
}
