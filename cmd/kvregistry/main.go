// Command kvregistry runs the registry, and talks to a running one.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/cli/logging"
	"github.com/kvregistry/kvregistry/internal/version"
)

func main() {
	err := rootCommand().Execute()
	logging.Flush()
	if err == nil {
		return
	}
	exit, ok := errors.AsType[*exitError](err)
	if !ok {
		exit = &exitError{code: 1, err: err}
	}
	if exit.err != nil {
		fmt.Fprintln(os.Stderr, "kvregistry:", console.Problem(err))
	}
	m, misused := errors.AsType[misuse](err)
	if misused {
		fmt.Fprintf(os.Stderr, "Run `%s --help` for examples\n", m.command)
	}
	os.Exit(exit.code)
}

// rootCommand installs no signal handler: the agent forwards signals, and the
// other commands stop on them.
func rootCommand() *cobra.Command {
	cobra.EnableCommandSorting = false
	cobra.EnableTraverseRunHooks = true // A command's own hook does not replace the root's.
	root := &cobra.Command{
		Use:   "kvregistry",
		Short: "Metadata and discovery for disaggregated LLM serving",
		Long: `kvregistry knows which prefill and decode engines are alive, where their KV caches
are, and which of them can pair. It tells everyone when an engine's boot is over.`,
		Example: `  kvregistry demo
  kvregistry serve
  kvregistry ls`,
		Version:           version.String(),
		SilenceUsage:      true,
		SilenceErrors:     true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return readVariables(cmd) },
	}
	root.SetFlagErrorFunc(usageError)
	addGroup(root, "Run the registry:", serveCommand(), tokenCommand(), certCommand(), exportCommand(), importCommand())
	addGroup(root, "Connect engines and routers:", registerCommand(), agentCommand(), feedCommand())
	addGroup(root, "Look:", doctorCommand(), eventsCommand(), lsCommand(), getCommand(), describeCommand(), explainCommand(),
		probeCommand(), poolsCommand(), feedsCommand(), cordonsCommand(), waitCommand(), watchCommand(), statusCommand())
	addGroup(root, "Act:", drainCommand(), undrainCommand(), cordonCommand(), uncordonCommand(), evictCommand())
	root.AddCommand(demoCommand(), versionCommand())
	addCompletion(root)
	nameVariables(root)
	return root
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title})
	for _, cmd := range commands {
		cmd.GroupID = title
		root.AddCommand(cmd)
	}
}
