package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/reload"
	"github.com/kvregistry/kvregistry/internal/reload/clientfile"
)

// connection holds the flags by which a command reaches the registry.
type connection struct {
	client.Options
	cmd *cobra.Command
}

func addConnectionFlags(cmd *cobra.Command) *connection {
	c, flags := &connection{cmd: cmd}, cmd.Flags()
	// The defaults are the client's, which also reads the variables during shell
	// completion, where the root's hook does not run.
	flags.StringSliceVar(&c.Servers, "server", nil, "the registry's `URL`s, which fail over (default http://127.0.0.1:7600)")
	flags.StringVar(&c.ServerFile, "server-file", "", "a `file` with the URLs, in place of --server; changes apply without a restart")
	flags.StringVarP(&c.Namespace, "namespace", "n", "", "the namespace's `name` (default \"default\")")
	flags.StringVar(&c.Token, "token", "", "a bearer `token`; the variable keeps it out of ps")
	flags.StringVar(&c.TokenFile, "token-file", "", "a `file` with the token, in place of --token; changes apply without a restart")
	flags.StringVar(&c.CACert, "ca-cert", "", "a PEM `file` that verifies the server")
	flags.StringVar(&c.ClientCert, "client-cert", "", "a PEM `file` for mutual TLS")
	flags.StringVar(&c.ClientKey, "client-key", "", "the PEM `file` with its key")
	flags.DurationVar(&c.Timeout, "request-timeout", 0, "how long one server may take to answer (default 10s)")
	_ = cmd.RegisterFlagCompletionFunc("namespace", c.completeNamespaces) // The flag exists.
	return c
}

// open makes the client. log, which may be nil, hears of retries in the background.
func (c *connection) open(log *slog.Logger) (*client.Client, error) {
	options := c.resolved()
	options.Logger = log
	return client.New(options)
}

// resolved lets a value on the command line win over a file that only a variable names.
func (c *connection) resolved() client.Options {
	o := c.Options
	if len(o.Servers) > 0 && !fromVariable(c.cmd, "server") && fromVariable(c.cmd, "server-file") {
		o.ServerFile = ""
	}
	if o.Token != "" && !fromVariable(c.cmd, "token") && fromVariable(c.cmd, "token-file") {
		o.TokenFile = ""
	}
	return o
}

// withFileContents returns the options with what their files hold now as Servers and Token.
func (c *connection) withFileContents() (client.Options, error) {
	o := c.resolved()
	if o.ServerFile != "" {
		servers, err := reload.Open(clientfile.Servers(o.ServerFile))
		if err != nil {
			return o, err
		}
		o.Servers = servers.Get()
	}
	if o.TokenFile != "" {
		token, err := reload.Open(clientfile.Token(o.TokenFile))
		if err != nil {
			return o, err
		}
		o.Token = token.Get()
	}
	return o, nil
}
