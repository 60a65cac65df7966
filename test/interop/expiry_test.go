//go:build interop

package interop

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

const lapsingTTL = 2 * time.Second

func TestRoutersKeepAFleetWhoseAgentsLoseTheRegistry(t *testing.T) {
	t.Parallel()
	for _, c := range allRouters() {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			d := deployLapsing(t, c)
			d.serveThrough("agents cut off", d.agentsPath.BlackHole, "p0")
			d.agentsPath.Heal()
			d.awaitEngines(engine.Ready)
			d.serveThrough("token withdrawn", func() { d.writeTokens(d.withoutAgents) }, "d0")
			d.writeTokens(d.withAgents)
			d.awaitEngines(engine.Ready)
			d.failWithoutProbes()
		})
	}
}

// lapsingDeployment can take the registry from its agents, and leave it to the feed.
type lapsingDeployment struct {
	*deployment
	agentsPath *testkit.HTTPProxy
	// alive names the engines that have not been killed.
	alive                     []string
	tokenFile, feedToken      string
	withAgents, withoutAgents string
}

func deployLapsing(t *testing.T, c routerCase) *lapsingDeployment {
	d := &lapsingDeployment{alive: []string{"p0", "p1", "d0", "d1"}, tokenFile: filepath.Join(t.TempDir(), "tokens")}
	d.deployment = &deployment{
		routerCase: c, t: t, port: testkit.FreePort(t), engines: map[string]enginetest.Options{}, agents: map[string]*enginetest.Process{},
	}
	grant := func(role api.Role) (secret, file string) {
		secret, err := token.Add(d.tokenFile, api.Grant{Name: string(role), Role: role, Namespaces: []string{"default"}})
		testkit.Check(t, err)
		return secret, testkit.ReadFile(t, d.tokenFile)
	}
	var agentToken string
	d.feedToken, d.withoutAgents = grant(api.Router)
	agentToken, d.withAgents = grant(api.Worker)
	d.registry = registrytest.Start(t, registrytest.Options{TokenFile: d.tokenFile})
	d.fleet, d.url = enginetest.NewFleet(t, d.registry.URL), "http://"+testkit.Address(d.port)
	d.fleet.Client = enginetest.Connect(t, client.Options{Servers: []string{d.registry.URL}, Token: d.feedToken})
	d.agentsPath = testkit.NewHTTPProxy(t, d.registry.URL)
	d.startRouter()
	d.feed = d.fleet.Run("feed", d.kind, d.url, "--token", d.feedToken)
	for _, name := range d.alive {
		o := enginetest.NewOptions(t, map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode}[name[0]], c.connector)
		flags := append(o.Flags(), "--server", d.agentsPath.URL, "--token", agentToken,
			"--ttl", lapsingTTL.String(), "--health-interval", "500ms")
		d.engines[name], d.agents[name] = o, d.fleet.Agent(name, flags, enginetest.Command(o))
	}
	d.awaitWorkers(d.alive...)
	d.awaitService()
	return d
}

func (d *lapsingDeployment) writeTokens(text string) {
	testkit.Check(d.t, os.WriteFile(d.tokenFile, []byte(text), 0o600))
}

func (d *lapsingDeployment) awaitEngines(state engine.State) {
	d.t.Helper()
	for _, name := range d.alive {
		d.fleet.Await(name, state, func(s *engine.Summary) bool { return !s.EndedForGood() })
	}
}

// serveThrough starts the fault, keeps every lease lapsed for ten TTLs, and then kills an engine.
// Its agent cannot report that, so only the probes can take it out.
func (d *lapsingDeployment) serveThrough(what string, fault func(), victim string) {
	d.expectNoFailure(what, func(*load) {
		fault()
		d.awaitEngines(engine.Down)
		time.Sleep(10 * lapsingTTL)
		d.awaitEngines(engine.Down)
	})
	d.feed.Await("have lapsed, so it stays only while it answers probes")
	if !d.hasWorkers(d.alive...) {
		d.t.Fatalf("%s: the router has only %v", what, d.workers())
	}
	d.alive = slices.DeleteFunc(d.alive, func(name string) bool { return name == victim })
	d.count(what+", killing "+victim, func(l *load) {
		d.awaitTraffic(victim)
		killed := time.Now()
		d.agents[victim].KillEngine()
		// The router's own health checks would also take it out of the healthy workers, in time.
		d.feed.Await(d.engines[victim].URL() + `".*removing a worker`)
		d.awaitWorkers(d.alive...)
		d.t.Logf("%s, %s: %s left after %v", d.name, what, victim, time.Since(killed).Round(10*time.Millisecond))
		l.more(20)
	})
	d.fleet.Await(victim, engine.Down, func(s *engine.Summary) bool { return s.Reason == engine.ReasonExpired })
	d.expectNoFailure(what+", after the kill", func(l *load) { l.more(100) })
}

// failWithoutProbes is the control.
func (d *lapsingDeployment) failWithoutProbes() {
	d.feed.Terminate()
	d.feed = d.fleet.Run("feed", d.kind, d.url, "--token", d.feedToken, "--on-expiry", "remove")
	d.awaitService()
	l := d.count("agents cut off, with --on-expiry remove", func(*load) {
		d.agentsPath.BlackHole()
		d.awaitEngines(engine.Down)
		time.Sleep(lapsingTTL)
	})
	d.awaitWorkers()
	if l.failed.Load() == 0 {
		d.t.Error("no request failed, so this test cannot tell whether the probes work")
	}
}
