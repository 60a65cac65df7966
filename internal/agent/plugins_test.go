package agent_test

import (
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

// The Python tests expect the same ids after each switch of role.
var pluginBoots = []string{
	"11111111-2222-4333-8444-555555555555", "556de27c-dd7e-58cb-8591-15484640a139", "73c922ba-2fde-5dea-a0ab-237900749d2f", "a349f78d-7217-5b9c-90bd-adcce166eaa0",
}

// plugIn stands in for a plug-in that publishes the first of tp ranks.
func plugIn(t *testing.T, fleet *enginetest.Fleet, e *enginetest.Engine, bootID string, role engine.Role, tp int) {
	r, err := fleet.Register(t.Context(), "e0", engine.Registration{
		BootID: bootID, Lease: uuid.NewString(),
		Spec:    engine.Spec{Role: role, Connector: engine.SGLang, Endpoint: e.URL(), Model: engine.Model{Name: "the plug-in's"}, Parallel: engine.Parallel{TP: tp}},
		Workers: []engine.Worker{{Host: "127.0.0.1", Ports: map[string]int{"zmq": 1}, KVBaseAddrs: []engine.Address{0x1000}}},
	})
	testkit.Check(t, err)
	t.Cleanup(r.Abandon)
}

// startLoading starts an agent for an SGLang stand-in that is not healthy yet.
func startLoading(t *testing.T, fleet *enginetest.Fleet, role engine.Role) (*enginetest.Engine, *enginetest.Process) {
	e := startSGLang(t, role, recorded{})
	e.Unhealthy.Store(true)
	return e, fleet.Agent("e0", []string{"--boot-id", pluginBoots[0], "--drain-delay", "1h"}, sglangCommand(t, e))
}

func isBoot(id string) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return s.BootID == id }
}

func TestThePluginsAreAskedForOnlyWithoutASpec(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	const sglang = "python -m sglang.launch_server --model m --disaggregation-mode decode"
	for _, c := range []struct {
		flags, variable string
		want            bool
	}{
		{"", "", true}, {"--name d0 --label zone=a --ttl 5s --endpoint http://127.0.0.1:30000", "", true},
		{"", "KVREGISTRY_PLUGINS=off", false}, {"--model m", "", false}, {"--mirror sglang", "", false}, {"--health-url none", "", false},
	} {
		agent, _ := flagless(fleet, 0, strings.Fields(c.flags+" --dry-run"), stockCommand(t, c.variable+" "+sglang))
		if code := agent.Wait(); code != 0 || strings.Contains(agent.Output(), "gets KVREGISTRY_PLUGINS=on") != c.want {
			t.Errorf("%+v: exit %d and %s", c, code, agent.Output())
		}
	}
}

func TestAnEngineWithoutThePackageIsRegisteredByTheAgent(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startSGLang(t, engine.Decode, recorded{})
	agent := fleet.Agent("e0", []string{"--label", "zone=a"}, sglangCommand(t, e))
	agent.Await("KVREGISTRY_PLUGINS=on\n")
	agent.Await(regexp.QuoteMeta(`KVREGISTRY_LABELS={"zone":"a"}`))
	if s := fleet.Await("e0", engine.Ready); !s.Workerless || len(s.Warnings) > 0 {
		t.Errorf("got %+v", s)
	}
}

func TestAPluginKeepsItsSpecAndRanksAndTheAgentDrainsThem(t *testing.T) {
	for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
		t.Run(string(role), func(t *testing.T) {
			fleet, _ := newFleet(t)
			e, agent := startLoading(t, fleet, role)
			fleet.Await("e0", engine.Incomplete)
			plugIn(t, fleet, e, pluginBoots[0], role, 1)
			fleet.Await("e0", engine.Unready, because(engine.ReasonStarting))
			e.Unhealthy.Store(false)
			agent.Await("a plug-in has registered")
			fleet.Await("e0", engine.Ready)
			agent.Signal(syscall.SIGTERM)
			fleet.Await("e0", engine.Draining)
			got, _, err := fleet.Lookup(t.Context(), client.LookupQuery{Name: "e0"})
			if err != nil || len(got.Engine.Warnings) > 0 || len(got.Workers) != 1 || len(got.Workers[0].KVBaseAddrs) != 1 {
				t.Errorf("got %+v, %v", got, err)
			}
		})
	}
}

func TestAnAgentLeavesAPluginTimeAfterAnOutage(t *testing.T) {
	direct, registry := newFleet(t)
	proxy := testkit.NewHTTPProxy(t, registry.URL)
	e, agent := startLoading(t, enginetest.NewFleet(t, proxy.URL), engine.Decode)
	direct.Await("e0", engine.Incomplete)
	proxy.Cut()
	agent.Await("cannot look for the engine's own registration")
	e.Unhealthy.Store(false)
	agent.Await("the engine is ready")
	stillAway, searches := time.Now(), proxy.Count("GET ")
	testkit.Eventually(t, "another search has failed", func() bool { return proxy.Count("GET ") > searches+1 })
	proxy.Heal()
	direct.Await("e0", engine.Ready)
	if left := time.Since(stillAway); left < 4*time.Second {
		t.Errorf("a plug-in had only %v to get through", left)
	}
}

func TestAnEngineWithPluginsInOnlySomeRanksBecomesReadyAsStock(t *testing.T) {
	fleet, _ := newFleet(t)
	e, _ := startLoading(t, fleet, engine.Prefill)
	plugIn(t, fleet, e, pluginBoots[0], engine.Prefill, 2)
	e.Unhealthy.Store(false)
	s := fleet.Await("e0", engine.Ready, warnsOf("only some ranks"))
	if s.BootID == pluginBoots[0] || s.Model.Name != enginetest.RecordedModel || s.Replicas[0].Ports["zmq"] != e.RankPort(0) {
		t.Errorf("got %+v", s)
	}
}

func TestTheAgentFollowsAPluginThroughSwitchesOfRole(t *testing.T) {
	fleet, _ := newFleet(t)
	e, agent := startLoading(t, fleet, engine.Prefill)
	plugIn(t, fleet, e, pluginBoots[0], engine.Prefill, 1)
	e.Unhealthy.Store(false)
	agent.Await("a plug-in has registered")

	e.SwitchRole(engine.Decode)
	fleet.Await("e0", engine.Incomplete, isBoot(pluginBoots[1]))
	plugIn(t, fleet, e, pluginBoots[1], engine.Decode, 1)
	fleet.Await("e0", engine.Ready, isBoot(pluginBoots[1]))

	// There and back between two probes. Only the agent's lease can make the new boot unready.
	plugIn(t, fleet, e, pluginBoots[3], engine.Decode, 1)
	e.Unhealthy.Store(true)
	fleet.Await("e0", engine.Unready, isBoot(pluginBoots[3]))
}
