package main

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/specfile"
)

// agentSpec holds the agent's file, and the flags that override its fields.
type agentSpec struct {
	file, name, role, connector, endpoint, model, revision, bootstrap string
	dp, pp, tp                                                        int
	labels                                                            []string
	workerless                                                        bool
	ttl                                                               time.Duration
}

func addAgentSpecFlags(cmd *cobra.Command) *agentSpec {
	s, flags := &agentSpec{}, cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&s.name, "name", "", "the engine's stable `name` (default: the endpoint's host and port)")
	flags.StringVarP(&s.file, "file", "f", "", "a JSON or YAML `file` with a registration's body, without ids; flags override it")
	flags.StringVar(&s.role, "role", "", "the engine's `role`: prefill, decode or both")
	flags.StringVar(&s.model, "model", "", "the model's `name`")
	flags.StringVar(&s.revision, "revision", "", "the model's `revision`")
	flags.StringVar(&s.connector, "connector", "", "the connector's `name`")
	flags.StringVar(&s.endpoint, "endpoint", "", "the `URL` that routers send requests to")
	flags.StringVar(&s.bootstrap, "bootstrap", "", "the bootstrap server's `host:port`, or a port on the endpoint's host")
	flags.IntVar(&s.dp, "dp", 0, "the data-parallel `size`")
	flags.IntVar(&s.pp, "pp", 0, "the pipeline-parallel `size`")
	flags.IntVar(&s.tp, "tp", 0, "the tensor-parallel `size`")
	flags.StringArrayVar(&s.labels, "label", nil, "a label as `key=value`; may be repeated")
	flags.BoolVar(&s.workerless, "workerless", false, "publish no ranks (the default for a decoder without workers)")
	flags.DurationVar(&s.ttl, "ttl", 0, "how long the lease outlives a silent agent (default 10s)")
	return s
}

func (s *agentSpec) applyTo(config *agent.Config, cmd *cobra.Command) (err error) {
	f := &specfile.File{}
	if s.file != "" {
		f, err = specfile.Read(s.file, cmd.InOrStdin())
		if err != nil {
			return err
		}
	}
	if f.BootID != "" || f.Lease != "" || f.Generation != 0 || f.Seq != 0 || f.Ready != nil {
		return fmt.Errorf("%s: remove boot_id, lease, generation, seq and ready, which the agent sets at each start", s.file)
	}
	if err := s.override(&f.Registration, cmd); err != nil {
		return err
	}
	config.Sources = s.sources(cmd)
	config.AwaitsRanks = cmd.Flags().Changed("workerless") && !s.workerless && config.Mirror == ""
	config.Name, config.Spec, config.Workers, config.TTLSeconds = cmp.Or(s.name, f.Name), f.Spec, f.Workers, f.TTLSeconds
	return nil
}

// sources names the flag or variable behind each field that one gave, and under "" the file.
func (s *agentSpec) sources(cmd *cobra.Command) map[string]string {
	fields := map[string][]string{
		"name": {"name"}, "role": {"role"}, "connector": {"connector"}, "endpoint": {"endpoint"}, "workerless": {"workerless"},
		"model": {"model.name"}, "revision": {"model.revision"}, "bootstrap": {"bootstrap.host", "bootstrap.port"},
		"dp": {"parallel.dp"}, "pp": {"parallel.pp"}, "tp": {"parallel.tp"},
	}
	labels, _ := operate.ParseLabels(s.labels) // override has checked them.
	for key := range labels {
		fields["label"] = append(fields["label"], "labels."+key)
	}
	sources := map[string]string{"": s.file}
	cmd.Flags().Visit(func(f *pflag.Flag) {
		for _, field := range fields[f.Name] {
			sources[field] = "--" + f.Name
			if fromVariable(cmd, f.Name) {
				sources[field] = f.Annotations[fromVariableKey][0]
			}
		}
	})
	return sources
}

func (s *agentSpec) override(r *engine.Registration, cmd *cobra.Command) error {
	changed := cmd.Flags().Changed
	for name, size := range map[string]int{"dp": s.dp, "pp": s.pp, "tp": s.tp} {
		if changed(name) && size < 1 {
			return fmt.Errorf("--%s is %d: want 1 or more", name, size)
		}
	}
	if changed("ttl") && (s.ttl%time.Second != 0 || s.ttl < engine.MinTTL*time.Second || s.ttl > engine.MaxTTL*time.Second) {
		return fmt.Errorf("--ttl is %v: want whole seconds, from %ds to %ds", s.ttl, engine.MinTTL, engine.MaxTTL)
	}
	r.TTLSeconds = cmp.Or(int(s.ttl/time.Second), r.TTLSeconds)
	r.Role, r.Connector = cmp.Or(engine.Role(s.role), r.Role), cmp.Or(engine.Connector(s.connector), r.Connector)
	r.Endpoint = strings.TrimSpace(cmp.Or(s.endpoint, r.Endpoint))
	r.Model.Name, r.Model.Revision = cmp.Or(s.model, r.Model.Name), cmp.Or(s.revision, r.Model.Revision)
	r.Parallel.DP, r.Parallel.PP, r.Parallel.TP = cmp.Or(s.dp, r.Parallel.DP), cmp.Or(s.pp, r.Parallel.PP), cmp.Or(s.tp, r.Parallel.TP)
	if changed("workerless") {
		r.Workerless = s.workerless
	}
	labels, err := operate.ParseLabels(s.labels)
	if err != nil {
		return err
	}
	if r.Labels == nil && len(labels) > 0 {
		r.Labels = labels
	}
	maps.Copy(r.Labels, labels)
	if s.bootstrap != "" {
		r.Bootstrap, err = parseBootstrap(s.bootstrap)
	}
	return err
}

// parseBootstrap leaves the host empty for the endpoint's.
func parseBootstrap(given string) (*engine.HostPort, error) {
	host, digits, err := net.SplitHostPort(given)
	if err != nil {
		digits = given
	}
	port, err := strconv.Atoi(digits)
	if err != nil || port == 0 {
		return nil, fmt.Errorf("--bootstrap is %q: want host:port, or a port when there is an endpoint", given)
	}
	return &engine.HostPort{Host: host, Port: port}, nil
}
