package enginetest

import (
	"cmp"
	"os"
	"slices"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// Fleet is a test's handle on one namespace of a registry.
type Fleet struct {
	*client.Client
	t   testing.TB
	env []string
}

// NewFleet uses the default namespace of the registry at url.
func NewFleet(t testing.TB, url string) *Fleet {
	t.Helper()
	// An agent that is killed leaves its socket behind, and the test's own folder has too long a path for one.
	sockets, err := os.MkdirTemp("", "fleet")
	testkit.Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(sockets) })
	env := []string{"KVREGISTRY_SERVER=" + url, "TMPDIR=" + sockets}
	return &Fleet{Client: Connect(t, client.Options{Servers: []string{url}}), t: t, env: env}
}

// Connect returns a client of the default namespace, which is closed when the test ends.
func Connect(t testing.TB, options client.Options) *client.Client {
	t.Helper()
	options.Namespace = "default"
	c, err := client.New(options)
	testkit.Check(t, err)
	t.Cleanup(c.Close)
	return c
}

// Run starts the kvregistry binary as a client of the registry.
func (f *Fleet) Run(args ...string) *Process {
	f.t.Helper()
	return Run(f.t, f.env, append([]string{registrytest.Binary(f.t)}, args...)...)
}

// Agent starts an agent with a short health interval. Without a command, it is a sidecar.
func (f *Fleet) Agent(name string, flags, command []string) *Process {
	f.t.Helper()
	if len(command) > 0 {
		command = append([]string{"--"}, command...)
	}
	return f.Run(slices.Concat([]string{"agent", "--name", name, "--health-interval", "100ms"}, flags, command)...)
}

// Await waits until the named engine is in the state and meets the conditions.
func (f *Fleet) Await(name string, state engine.State, conditions ...func(*engine.Summary) bool) (s *engine.Summary) {
	f.t.Helper()
	met := false
	defer func() {
		if !met {
			f.t.Logf("%s was last seen as %+v", name, s)
		}
	}()
	testkit.Eventually(f.t, name+" is "+string(state), func() bool {
		s, _, _ = f.Get(f.t.Context(), name)
		met = s != nil && s.State == state &&
			!slices.ContainsFunc(conditions, func(holds func(*engine.Summary) bool) bool { return !holds(s) })
		return met
	})
	return s
}

// After is the condition that the boot is a later one than old.
func After(old *engine.Summary) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return s.BootID != old.BootID && s.Generation > old.Generation }
}

// Flags are the agent's flags for a stand-in.
func (o Options) Flags() []string {
	flags := []string{
		"--role", string(o.Role), "--model", cmp.Or(o.Model, Model), "--connector", string(o.Connector), "--endpoint", o.URL(),
	}
	if o.Revision != "" {
		flags = append(flags, "--revision", o.Revision)
	}
	switch {
	case o.BootstrapPort == 0:
		return append(flags, "--workerless")
	case o.Connector == engine.Mooncake:
		return append(flags, "--mirror", "vllm-mooncake", "--tp", "1", "--bootstrap", o.address(o.BootstrapPort))
	default:
		return append(flags, "--mirror", "sglang", "--bootstrap", o.address(o.BootstrapPort))
	}
}

// NewOptions picks free ports. A prefill engine gets a bootstrap server if its connector has one.
func NewOptions(t testing.TB, role engine.Role, connector engine.Connector) Options {
	t.Helper()
	o := Options{Role: role, Connector: connector, Port: testkit.FreePort(t)}
	if role == engine.Prefill && connector != engine.NIXL {
		o.BootstrapPort = testkit.FreePort(t)
	}
	return o
}
