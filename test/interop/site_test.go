//go:build interop

package interop

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// site is a real registry, and stand-ins that run in the test's process and register themselves.
type site struct {
	t        *testing.T
	registry *registrytest.Server
	fleet    *enginetest.Fleet
	running  map[string]*enginetest.Engine
	leases   map[string]string
	// all has the stopped stand-ins too.
	all []*enginetest.Engine
	// options are what all stand-ins have in common.
	options enginetest.Options
	// ttl is that of the next registration, in seconds. Nothing renews it.
	ttl int
}

func newSite(t *testing.T, c routerCase) *site {
	registry := registrytest.Start(t, registrytest.Options{})
	return &site{
		t: t, registry: registry, fleet: enginetest.NewFleet(t, registry.URL), ttl: engine.MaxTTL,
		running: map[string]*enginetest.Engine{}, leases: map[string]string{}, options: enginetest.Options{Connector: c.connector},
	}
}

// start runs stand-ins with names such as pA1: the role (p, d, or r for both), the revision and anything.
func (s *site) start(names string) {
	for name := range strings.FieldsSeq(names) {
		s.register(name, specOf(s.startUnregistered(name).Options))
	}
}

func (s *site) startUnregistered(name string) *enginetest.Engine {
	role := map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode, 'r': engine.Both}[name[0]]
	o := enginetest.NewOptions(s.t, role, s.options.Connector)
	o.Model, o.Revision, o.APIKey, o.HealthTime = s.options.Model, name[1:2], s.options.APIKey, s.options.HealthTime
	s.running[name] = enginetest.Start(s.t, o)
	s.all = append(s.all, s.running[name])
	return s.running[name]
}

func specOf(o enginetest.Options) engine.Spec {
	spec := engine.Spec{
		Role: o.Role, Connector: o.Connector, Endpoint: o.URL(), Workerless: true,
		Model: engine.Model{Name: cmp.Or(o.Model, enginetest.Model), Revision: o.Revision},
	}
	if o.BootstrapPort != 0 {
		spec.Bootstrap = &engine.HostPort{Host: "127.0.0.1", Port: o.BootstrapPort}
	}
	return spec
}

func (s *site) register(name string, spec engine.Spec) {
	s.t.Helper()
	s.leases[name] = uuid.NewString()
	reg := &engine.Registration{BootID: uuid.NewString(), Lease: s.leases[name], TTLSeconds: s.ttl, Spec: spec}
	_, err := s.fleet.Publish(s.t.Context(), name, reg)
	testkit.Check(s.t, err)
}

// stop does what an agent does: it drains the engine, lets the router see that, and ends it.
func (s *site) stop(name string, r *realRouter) {
	s.t.Helper()
	_, err := s.fleet.Drain(s.t.Context(), name, engine.DrainRequest{})
	testkit.Check(s.t, err)
	s.until("the router has dropped "+name, func() bool { return !slices.Contains(r.routed(), name) })
	time.Sleep(drainDelay)
	s.running[name].Stop()
	testkit.Check(s.t, s.fleet.Release(s.t.Context(), s.leases[name], engine.ReasonStopped))
	delete(s.running, name)
}

// drainDelay lets the requests end that the router had already sent.
const drainDelay = 300 * time.Millisecond

func (s *site) until(what string, condition func() bool) {
	s.t.Helper()
	testkit.Eventually(s.t, what, func() bool {
		time.Sleep(20 * time.Millisecond)
		return condition()
	})
}

func (s *site) wrong() (n int) {
	for _, e := range s.all {
		n += e.Wrong()
	}
	return n
}

// realRouter is a router's process.
type realRouter struct {
	*site
	routerCase
	url string
	// restart kills the router, and starts an empty one.
	restart func()
}

func (s *site) router(c routerCase, flags ...string) *realRouter {
	return s.routerWith(nil, c, flags...)
}

func (s *site) routerWith(env []string, c routerCase, flags ...string) *realRouter {
	port := testkit.FreePort(s.t)
	command := slices.Concat(c.command, []string{"--policy", "random"}, flags)
	process := startRouter(s.t, port, command, env...)
	return &realRouter{s, c, "http://" + testkit.Address(port), func() {
		process.Kill()
		process = startRouter(s.t, port, command, env...)
	}}
}

func (r *realRouter) feed(flags ...string) *enginetest.Process {
	return r.fleet.Run(append([]string{"feed", r.kind, r.url}, flags...)...)
}

// routed returns the names of the stand-ins that the router would pick, and the URLs of any other workers.
func (r *realRouter) routed() []string {
	engines := map[string]enginetest.Options{}
	for name, e := range r.running {
		engines[name] = e.Options
	}
	return (&deployment{t: r.t, url: r.url, engines: engines}).workers()
}

func (r *realRouter) await(names string) {
	r.t.Helper()
	want := slices.Sorted(strings.FieldsSeq(names))
	r.until("the router has "+names, func() bool { return slices.Equal(slices.Compact(r.routed()), want) })
}

// serves sends requests one after another, and fails the test unless all succeed.
func (r *realRouter) serves() {
	r.t.Helper()
	for range 40 {
		testkit.Check(r.t, complete(r.url))
	}
	if n := r.wrong(); n > 0 {
		r.t.Errorf("%d requests reached a wrong pair or model", n)
	}
}

// addUnpooled adds a stand-in as a feed would that has no filter and sets no pool label.
func (r *realRouter) addUnpooled(name string) {
	r.t.Helper()
	s, o := r.fleet.Await(name, engine.Ready), r.running[name].Options
	w := object{"url": o.URL(), "worker_type": o.Role, "labels": object{
		"kvregistry_owner": "default", "kvregistry_boots": fmt.Sprintf("%s/%s/%d", name, s.BootID, s.Generation),
	}}
	if o.BootstrapPort != 0 {
		w["bootstrap_port"] = o.BootstrapPort
	}
	if status, reply := testkit.Send(r.t.Context(), http.MethodPost, r.url+"/workers", w); status/100 != 2 {
		r.t.Fatalf("adding %s: %d %s", name, status, reply)
	}
}
