package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
)

// completeEngines offers engines' names for as long as the command takes more arguments.
func (conn *connection) completeEngines(cmd *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
	if cmd.ValidateArgs(append(args, "")) != nil && cmd.ValidateArgs(append(args, "", "")) != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return conn.complete(cmd, func(ctx context.Context, c *client.Client) (names []cobra.Completion) {
		list, _, err := c.List(ctx, client.ListQuery{State: "all"})
		if err != nil {
			return nil
		}
		for _, s := range list.Engines {
			if strings.HasPrefix(s.Name, prefix) && !slices.Contains(args, s.Name) {
				names = append(names, cobra.CompletionWithDesc(s.Name, string(s.Role)+", "+string(s.State)))
			}
		}
		return names
	})
}

func (conn *connection) completeNamespaces(cmd *cobra.Command, _ []string, _ string) ([]cobra.Completion, cobra.ShellCompDirective) {
	return conn.complete(cmd, func(ctx context.Context, c *client.Client) (names []cobra.Completion) {
		list, _, err := c.Namespaces(ctx)
		if err != nil {
			return nil
		}
		for _, ns := range list.Namespaces {
			names = append(names, ns.Name)
		}
		return names
	})
}

// complete gives up quickly and in silence, since a person is typing.
func (conn *connection) complete(
	cmd *cobra.Command, ask func(context.Context, *client.Client) []cobra.Completion,
) ([]cobra.Completion, cobra.ShellCompDirective) {
	c, err := conn.open(nil)
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(cmd.Context(), 3*time.Second)
	defer cancel()
	return ask(ctx, c.Cached()), cobra.ShellCompDirectiveNoFileComp
}

// addCompletion gives cobra's own command the examples that it lacks.
func addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	examples := map[string]string{
		"bash":       "  source <(kvregistry completion bash)",
		"zsh":        "  source <(kvregistry completion zsh)",
		"fish":       "  kvregistry completion fish | source",
		"powershell": "  kvregistry completion powershell | Out-String | Invoke-Expression",
	}
	completion, _, _ := root.Find([]string{"completion"})
	completion.Example = examples["bash"]
	for _, shell := range completion.Commands() {
		shell.Example = examples[shell.Name()]
	}
}
