package main

import (
	"cmp"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cert"
)

func certCommand() *cobra.Command {
	var (
		dir     string
		expires time.Time
	)
	cmd := &cobra.Command{
		Use:   "cert [HOST...]",
		Short: "Make a CA and a server certificate, or renew the certificate",
		Long: `Make a certificate for the DNS names and IP addresses by which clients reach the
registry, by default this machine's name. It is always good for loopback too.

  tls.crt, tls.key  for serve --tls-cert and --tls-key
  ca.crt            for each client's --ca-cert
  ca.key            only for this command

Run again, it keeps the CA, the key and the names, adds the new names, and replaces
only tls.crt, which a running server takes within a second.`,
		Example: `  kvregistry cert registry.example 192.0.2.10
  kvregistry cert --dir /etc/kvregistry/tls`,
		RunE: func(cmd *cobra.Command, args []string) error {
			issued, err := cert.Issue(dir, args, cmp.Or(expires, time.Now().AddDate(2, 0, 0)))
			if err != nil {
				return err
			}
			p := newPrinter(cmd)
			p.Line("%s is good until %s for %s", filepath.Join(dir, cert.ServerCert), issued.NotAfter.Format(time.DateOnly),
				strings.Join(cert.Hosts(issued), ", "))
			p.Line("Give clients %s as KVREGISTRY_CA_CERT.", filepath.Join(dir, cert.CACert))
			return p.Failed()
		},
	}
	cmd.Flags().StringVar(&dir, "dir", "tls", "`directory` of the four files")
	cmd.Flags().Var(expiry(&expires), "expires", "when the certificate ends, such as 90d or 2030-01-31 (default two years)")
	scopeVariables(cmd)
	return cmd
}
