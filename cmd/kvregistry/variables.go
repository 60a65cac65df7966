package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// The annotations that hold a flag's environment variable, and say that it was used.
const (
	variableKey     = "variable"
	fromVariableKey = "from-variable"
)

// nameVariables gives every flag of cmd and its subcommands a variable, and shows it in the help.
func nameVariables(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) { setVariable(f, f.Name) })
	for _, sub := range cmd.Commands() {
		nameVariables(sub)
	}
}

// scopeVariables puts the command's name into the variables of the flags that it
// has so far: KVREGISTRY_DRAIN_HOST. It is for flags that select engines, which
// must not pick up what was set for an agent, or handed down by one.
func scopeVariables(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) { setVariable(f, cmd.Name()+"-"+f.Name) })
}

func setVariable(f *pflag.Flag, name string) {
	if f.Annotations[variableKey] != nil {
		return
	}
	if f.Annotations == nil {
		f.Annotations = map[string][]string{}
	}
	variable := "KVREGISTRY_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
	f.Annotations[variableKey] = []string{variable}
	f.Usage += " [$" + variable + "]"
}

// readVariables sets the flags that the command line left out. An empty variable counts as unset.
func readVariables(cmd *cobra.Command) (first error) {
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		for _, variable := range f.Annotations[variableKey] {
			// Files of variables that were written on Windows leave a CR on each value.
			value := strings.TrimRight(os.Getenv(variable), "\r\n")
			if f.Changed || value == "" {
				continue
			}
			f.Annotations[fromVariableKey] = []string{variable}
			if err := cmd.Flags().Set(f.Name, value); err != nil && first == nil {
				first = usageError(cmd, fmt.Errorf("the variable %s: %w", variable, err))
			}
		}
	})
	return first
}

// fromVariable reports whether a flag's value came from its variable.
func fromVariable(cmd *cobra.Command, flag string) bool {
	return cmd.Flags().Lookup(flag).Annotations[fromVariableKey] != nil
}
