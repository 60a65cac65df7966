// Package agent keeps an engine registered from outside it: as the engine's
// parent process, or as a sidecar.
package agent

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"reflect"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

// NoHealthURL is the HealthURL of an engine that is always ready.
const NoHealthURL = "none"

// Config says which engine to register, and how to observe it.
type Config struct {
	Name string
	// Spec has no defaults filled in, as a mirror may supply sizes. Without a role,
	// the engine registers itself and the agent joins that boot.
	Spec       engine.Spec
	Workers    []engine.Worker
	TTLSeconds int
	// Mirror, if set, names the bootstrap server that has the workers.
	Mirror mirror.Kind

	// HealthURL defaults to /health under the endpoint.
	HealthURL string
	// Interval is the time between probes of the engine.
	Interval time.Duration
	// Command is the engine. Without it the agent is a sidecar.
	Command []string
	// Env is added to the engine's environment.
	Env []string
	// DrainDelay is the least time between a SIGTERM and passing it on, and DrainTimeout the
	// longest that the engine's work can make it.
	DrainDelay, DrainTimeout time.Duration
	// APIKey is the engine's, for its own routes.
	APIKey string

	// BootID, BootIDFile and Rendezvous each supply the boot id, which is otherwise random.
	BootID, BootIDFile, Rendezvous string
	// NodeRank is this node's place in a multi-node engine.
	NodeRank int
	// Secret is the agent's credential, from which a sidecar derives its lease.
	Secret string
	Log    *slog.Logger
}

func (c *Config) selfRegisters() bool { return c.Spec.Role == "" }
func (c *Config) isSidecar() bool     { return len(c.Command) == 0 }

// Prepare fills in defaults, and refuses what could never be registered. It must
// succeed before Run, so that a mistake shows before the engine has loaded.
func (c *Config) Prepare() error {
	if c.Name == "" {
		return errors.New("the engine has no name: give --name, or name in the file")
	}
	if err := engine.CheckName("--name", c.Name); err != nil {
		return err
	}
	switch {
	case c.Interval <= 0:
		return fmt.Errorf("--health-interval is %v: want more than 0", c.Interval)
	case c.DrainDelay < 0:
		return fmt.Errorf("--drain-delay is %v: want 0 or more", c.DrainDelay)
	case c.DrainTimeout < 0:
		return fmt.Errorf("--drain-timeout is %v: want 0 or more", c.DrainTimeout)
	}
	for _, step := range []func() error{c.prepareBoot, c.prepareMirror, c.checkSpec, c.prepareHealth} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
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
	case c.NodeRank > 0 && cmp.Or(c.BootID, c.BootIDFile, c.Rendezvous) == "":
		return fmt.Errorf("node %d would supersede node 0 with a boot of its own: give all nodes one --boot-id, or --rendezvous", c.NodeRank)
	}
	return nil
}

func (c *Config) prepareMirror() error {
	if c.Mirror == "" || c.selfRegisters() {
		return nil
	}
	s := &c.Spec
	role, err := engine.ParseRole("role", string(s.Role))
	if err != nil {
		return err
	}
	s.Connector = cmp.Or(s.Connector, c.Mirror.Connector())
	switch {
	case !strings.EqualFold(strings.TrimSpace(string(s.Connector)), string(c.Mirror.Connector())):
		return fmt.Errorf("connector is %q, but --mirror %s is for %s", s.Connector, c.Mirror, c.Mirror.Connector())
	case len(c.Workers) > 0:
		return errors.New("the file lists workers, but --mirror reads them from the engine: remove one or the other")
	case role == engine.Decode: // Only prefill engines have a bootstrap server.
		c.Mirror, s.Workerless = "", true
		return nil
	case s.Workerless:
		return errors.New("a workerless engine has no ranks for --mirror to read: remove one or the other")
	case c.Mirror == mirror.Mooncake && s.Parallel.TP == 0:
		return errors.New("--mirror vllm-mooncake needs the engine's sizes, as its server does not tell them: give --tp, and --dp and --pp if they are over 1")
	case s.Bootstrap != nil:
		return nil
	}
	at, ok := s.EndpointAddress()
	if !ok {
		return errors.New("--mirror needs the bootstrap server's address: give --bootstrap, or an --endpoint such as http://192.0.2.10:8100")
	}
	s.Bootstrap = &engine.HostPort{Host: at.Host, Port: mirror.DefaultPort}
	return nil
}

func (c *Config) checkSpec() error {
	spec := c.Spec
	if c.selfRegisters() {
		switch {
		case c.Mirror != "" || len(c.Workers) > 0 || !reflect.DeepEqual(spec, engine.Spec{Endpoint: spec.Endpoint}):
			return errors.New("the engine has no role: give --role, or no spec at all for an engine that registers itself")
		case c.isSidecar():
			return errors.New("a sidecar needs a spec: give -f, or --role and --model; or put an engine command after --")
		}
		spec.Role, spec.Model.Name = engine.Both, "not known yet" // The endpoint and TTL are still checked.
	}
	_, err := c.registration(spec, c.Workers)
	return err
}

// registration checks and normalizes a body. Its ids are placeholders, and limits
// on size are left to the server, whose flags set them.
func (c *Config) registration(spec engine.Spec, workers []engine.Worker) (engine.Registration, error) {
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: c.TTLSeconds, Spec: spec}
	r.Workers = append(r.Workers, workers...)
	err := r.Normalize(engine.Limits{Workers: 1 << 20, Addresses: 1 << 30, PayloadBytes: 1 << 30})
	return r, err
}

func (c *Config) prepareHealth() error {
	endpoint := strings.TrimRight(strings.TrimSpace(c.Spec.Endpoint), "/")
	switch {
	case c.HealthURL == "" && endpoint != "":
		c.HealthURL = endpoint + "/health"
	case strings.EqualFold(c.HealthURL, NoHealthURL):
		c.HealthURL = ""
	}
	if c.HealthURL == "" {
		if c.isSidecar() && c.Mirror == "" {
			return errors.New("a sidecar could not tell that the engine has died: give --endpoint, --health-url or --mirror")
		}
		return nil
	}
	if u, err := url.Parse(c.HealthURL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return fmt.Errorf("the health URL is %q: give --health-url an http or https URL, or %q", c.HealthURL, NoHealthURL)
	}
	return nil
}
