package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
)

// connection holds the flags by which a command reaches the registry.
type connection struct{ client.Options }

func addConnectionFlags(cmd *cobra.Command) *connection {
	c, flags := &connection{}, cmd.Flags()
	// The defaults are the client's, which also reads the variables during shell
	// completion, where the root's hook does not run.
	flags.StringSliceVar(&c.Servers, "server", nil, "the registry's `URL`s, which fail over (default http://127.0.0.1:7600)")
	flags.StringVarP(&c.Namespace, "namespace", "n", "", "the namespace's `name` (default \"default\")")
	flags.StringVar(&c.Token, "token", "", "a bearer `token`; the variable keeps it out of ps")
	flags.StringVar(&c.CACert, "ca-cert", "", "a PEM `file` that verifies the server")
	flags.StringVar(&c.ClientCert, "client-cert", "", "a PEM `file` for mutual TLS")
	flags.StringVar(&c.ClientKey, "client-key", "", "the PEM `file` with its key")
	flags.DurationVar(&c.Timeout, "request-timeout", 0, "how long one server may take to answer (default 10s)")
	_ = cmd.RegisterFlagCompletionFunc("namespace", c.completeNamespaces) // The flag exists.
	return c
}

// open makes the client. log, which may be nil, hears of retries in the background.
func (c *connection) open(log *slog.Logger) (*client.Client, error) {
	options := c.Options
	options.Logger = log
	return client.New(options)
}
