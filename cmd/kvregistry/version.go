package main

import (
	"runtime"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/version"
)

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print this binary's version",
		Long:  "Print this binary's version. `kvregistry status` shows the server's.",
		Example: `  kvregistry version
  kvregistry version -o json`,
		Args: arguments(0, 0),
	}
	format := addOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		out, platform := newPrinter(cmd), runtime.GOOS+"/"+runtime.GOARCH
		if format.value == "json" {
			out.JSON(map[string]string{"version": version.String(), "go": runtime.Version(), "platform": platform})
		} else {
			out.Line("kvregistry %s (%s, %s)", version.String(), runtime.Version(), platform)
		}
		return out.Failed()
	}
	return cmd
}
