package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/token"
)

func tokenCommand() *cobra.Command {
	var (
		file  string
		grant api.Grant
	)
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Make a bearer token, and add its hash to a token file",
		Long: `Make a bearer token, add its hash to the file that serve --tokens reads, and print
it, this once. To withdraw a token, delete its entry from the file.

  router  sees summaries, plans and watches, but no addresses or payloads
  worker  also registers, looks up, and drains its own boots
  admin   also drains any engine, and evicts`,
		Example: `  kvregistry token --name gpu-nodes --role worker --namespace default
  export KVREGISTRY_TOKEN=$(kvregistry token --file tokens.yaml --name ops --role admin --namespace '*')`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			secret, err := token.Add(file, grant)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), secret)
			return err
		},
	}
	f := cmd.Flags()
	f.StringVarP(&file, "file", "f", "tokens.yaml", "token `file`, which is made if it is not there")
	f.StringVar(&grant.Name, "name", "", "`name` that logs show for the token")
	f.StringVar((*string)(&grant.Role), "role", "", "`role`: router, worker or admin")
	f.StringSliceVarP(&grant.Namespaces, "namespace", "n", []string{"default"}, "`namespaces` that the token is for, or '*'")
	_ = cmd.MarkFlagRequired("name")
	_ = cmd.MarkFlagRequired("role")
	scopeVariables(cmd)
	return cmd
}
