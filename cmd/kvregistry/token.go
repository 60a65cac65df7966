package main

import (
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/token"
)

func tokenCommand() *cobra.Command {
	var (
		file  string
		grant api.Grant
	)
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Make, list and revoke bearer tokens",
		Long: `Make a bearer token, add its hash to the file that serve --tokens reads, and print
it, this once.

  router  sees summaries, plans and watches, but no addresses or payloads
  worker  also registers, looks up, and drains its own boots
  admin   also drains any engine, and evicts`,
		Example: `  kvregistry token --name gpu-nodes --role worker --namespace default
  export KVREGISTRY_TOKEN=$(kvregistry token --name ops --role admin --namespace '*' --expires 12h)`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			secret, err := token.Add(file, grant)
			if err != nil {
				return err
			}
			p := newPrinter(cmd)
			p.Line("%s", secret)
			if !grant.Expires.IsZero() {
				p.Remark("the token expires at %s", grant.Expires.Format(time.RFC3339))
			}
			return p.Failed()
		},
	}
	f := cmd.Flags()
	f.StringVar(&grant.Name, "name", "", "`name` that logs show for the token")
	f.StringVar((*string)(&grant.Role), "role", "", "`role`: router, worker or admin")
	f.StringSliceVarP(&grant.Namespaces, "namespace", "n", []string{"default"}, "`namespaces` that the token is for, or '*'")
	f.Var(expiry(&grant.Expires), "expires", "when the token stops working, such as 90d or 2030-01-31 (default never)")
	_ = cmd.MarkFlagRequired("name")
	_ = cmd.MarkFlagRequired("role")
	scopeVariables(cmd)
	// The file shares the variable of serve --tokens. KVREGISTRY_TOKEN_FILE is a client's, and names a secret.
	cmd.PersistentFlags().StringVarP(&file, "file", "f", "tokens.yaml", "the server's token `file`, which the first token makes")
	setVariable(cmd.PersistentFlags().Lookup("file"), "tokens")
	cmd.AddCommand(tokenListCommand(&file), tokenRevokeCommand(&file))
	return cmd
}

func tokenListCommand(file *string) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the tokens in a token file",
		Example: "  kvregistry token list --file /etc/kvregistry/tokens.yaml",
		Args:    arguments(0, 0),
	}
	format := addOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		entries, err := token.List(*file)
		if err != nil {
			return err
		}
		var tokens []console.Token
		for _, e := range entries {
			tokens = append(tokens, console.Token{ID: e.ID(), Name: e.Name, Role: string(e.Role), Namespaces: e.Namespaces, Expires: e.Expires})
		}
		p := newPrinter(cmd)
		if format.value == "json" {
			p.JSON(map[string]any{"tokens": tokens})
		} else {
			p.Tokens(tokens)
		}
		return p.Failed()
	}
	return cmd
}

func tokenRevokeCommand(file *string) *cobra.Command {
	return &cobra.Command{
		Use:   "revoke NAME|ID...",
		Short: "Delete tokens from a token file",
		Long: `Delete tokens from a token file. Servers that read the file refuse them within a second,
and end their watches within five. Of tokens that share a name, give the id from token list.`,
		Example: `  kvregistry token revoke gpu-nodes
  kvregistry token revoke 2bb80d53 --file /etc/kvregistry/tokens.yaml`,
		Args: arguments(1, math.MaxInt),
		RunE: func(cmd *cobra.Command, args []string) error {
			revoked, err := token.Revoke(*file, args...)
			if err != nil {
				return err
			}
			p := newPrinter(cmd)
			for _, e := range revoked {
				p.Line("revoked %s (%s)", e.Name, e.ID())
			}
			return p.Failed()
		},
	}
}
