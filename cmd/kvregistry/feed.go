package main

import (
	"cmp"
	"errors"
	"fmt"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/dynamo"
	"github.com/kvregistry/kvregistry/internal/feed/gateway"
	"github.com/kvregistry/kvregistry/internal/feed/llmd"
	"github.com/kvregistry/kvregistry/internal/feed/vllmrouter"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

func feedCommand() *cobra.Command {
	var (
		options                                 = feed.Options{Probe: feed.ProbeOptions{Interval: time.Second}, Metrics: feed.NewMetrics()}
		api                                     = workerapi.Options{OnFailedCall: options.Metrics.CountFailedCall}
		role, pairing, onExpiry, metricsAddress string
		labels                                  []string
	)
	cmd := &cobra.Command{
		Use:   "feed sglang-router|smg|vllm-router URL | llm-d FILE | dynamo-indexer URL[,URL...] | kubernetes [NAMESPACE,...]",
		Short: "Keep a stock router's workers equal to the ready engines",
		Long: `The feed adds each ready engine to the router, and removes it when it drains or ends. It
replaces a worker whose engine has restarted, refills a router that has restarted, and
leaves alone the workers that it did not add. While the registry is away or unsettled,
and when the feed exits, the router keeps what it has. A worker whose leases have lapsed
stays for as long as it answers the feed's probes.

It never lets the router pair engines that are known to fail together, such as two
revisions of a model. See --pairing, --switch-after, and "kvregistry pools". A router that
ignores the model of a request keeps the model that it serves, unless --model names another.

Before a new engine joins those that serve, the feed sends a tiny real request through it,
as "kvregistry probe" does. It holds the engine back if that fails twice while the same
request works on the others, and tries again later. It waits for 10 s at most.

Start sglang-router or SMG with --pd-disaggregation, and vllm-router with --enable-igw.
For a router that finds pods by label, feed kubernetes sets kvregistry_serving=true on the
pods that agents name with --pod. Add that label to the router's selector.

feed dynamo-indexer gives each replica of Dynamo's KV indexer the engines' KV event sources,
and takes a boot out when it ends. Drained engines stay, and nothing is paired or verified.`,
		Example: `  kvregistry feed sglang-router http://127.0.0.1:30000
  kvregistry feed vllm-router http://127.0.0.1:30000 --model qwen3-8b
  kvregistry feed llm-d /etc/llm-d/endpoints.yaml
  kvregistry feed dynamo-indexer http://127.0.0.1:8090
  kvregistry feed kubernetes llm --follow-cordons`,
		ValidArgsFunction: func(_ *cobra.Command, args []string, _ string) ([]cobra.Completion, cobra.ShellCompDirective) {
			if len(args) > 0 {
				return nil, cobra.ShellCompDirectiveDefault
			}
			kinds := []cobra.Completion{"sglang-router", "smg", "vllm-router", "llm-d", "kubernetes", indexerKind}
			return kinds, cobra.ShellCompDirectiveNoFileComp
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&role, "role", "", "only engines of this `role`")
	flags.StringVar(&options.Filter.Model, "model", "", "only engines of the model with this `name`")
	flags.StringVar(&options.Filter.Revision, "revision", "", "only engines of this model `revision`")
	flags.StringArrayVar(&labels, "label", nil, "only engines with the label `key=value`; may be repeated")
	flags.StringVar(&options.Owner.Name, "owner", "",
		"the `name` that marks this feed's workers; it then manages all that have it "+
			"(default: the namespace, shared by feeds with different filters)")
	flags.DurationVar(&options.Interval, "interval", time.Second, "how often the router is checked when nothing changes")
	flags.StringVar(&api.APIKey, "api-key", "", "the `key` to the router's /workers routes")
	flags.StringVar(&api.WorkerAPIKey, "worker-api-key", "", "the `key` that the router, and the feed's probes, must show the engines")
	flags.StringVar(&pairing, "pairing", "hold", "the `way` to treat engines that fail together: "+
		"hold feeds one pool, label feeds all with a label for SMG or llm-d, and warn feeds everything")
	flags.DurationVar(&options.SwitchAfter, "switch-after", 30*time.Second,
		"how long another pool must be larger before it replaces one that still has both sides")
	flags.StringVar(&onExpiry, "on-expiry", "probe",
		"the `action` on a worker whose leases have lapsed: probe keeps it while it answers, and remove never dials an engine")
	verify := addEnumFlag(cmd, "verify", "", "on", "whether to send a real request through each new engine before it is fed", "on", "off")
	flags.StringVar(&options.Probe.Path, "health-path", "",
		"the `path` that probes ask for (default: /health, or SGLang's /ready where it exists)")
	flags.StringVar(&metricsAddress, "metrics-listen", "", "the `host:port` at which to serve /metrics and /healthz (default: none)")
	kube, events := addKubernetesFlags(cmd), addSourceFlags(cmd)
	scopeVariables(cmd)
	conn, openLog := addConnectionFlags(cmd), addLogFlags(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		args, err = kube.prepare(args)
		if err != nil {
			return usageError(cmd, err)
		}
		if len(args) != 2 {
			return usageError(cmd, errors.New("want a kind of router, and its URL or file"))
		}
		if err := events.check(args[0]); err != nil {
			return usageError(cmd, err)
		}
		if options.Interval <= 0 {
			return usageError(cmd, fmt.Errorf("--interval is %v: want more than 0", options.Interval))
		}
		if options.SwitchAfter < 0 {
			return usageError(cmd, fmt.Errorf("--switch-after is %v: want 0 or more", options.SwitchAfter))
		}
		if onExpiry != "probe" && onExpiry != "remove" {
			return usageError(cmd, fmt.Errorf("--on-expiry is %q: want probe or remove", onExpiry))
		}
		if err := feed.CheckHealthPath(options.Probe.Path); err != nil {
			return usageError(cmd, err)
		}
		options.Dials, options.Probe.APIKey = onExpiry == "probe", api.WorkerAPIKey
		options.Verify = verify.value == "on"
		options.Filter.Labels, err = operate.ParseLabels(labels)
		if err == nil {
			options.Pairing, err = feed.ParsePairing(pairing)
		}
		if err == nil && role != "" {
			options.Filter.Role, err = engine.ParseRole("--role", role)
		}
		if err == nil {
			options.Log, err = openLog()
		}
		if err != nil {
			return usageError(cmd, err)
		}
		c, err := conn.open(options.Log)
		if err != nil {
			return err
		}
		defer c.Close()
		router, err := openRouter(args[0], args[1], c, &options, api, kube, events)
		if err != nil {
			return usageError(cmd, err)
		}
		options.Report = feed.ReportOptions{Kind: args[0], Router: args[1], Secrets: []string{api.APIKey, api.WorkerAPIKey}}
		stopMetrics, err := serveFeedMetrics(metricsAddress, options.Metrics, options.Log)
		if err != nil {
			return usageError(cmd, err)
		}
		defer stopMetrics()
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		return feed.Run(ctx, c, router, options)
	}
	return cmd
}

// openRouter also completes the owner. Only feeds that take the default name, and share a router's API, need their filter's mark.
func openRouter(
	kind, where string, c *client.Client, o *feed.Options, api workerapi.Options, kube *kubernetesFeed, events *sourceFlags,
) (feed.Router, error) {
	namespace := c.Namespace()
	if o.Owner.Name == "" && kind != "llm-d" {
		o.Owner.Filter = feed.FilterMark(o.Filter)
	}
	o.Owner.Name = cmp.Or(o.Owner.Name, namespace)
	api.URL, api.Owner = where, o.Owner
	switch kind {
	case "sglang-router", "smg":
		return gateway.New(api)
	case "vllm-router":
		return vllmrouter.New(api, o.Dials)
	case "llm-d":
		return llmd.New(llmd.Options{Path: where, Namespace: namespace, Owner: o.Owner.Name, SocketPort: events.socketPort, Log: o.Log})
	case indexerKind:
		return dynamo.New(dynamo.Options{URLs: where, RoutingGroup: events.routingGroup, Owner: o.Owner, OnFailedCall: api.OnFailedCall})
	case "kubernetes":
		return kube.open(where, c, o)
	default:
		return nil, fmt.Errorf("the kind of router is %q: want sglang-router, smg, vllm-router, llm-d or kubernetes, or else %s",
			kind, indexerKind)
	}
}
