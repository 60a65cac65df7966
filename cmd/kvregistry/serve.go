package main

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/internal/cli/logging"
	"github.com/kvregistry/kvregistry/internal/server"
	"github.com/kvregistry/kvregistry/internal/token/serviceaccount"
	"github.com/kvregistry/kvregistry/registry"
)

func serveCommand() *cobra.Command {
	var (
		c   server.Config
		log logging.Options
	)
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the registry",
		Long: `Run the registry, on an embedded etcd that opens no ports, or with --etcd-endpoints
as one of any number of stateless replicas. SIGTERM stops it, and revokes no lease.`,
		Example: `  kvregistry serve
  kvregistry serve --listen 0.0.0.0:7600 --tokens tokens.yaml --tls-cert tls/tls.crt --tls-key tls/tls.key
  kvregistry serve --etcd-endpoints etcd-0:2379,etcd-1:2379,etcd-2:2379`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			c.Log, err = logging.New(os.Stderr, log)
			if err != nil {
				return usageError(cmd, err)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			context.AfterFunc(ctx, stop)       // A second signal ends the process at once.
			if os.Getenv("GOMEMLIMIT") == "" { // Go would otherwise let the heap double, whatever the container allows.
				debug.SetMemoryLimit(registry.MemoryLimit() / 10 * 9)
			}
			c.API.LostLogLines = logging.Lost
			return server.Run(ctx, c, nil)
		},
	}
	c.Registry, c.API = c.Registry.WithDefaults(), c.API.WithDefaults()
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&c.Listen, "listen", "127.0.0.1:7600", "`address` to serve on")
	f.StringVar(&c.Registry.DataDir, "data-dir", "kvregistry-data", "`directory` of the embedded etcd, and of the keys for --service-accounts")
	f.Var(size(&c.Registry.QuotaBytes), "quota-bytes", "size limit of the embedded etcd")
	f.Var(size(&c.Registry.MinFreeBytes), "min-free-bytes", "disk of --data-dir that registrations leave free")

	f.StringSliceVar(&c.EtcdEndpoints, "etcd-endpoints", nil, "`addresses` of an external etcd, with commas")
	f.StringVar(&c.Registry.Prefix, "etcd-prefix", c.Registry.Prefix, "`prefix` of the registry's keys")
	f.StringVar(&c.EtcdCA, "etcd-ca", "", "CA `file` that etcd's certificate is checked against")
	f.StringVar(&c.EtcdCert, "etcd-cert", "", "certificate `file` to present to etcd")
	f.StringVar(&c.EtcdKey, "etcd-key", "", "key `file` of --etcd-cert")
	f.StringVar(&c.EtcdUser, "etcd-user", "", "`user` to log in to etcd as")
	f.StringVar(&c.EtcdPasswordFile, "etcd-password-file", "", "`file` that holds the user's password")
	f.StringVar(&c.EtcdPassword, "etcd-password", "", "the `password` itself; give it by variable, as ps shows flags")
	f.Var(size(&c.EtcdQuotaBytes), "etcd-quota-bytes", "quota of an etcd before 3.6, which does not report it (default 2GiB)")

	f.StringVar(&c.TokenFile, "tokens", "", "`file` from kvregistry token; changes apply within a second")
	f.StringVar(&c.ServiceAccounts, "service-accounts", "", "`file` of the Kubernetes service accounts whose tokens count; reloaded")
	f.StringVar(&c.KubernetesCredentials, "kubernetes-credentials", serviceaccount.PodCredentials,
		"`directory` with the ca.crt and token that open the API server at $KUBERNETES_SERVICE_HOST")
	f.BoolVar(&c.PlainHTTP, "plain-http", false, "serve other machines without TLS")
	f.BoolVar(&c.Insecure, "insecure", false, "serve other machines without tokens or TLS")
	f.StringSliceVar(&c.API.Hosts, "allow-hosts", nil, "DNS `names` to answer to without tokens; * is a wildcard")
	f.StringVar(&c.TLSCert, "tls-cert", "", "certificate `file`, as from kvregistry cert, which turns on HTTPS; reloaded")
	f.StringVar(&c.TLSKey, "tls-key", "", "key `file` of --tls-cert")
	f.StringVar(&c.TLSClientCA, "tls-client-ca", "", "CA `file` that every client's certificate must come from")

	f.Var(period(&c.Registry.Settle, 0), "settle", "time that workers get to return after a start or an etcd fault")
	f.Var(period(&c.Registry.Retention, time.Second), "retention", "time that ended boots are remembered")
	c.Registry.EventRetention = 0 // Its default depends on another flag.
	f.Var(period(&c.Registry.EventRetention, time.Second), "event-retention",
		"time that events are kept (default 168h, or a longer --retention)")
	f.Var(count(&c.Registry.MaxEvents), "max-events", "events that a namespace keeps")
	f.Var(count(&c.Registry.CacheEntries), "cache-entries", "lookups to keep in memory")
	f.Var(size(&c.Registry.CacheBytes), "cache-bytes", "memory for those lookups")

	f.Var(size(&c.API.MaxRequestBytes), "max-request-bytes", "largest request")
	f.Var(size(&c.API.Limits.PayloadBytes), "max-payload-bytes", "largest payload of a worker")
	f.Var(count(&c.API.Limits.Workers), "max-workers", "workers in an engine")
	f.Var(count(&c.API.Limits.Addresses), "max-addresses", "KV base addresses of a worker")
	f.Var(count(&c.API.Limits.Depth), "max-json-depth", "nesting of a request")
	f.Var(count(&c.Registry.MaxNamespaces), "max-namespaces", "namespaces with live engines")
	f.Var(count(&c.Registry.MaxEngines), "max-engines", "live engines in a namespace")
	f.Var(size(&c.Registry.MaxBytes), "max-bytes", "worker data in a namespace")
	f.Var(count(&c.Registry.MaxWatches), "max-watches", "watches in a namespace, on this replica")
	f.Var(count(&c.Registry.MaxWaits), "max-waits", "waiting lookups in a namespace, on this replica")
	f.Var(count(&c.API.MaxWriteRate), "max-write-rate",
		"writes a second in a namespace, on this replica; renewals, releases, drains and evictions are free")
	f.Var(count(&c.Registry.MaxWrites), "max-writes", "slots for writes at etcd, of which a namespace gets an eighth")
	f.Var(count(&c.API.MaxConnections), "max-connections", "open connections, or fewer if the limit on open files says so")
	f.Var(size(&c.Registry.MaxViewBytes), "max-view-bytes", "memory of all engines' specs, ranks and history")
	f.Var(size(&c.Registry.MaxInFlightBytes), "max-in-flight-bytes", "memory of all requests in flight")
	f.Var(size(&c.Registry.MaxWatchBacklog), "max-watch-backlog", "how far a watcher may fall behind")
	f.Var(period(&c.API.ClientTimeout, time.Millisecond), "client-timeout", "time for a client to send a request or take a reply")

	f.StringVar(&log.Level, "log-level", "info", "`level`: debug (every request), info, warn or error")
	f.StringVar(&log.Format, "log-format", "auto", "`format`: text, json, or auto for text on a terminal")
	f.StringVar(&c.Pprof, "pprof", "", "loopback `address` for Go's profiler")
	return cmd
}
