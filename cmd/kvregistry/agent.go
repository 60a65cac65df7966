package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
	"github.com/kvregistry/kvregistry/internal/reload/clientfile"
)

func agentCommand() *cobra.Command {
	var (
		config agent.Config
		kind   string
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
model's config.json. Flags and a file win over that. An engine that tells no role is taken
to register itself under KVREGISTRY_BOOT_ID.`,
		Example: `  kvregistry agent -- python -m sglang.launch_server --model-path Qwen/Qwen3-8B \
    --host 0.0.0.0 --disaggregation-mode prefill

  kvregistry agent --dry-run -- vllm serve --config prefill.yaml

  kvregistry agent --endpoint http://192.0.2.20:30000 --label zone=a

  kvregistry agent --name p0 -f spec.yaml -- ./start-engine`,
	}
	spec, flags := addAgentSpecFlags(cmd), cmd.Flags()
	flags.BoolVar(&dryRun, "dry-run", false, "print what would be registered and where each value comes from, and start nothing")
	flags.StringVar(&config.APIKey, "engine-api-key", "", "the `key` for the engine's own routes, if its command line does not show it; prefer the variable, which ps does not show")
	flags.StringVar(&kind, "mirror", "", "read the ranks from the engine's bootstrap server, of this `kind`: sglang or vllm-mooncake")
	flags.StringVar(&config.HealthURL, "health-url", "", "the `URL` that answers 2xx while the engine is ready, or none (default: the endpoint's /health)")
	flags.DurationVar(&config.Interval, "health-interval", time.Second, "the time between probes of the health URL and the bootstrap server")
	flags.DurationVar(&config.DrainDelay, "drain-delay", 5*time.Second, "the least time between draining on SIGTERM and passing the signal on")
	flags.DurationVar(&config.DrainTimeout, "drain-timeout", time.Minute, "how long after SIGTERM the agent waits at most for the engine to finish its work")
	flags.StringVar(&config.BootID, "boot-id", "", "a `UUID` that all nodes of the engine share, new at each start (default: a random one)")
	flags.StringVar(&config.BootIDFile, "boot-id-file", "", "for a sidecar, a `file` to which the engine's container writes a new UUID at each start")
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
		config.Log, err = openLog()
		if err == nil && kind != "" {
			config.Mirror, err = mirror.ParseKind(kind)
		}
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
			return fmt.Errorf("reading a file again, for the engine, which a pipe does not allow: %w", err)
		}
		config.RemoteRegistry = anyRemote(settings.Servers)
		if err := config.Prepare(); err != nil {
			return usageError(cmd, err)
		}
		if dryRun {
			return agent.DryRun(cmd.Context(), &config, cmd.OutOrStdout())
		}
		key, _ := os.ReadFile(settings.ClientKey) // There may be none.
		config.Secret = cmp.Or(settings.Token, string(key))
		config.Env = append(config.Env, engineVariables(settings, config.Spec.Endpoint)...)
		if code, err := agent.Run(c, &config); code != 0 || err != nil {
			return exitWith(code, err)
		}
		return nil
	}
	return cmd
}

// anyRemote reports whether a server is on another machine.
func anyRemote(servers []string) bool {
	urls, _ := clientfile.ParseServers(strings.Join(servers, ",")) // The client has checked them, and its default is local.
	return slices.ContainsFunc(urls, func(server string) bool {
		u, err := url.Parse(server)
		return err == nil && !engine.IsLoopback(u.Hostname())
	})
}

// engineVariables lets an engine that is a client too reach the same registry. It gets both the
// files and their contents, for clients that read no files.
func engineVariables(o client.Options, endpoint string) (env []string) {
	for name, value := range map[string]string{
		"SERVER": strings.Join(o.Servers, ","), "SERVER_FILE": absolute(o.ServerFile), "NAMESPACE": o.Namespace,
		"TOKEN": o.Token, "TOKEN_FILE": absolute(o.TokenFile), "ENDPOINT": endpoint,
		"CA_CERT": absolute(o.CACert), "CLIENT_CERT": absolute(o.ClientCert), "CLIENT_KEY": absolute(o.ClientKey),
	} {
		// An empty value hides an inherited variable that the agent's command line has overruled.
		if value != "" || strings.HasSuffix(name, "_FILE") && os.Getenv("KVREGISTRY_"+name) != "" {
			env = append(env, "KVREGISTRY_"+name+"="+value)
		}
	}
	return env
}

// absolute keeps a path valid for an engine that changes its directory.
func absolute(path string) string {
	if full, err := filepath.Abs(path); path != "" && err == nil {
		return full
	}
	return path
}
