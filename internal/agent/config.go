// Package agent keeps an engine registered from outside it: as the engine's
// parent process, or as a sidecar. Probes and plug-ins feed one wanted
// registration, and one loop syncs that with the registry.
package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/url"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/sglang"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/vllm"
	"github.com/kvregistry/kvregistry/internal/podref"
)

// NoHealthURL is the HealthURL of an engine that is always ready.
const NoHealthURL = "none"

// The values of OnSuperseded.
const (
	Stay = "stay"
	Exit = "exit"
)

var kinds = stock.Kinds{sglang.Kind{}, vllm.Kind{}}

// Config says which engine to register, and how to observe it.
type Config struct {
	// Name defaults to the endpoint's host and port.
	Name string
	// Spec has what the operator gave, with no defaults filled in. The agent learns the rest.
	Spec engine.Spec
	// Sources names the flag that gave each field of Spec, and under "" the file that gave the others.
	Sources map[string]string
	Workers []engine.Worker
	// AwaitsRanks says that the engine's own processes register its ranks.
	AwaitsRanks bool
	TTLSeconds  int
	// Mirror, if set, names the bootstrap server that has the workers.
	Mirror string

	// HealthURL defaults to /health under the endpoint.
	HealthURL string
	// Interval is the time between probes of the engine.
	Interval time.Duration
	// Command is the engine. Without it the agent is a sidecar.
	Command []string
	// ClientEnv has the variables with which an engine that is a client itself reaches the registry.
	ClientEnv map[string]string
	// DrainDelay is the least time between a SIGTERM and passing it on, and DrainTimeout the longest
	// that the engine's work can make it. The wait also ends after DrainStall without a token.
	DrainDelay, DrainTimeout, DrainStall time.Duration
	// HealthListen, if set, is where the agent serves /healthz and /readyz. The first fails after HungAfter without health.
	HealthListen string
	HungAfter    time.Duration
	// OnSuperseded is Stay or Exit.
	OnSuperseded string
	// APIKey is the engine's, for its own routes.
	APIKey string

	// BootID, BootIDFile and Rendezvous each supply the boot id, which is otherwise random.
	BootID, BootIDFile, Rendezvous string
	// NodeRank is this node's place in a multi-node engine.
	NodeRank int
	// Node defaults to the host name, and Interface to the one on the route to RegistryHosts.
	Node, Interface string
	RegistryHosts   []string
	// Pod, as NAMESPACE/NAME, and PodUID become labels of the spec.
	Pod, PodUID string
	// Secret is the agent's credential, from which a sidecar derives its lease.
	Secret string
	Log    *slog.Logger

	// engine is what the command line tells, and warnings what else was amiss before the start.
	engine   *stock.Engine
	warnings []string
	logged   map[string]bool
	mirror   *stock.Bootstrap
	networks
	// env has what the agent adds to the engine's environment, and plugins says that this turns a plug-in on.
	env     map[string]string
	plugins bool
}

func (c *Config) isSidecar() bool { return len(c.Command) == 0 }

// sharesBoot reports whether the engine may have other nodes.
func (c *Config) sharesBoot() bool { return cmp.Or(c.BootID, c.BootIDFile, c.Rendezvous) != "" }

// selfRegisters reports whether the engine may register its own spec, under the agent's boot id.
func (c *Config) selfRegisters() bool { return c.engine.SelfRegisters && c.Spec.Role == "" }

// hasSpec reports whether the operator gave enough to register the engine.
func (c *Config) hasSpec() bool { return c.Spec.Role != "" && c.Spec.Model.Name != "" }

// givesMoreThanLabels reports whether the operator gave any of the spec but the endpoint and labels.
func (c *Config) givesMoreThanLabels() bool {
	return !reflect.DeepEqual(c.Spec, engine.Spec{Endpoint: c.Spec.Endpoint, Labels: c.Spec.Labels})
}

// isLiteral reports whether the spec is registered just as it was given. Other
// processes may register ranks under such a spec, and must send the same one.
func (c *Config) isLiteral() bool {
	if !c.hasSpec() || c.Mirror != "" || c.Spec.Workerless {
		return false
	}
	return len(c.Workers) > 0 || c.AwaitsRanks || c.Spec.Role.Produces() && c.engine.SelfRegisters
}

