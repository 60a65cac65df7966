package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/agent"
	"github.com/kvregistry/kvregistry/internal/reload/clientfile"
)

func agentCommand() *cobra.Command {
	var (
		config agent.Config
		dryRun bool
	)
	cmd := &cobra.Command{
		Use:   "agent [flags] [-- COMMAND...]",
		Short: "Keep an unmodified engine registered",
		Long: `With a command, the agent starts the engine and registers it for as long as it runs. It
passes on signals, output and the exit code, and reports a crash at once. On SIGTERM it
drains the engine first. An unreachable registry never stops or delays the engine.

Without a command it is a sidecar, and tells a restart from the engine's ports and ids.

It learns the spec from the command line of vLLM or SGLang, the engine's own routes and the
model's config.json. The engine's plug-in wins over that, and flags and a file win over both.
A server with no P/D settings has the role both. Any other engine that tells no role is
taken to register itself under KVREGISTRY_BOOT_ID.`,
		Example: `  kvregistry agent -- python -m sglang.launch_server --model-path Qwen/Qwen3-8B \
    --host 0.0.0.0 --disaggregation-mode prefill

  kvregistry agent --dry-run -- vllm serve --config prefill.yaml

  kvregistry agent --endpoint http://192.0.2.20:30000 --label zone=a

  kvregistry agent --name p0 -f spec.yaml -- ./start-engine`,
	}
	spec, flags := addAgentSpecFlags(cmd), cmd.Flags()
	flags.BoolVar(&dryRun, "dry-run", false, "print what would be registered and where each value comes from, and start nothing")
	flags.StringVar(&config.APIKey, "engine-api-key", "",
		"the `key` for the engine's own routes, if its command line does not show it; prefer the variable, which ps does not show")
	flags.StringVar(&config.Mirror, "mirror", "",
		"read the ranks from the engine's bootstrap server, of this `kind`: sglang or vllm-mooncake")
	flags.StringVar(&config.HealthURL, "health-url", "",
		"the `URL` that answers 2xx while the engine is ready, or none (default: the endpoint's /health)")
	flags.DurationVar(&config.Interval, "health-interval", time.Second,
		"the time between probes of the health URL and the bootstrap server")
	flags.DurationVar(&config.DrainDelay, "drain-delay", 5*time.Second,
		"the least time between draining on SIGTERM and passing the signal on")
	flags.DurationVar(&config.DrainTimeout, "drain-timeout", 30*time.Minute,
		"how long after SIGTERM the agent waits at most for the engine to finish its work")
	flags.DurationVar(&config.DrainStall, "drain-stall", time.Minute,
		"how long that wait goes on while the engine makes no token; a --drain-timeout that is given replaces the default")
	flags.StringVar(&config.HealthListen, "health-listen", "", "the `host:port` at which the agent serves /healthz and /readyz")
	flags.DurationVar(&config.HungAfter, "hung-after", 5*time.Minute, "how long an engine that has served may hang before /healthz fails")
	flags.StringVar(&config.OnSuperseded, "on-superseded", agent.Stay,
		"the `action` when a successor has the engine's name: stay, or exit to drain and stop it")
	flags.StringVar(&config.Node, "node", "", "this machine's `name`, for cordons (default: the host name)")
	flags.StringVar(&config.Pod, "pod", "", "the Kubernetes pod that routers dial, as `namespace/name`, for feed kubernetes")
	flags.StringVar(&config.PodUID, "pod-uid", "", "that pod's `UID`")
	flags.StringVar(&config.Interface, "interface", "",
		"the interface's `name` or the subnet of the endpoint (default: the one on the route to the registry)")
	flags.StringVar(&config.BootID, "boot-id", "",
		"a `UUID` that all nodes of the engine share, new at each start (default: a random one)")
	flags.StringVar(&config.BootIDFile, "boot-id-file", "",
		"for a sidecar, a `file` to which the engine's container writes a new UUID at each start")
	flags.StringVar(&config.Rendezvous, "rendezvous", "", "the `host:port` at which node 0 tells the other nodes the boot id")
	flags.IntVar(&config.NodeRank, "node-rank", 0, "this node's place in a multi-node engine")
	flags.SetInterspersed(false)
	conn, openLog := addConnectionFlags(cmd), addLogFlags(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if dash := cmd.ArgsLenAtDash(); dash == 0 && len(args) == 0 {
			return usageError(cmd, errors.New("there is no command after --; leave it out to run as a sidecar"))
		} else if dash != 0 && len(args) > 0 {
			return usageError(cmd, errors.New("put -- before the engine's command"))
		}
		config.Command = args
		if flags.Changed("drain-timeout") && !flags.Changed("drain-stall") {
			config.DrainStall = config.DrainTimeout
		}
		config.Log, err = openLog()
		if err == nil {
			err = spec.applyTo(&config, cmd)
		}
		if err != nil {
			return usageError(cmd, err)
		}
		c, err := conn.open(config.Log)
		if err != nil {
			return err
		}
		defer c.Close()
		settings, err := conn.withFileContents()
		if err != nil {
			return fmt.Errorf("reading a file again, which a pipe does not allow: %w", err)
		}
		config.RegistryHosts = hostsOf(settings.Servers)
		if err := config.Prepare(); err != nil {
			return usageError(cmd, err)
		}
		if dryRun {
			return agent.DryRun(cmd.Context(), &config, cmd.OutOrStdout())
		}
		key, _ := os.ReadFile(settings.ClientKey) // There may be none.
		config.Secret = cmp.Or(settings.Token, string(key))
		config.ClientEnv = clientVariables(settings)
		if code, err := agent.Run(c, &config); code != 0 || err != nil {
			return exitWith(code, err)
		}
		return nil
	}
	return cmd
}

func hostsOf(servers []string) (hosts []string) {
	urls, _ := clientfile.ParseServers(strings.Join(servers, ",")) // The client has checked them, and its default is local.
	for _, server := range urls {
		if u, err := url.Parse(server); err == nil {
			hosts = append(hosts, u.Hostname())
		}
	}
	return hosts
}

// clientVariables lets an engine that is a client too reach the same registry. A token stays in its file.
// An empty value hides an inherited variable that the agent's command line has overruled.
func clientVariables(o client.Options) map[string]string {
	if o.TokenFile != "" {
		o.Token = ""
	}
	return map[string]string{
		"KVREGISTRY_SERVER": strings.Join(o.Servers, ","), "KVREGISTRY_SERVER_FILE": absolute(o.ServerFile),
		"KVREGISTRY_NAMESPACE": o.Namespace, "KVREGISTRY_TOKEN": o.Token, "KVREGISTRY_TOKEN_FILE": absolute(o.TokenFile),
		"KVREGISTRY_CA_CERT": absolute(o.CACert), "KVREGISTRY_CLIENT_CERT": absolute(o.ClientCert),
		"KVREGISTRY_CLIENT_KEY": absolute(o.ClientKey),
	}
}

// absolute keeps a path valid for an engine that changes its directory.
func absolute(path string) string {
	if full, err := filepath.Abs(path); path != "" && err == nil {
		return full
	}
	return path
}