// canAsk reports whether the agent can tell when the engine is up, and where to ask it.
func (c *Config) canAsk() bool {
	return c.HealthURL != "" && strings.HasPrefix(strings.ToLower(c.Spec.Endpoint), "http") && c.NodeRank == 0
}

func (c *Config) logOnce(warnings []string) {
	for _, warning := range warnings {
		if !c.logged[warning] {
			c.Log.Warn(warning)
		}
		c.logged[warning] = true
	}
}

// Prepare fills in defaults, and refuses what could never be registered. It must
// succeed before Run, so that a mistake shows before the engine has loaded.
func (c *Config) Prepare() error {
	c.logged, c.env = map[string]bool{}, map[string]string{}
	for _, step := range []func() error{
		c.checkFlags, c.readCommand, c.prepareBoot, c.preparePod, c.prepareEndpoint, c.prepareGiven, c.prepareName, c.prepareHealth,
		c.prepareNode, c.prepareRankAddress, c.preparePlugins, c.checkSpec,
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func (c *Config) checkFlags() (err error) {
	for flag, value := range map[string]time.Duration{
		"drain-delay": c.DrainDelay, "drain-timeout": c.DrainTimeout, "drain-stall": c.DrainStall,
	} {
		if value < 0 {
			return fmt.Errorf("--%s is %v: want 0 or more", flag, value)
		}
	}
	c.OnSuperseded = strings.ToLower(strings.TrimSpace(c.OnSuperseded))
	_, port, _ := net.SplitHostPort(c.HealthListen)
	switch {
	case c.Interval <= 0:
		return fmt.Errorf("--health-interval is %v: want more than 0", c.Interval)
	case c.HungAfter <= 0:
		return fmt.Errorf("--hung-after is %v: want more than 0", c.HungAfter)
	case c.HealthListen != "" && port == "":
		return fmt.Errorf("--health-listen is %q: want host:port, or :port for every address", c.HealthListen)
	case c.OnSuperseded != Stay && c.OnSuperseded != Exit:
		return fmt.Errorf("--on-superseded is %q: want %s or %s", c.OnSuperseded, Stay, Exit)
	case c.OnSuperseded == Exit && c.isSidecar():
		return errors.New("--on-superseded exit needs an engine command: a sidecar cannot stop its engine")
	case c.Mirror != "":
		c.mirror, err = kinds.BootstrapNamed(c.Mirror)
	}
	return err
}

func (c *Config) readCommand() (err error) {
	c.engine, err = kinds.Read(c.Command, os.Getenv)
	if err != nil && (c.Name == "" || errors.Is(err, stock.ErrCannotStart)) {
		return err
	}
	if err != nil { // The engine may read more than we do, and the operator has said what to call it.
		c.engine, c.warnings = kinds.Unknown(os.Getenv), append(c.warnings, err.Error())
	}
	c.APIKey, c.NodeRank = cmp.Or(c.APIKey, c.engine.APIKey), cmp.Or(c.NodeRank, c.engine.NodeRank)
	return nil
}

var notInName = regexp.MustCompile(`[^A-Za-z0-9.]+`)

// prepareName names the engine after its endpoint, as no two live engines share an endpoint.
func (c *Config) prepareName() error {
	at, hasEndpoint := c.Spec.EndpointAddress()
	switch {
	case c.Name != "":
	case c.engine.Name != "":
		c.Name, c.Sources["name"] = c.engine.Name, "the plug-in's settings"
	case hasEndpoint:
		address := fmt.Sprintf("%s-%d", strings.ToLower(at.Host), at.Port)
		c.Name, c.Sources["name"] = strings.TrimLeft(notInName.ReplaceAllString(address, "-"), "-"), "the endpoint"
	case c.engine.InShell:
		return errors.New("the agent cannot read the shell's script: put it inside the script, " +
			"as in sh -c '...; exec kvregistry agent -- vllm serve ...', or give --endpoint")
	default:
		return errors.New("the engine has no name, and no endpoint to name it after: give --endpoint or --name, the same on all its nodes")
	}
	return engine.CheckName("--name", c.Name)
}

func (c *Config) prepareBoot() error {
	if c.BootID != "" {
		id, err := engine.ParseUUID("--boot-id", c.BootID)
		if err != nil {
			return err
		}
		c.BootID = id
	}
	_, port, _ := net.SplitHostPort(c.Rendezvous)
	switch {
	case c.NodeRank < 0:
		return fmt.Errorf("--node-rank is %d: want 0 or more", c.NodeRank)
	case c.BootID != "" && cmp.Or(c.BootIDFile, c.Rendezvous) != "":
		return errors.New("give only one of --boot-id, --boot-id-file and --rendezvous")
	case c.BootIDFile != "" && !c.isSidecar():
		return errors.New("--boot-id-file is for a sidecar: an agent with a command makes the boot id and hands it down")
	case c.Rendezvous != "" && c.isSidecar():
		return errors.New("--rendezvous needs an engine command: a sidecar cannot hand the boot id down")
	case c.Rendezvous != "" && (port == "" || port == "0" || strings.HasPrefix(c.Rendezvous, ":")):
		return fmt.Errorf("--rendezvous is %q: want node 0's host:port", c.Rendezvous)
	case c.NodeRank > 0 && !c.sharesBoot():
		return fmt.Errorf("node %d would supersede node 0 with a boot of its own: give all nodes one --boot-id, or --rendezvous",
			c.NodeRank)
	}
	return nil
}

// preparePod names only node 0's pod, which has the endpoint, so that all nodes can share one command line.
func (c *Config) preparePod() error {
	if c.Pod == "" && c.PodUID == "" {
		return nil
	}
	pod, err := podref.Parse(c.Pod, c.PodUID)
	if err != nil || c.NodeRank > 0 {
		return err
	}
	labels := map[string]string{}
	maps.Copy(labels, c.Spec.Labels)
	maps.Copy(labels, pod.Labels())
	c.Spec.Labels, c.Sources["labels."+podref.LabelName], c.Sources["labels."+podref.LabelUID] = labels, "--pod", "--pod-uid"
	return nil
}

// prepareGiven checks the given spec by itself, and brings it to the form in which it is compared with the engine's.
func (c *Config) prepareGiven() (err error) {
	s := &c.Spec
	if s.Role != "" {
		s.Role, err = engine.ParseRole("role", string(s.Role))
		if err != nil {
			return err
		}
	}
	s.Connector = engine.Connector(strings.ToLower(strings.TrimSpace(string(s.Connector))))
	if b := s.Bootstrap; b != nil && b.Host == "" {
		at, ok := s.EndpointAddress()
		if !ok {
			return fmt.Errorf("--bootstrap is %d: want host:port, or a port when there is an endpoint", b.Port)
		}
		b.Host = at.Host
	}
	if _, err := c.registration(engine.Spec{Endpoint: s.Endpoint, Model: s.Model, Labels: s.Labels}, nil, true); err != nil {
		return err
	}
	if !c.hasSpec() && (len(c.Workers) > 0 || c.AwaitsRanks) {
		return errors.New("an engine whose ranks are listed, or register themselves, is registered just as given: " +
			"give --role and --model too")
	}
	if c.mirror == nil {
		return nil
	}
	return c.prepareMirror()
}

func (c *Config) prepareMirror() error {
	s := &c.Spec
	if s.Connector == "" && kinds.BootstrapOf(c.engine.Connector) == c.mirror {
		s.Connector, c.Sources["connector"] = c.engine.Connector, "the engine's command line"
	}
	if s.Connector == "" {
		s.Connector, c.Sources["connector"] = c.mirror.Connectors[0], "--mirror"
	}
	switch {
	case kinds.BootstrapOf(s.Connector) != c.mirror:
		return fmt.Errorf("connector is %q, but --mirror %s is for %s", s.Connector, c.mirror.Name, c.mirror.Connectors[0])
	case len(c.Workers) > 0:
		return errors.New("the file lists workers, but --mirror reads them from the engine: remove one or the other")
	case s.Role == engine.Decode: // Only prefill engines have a bootstrap server.
	case s.Workerless:
		return errors.New("a workerless engine has no ranks for --mirror to read: remove one or the other")
	case !c.mirror.TellsSizes && s.Parallel.TP == 0 && !c.engine.Recognized:
		return fmt.Errorf("--mirror %s needs the engine's sizes, as its server does not tell them: "+
			"give --tp, and --dp and --pp if they are over 1", c.mirror.Name)
	}
	return nil
}

// checkSpec asks by name for what neither the command line nor the running engine can tell.
func (c *Config) checkSpec() error {
	d, err := c.draft(accounts{engine: c.engine})
	if err != nil {
		return err
	}
	switch {
	case c.NodeRank > 0:
	case d.spec.Role == "" && !c.engine.SelfRegisters:
		return fmt.Errorf("the engine has no role, as %s: add that, or give --role", d.noRole)
	case c.canAsk():
	case c.isSidecar() && !d.isWhole():
		return errors.New("a sidecar needs a spec, or an engine to ask: " +
			"give --endpoint, or -f, or --role and --model; or put an engine command after --")
	case d.spec.Role == "" && c.givesMoreThanLabels():
		return errors.New("the engine has no role: give --role or --endpoint, or no spec at all for an engine that registers itself")
	case d.spec.Role != "" && !d.isWhole():
		return errors.New("model.name is not known: give --model, or an --endpoint at which to ask the engine")
	}
	if c.isSidecar() && c.HealthURL == "" && d.mirror == nil {
		return errors.New("a sidecar could not tell that the engine has died: give --endpoint, --health-url or --mirror")
	}
	if _, err := c.registration(d.spec, d.workers, !d.isWhole()); err != nil {
		return err
	}
	c.logOnce(slices.Concat(c.warnings, d.warnings, d.stockWarnings))
	return nil
}

// registration checks and normalizes a body. Its ids are placeholders, and limits
// on size are left to the server, whose flags set them.
func (c *Config) registration(spec engine.Spec, workers []engine.Worker, provisional bool) (engine.Registration, error) {
	r := engine.Registration{
		BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: c.TTLSeconds, Spec: spec, Provisional: provisional,
	}
	if spec.Bootstrap != nil { // Normalize writes to it, and a probe may be reading it.
		r.Bootstrap = new(*spec.Bootstrap)
	}
	if !provisional {
		r.Workers = slices.Clone(workers)
	}
	err := r.Normalize(engine.Limits{Workers: 1 << 20, Addresses: 1 << 30, PayloadBytes: 1 << 30})
	return r, err
}

func (c *Config) prepareHealth() error {
	switch {
	case c.HealthURL == "" && c.Spec.Endpoint != "":
		c.HealthURL = stock.DefaultHealthURL(c.Spec.Endpoint)
	case strings.EqualFold(c.HealthURL, NoHealthURL):
		c.HealthURL = ""
	}
	if c.HealthURL == "" {
		return nil
	}
	if u, err := url.Parse(c.HealthURL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return fmt.Errorf("the health URL is %q: give --health-url an http or https URL, or %q", c.HealthURL, NoHealthURL)
	}
	return nil
}

// atRank returns the Config of one DP rank of an engine that serves each on a port of its own.
func (c *Config) atRank(dp, portOffset int) *Config {
	rank := *c
	rank.Name = fmt.Sprintf("%s-dp%d", c.Name, dp)
	if at, ok := c.Spec.EndpointAddress(); ok {
		u, _ := url.Parse(c.Spec.Endpoint) // It has an address.
		u.Host = net.JoinHostPort(at.Host, strconv.Itoa(at.Port+portOffset))
		rank.Spec.Endpoint = u.String()
	}
	if c.HealthURL == stock.DefaultHealthURL(c.Spec.Endpoint) {
		rank.HealthURL = stock.DefaultHealthURL(rank.Spec.Endpoint)
	}
	return &rank
}

// portRanks returns a Config for each DP rank that the command line gives a port of its own.
func (c *Config) portRanks() (all []*Config) {
	if c.Spec.Endpoint == "" || c.selfRegisters() || c.isLiteral() {
		return nil
	}
	for offset, dp := range c.engine.PortRanks {
		all = append(all, c.atRank(dp, offset))
	}
	return all
}
