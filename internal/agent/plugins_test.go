package agent_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/socket/sockettest"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

const socketLine = `KVREGISTRY_AGENT=(\S+)\n`

// pluginOf is what a stand-in for a plug-in knows of some of an engine's tp ranks.
func pluginOf(role engine.Role, connector engine.Connector, tp int, ranks ...int) socket.Engine {
	e := socket.Engine{Spec: engine.Spec{
		Role: role, Connector: connector, Model: engine.Model{Name: "the plug-in's"}, Parallel: engine.Parallel{TP: tp},
		KV: engine.KV{Hash: "the plug-in's"},
	}}
	for _, rank := range ranks {
		e.Workers = append(e.Workers, engine.Worker{
			Rank: engine.Rank{TP: rank}, Host: "127.0.0.1", Ports: map[string]int{"zmq": 1 + rank}, KVBaseAddrs: []engine.Address{0x1000},
		})
	}
	return e
}

func hasPluginSpec(s *engine.Summary) bool { return s.KV.Hash != "" }

func reportTo(t *testing.T, agent *enginetest.Process, r socket.Report) (update func(socket.Report), end func()) {
	t.Helper()
	return sockettest.Report(t, agent.Await(socketLine), r)
}

// announced asks for its boot, as a plug-in does.
func announced(t *testing.T, agent *enginetest.Process, key socket.Key) (boot socket.Boot) {
	t.Helper()
	c := sockettest.Dial(agent.Await(socketLine))
	c.Timeout = testkit.WaitTimeout
	reply, err := c.Get(fmt.Sprintf("http://agent/boot?port_offset=%d&switches=%d", key.PortOffset, key.Switches))
	testkit.Check(t, err)
	defer reply.Body.Close()
	testkit.Check(t, json.NewDecoder(reply.Body).Decode(&boot))
	return boot
}

// startLoading starts an agent for an SGLang stand-in that is not healthy yet.
func startLoading(t *testing.T, fleet *enginetest.Fleet, role engine.Role, flags ...string) (*enginetest.Engine, *enginetest.Process) {
	e := startSGLang(t, role, recorded{})
	e.Unhealthy.Store(true)
	return e, fleet.Agent("e0", append(flags, "--drain-delay", "1h"), sglangCommand(t, e))
}

func isBoot(id string) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return s.BootID == id }
}

func TestThePluginsAreOnUnlessTheRanksComeFromElsewhere(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	const sglang = "python -m sglang.launch_server --model m --disaggregation-mode decode"
	for _, c := range []struct{ flags, variable, want string }{
		{"", "", "gets KVREGISTRY_PLUGINS=on"}, {"--model m --revision r --role decode --tp 1 --health-url none", "", "PLUGINS=on"},
		{"", "KVREGISTRY_PLUGINS=force", "PLUGINS=force"}, {"--mirror sglang", "", "plug-in is off, as --mirror"},
		{"--workerless", "", "plug-in is off, as a workerless"}, {"--role decode --model m --workerless=false", "", "register themselves"},
		{"", "KVREGISTRY_PLUGINS=off", "FIELD"},
	} {
		agent, _ := flagless(fleet, 0, strings.Fields(c.flags+" --dry-run"), stockCommand(t, c.variable+" "+sglang))
		code, output := agent.Wait(), agent.Output()
		if code != 0 || !strings.Contains(output, c.want) || strings.Contains(output, "PLUGINS=on") != strings.HasSuffix(c.want, "=on") {
			t.Errorf("%+v: exit %d and %s", c, code, output)
		}
	}
}

func TestTheOperatorsValuesAreMergedWithThePluginsAndWhatWasLearned(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startVLLM(t, engine.Prefill, recorded{})
	e.Unhealthy.Store(true)
	file := testkit.WriteFile(t, t.TempDir(), "spec.yaml", "kv: {fabric: rail-1}")
	agent := fleet.Agent("p0", []string{"--revision", "abc1234", "--role", "prefill", "-f", file},
		vllmCommand(t, "", e.Port, `{"kv_connector": "NixlConnector", "kv_role": "kv_both"}`))
	agent.Await("KVREGISTRY_PLUGINS=on\n")
	first := fleet.Await("p0", engine.Incomplete)
	reportTo(t, agent, socket.Report{Engine: pluginOf(engine.Both, engine.NIXL, 2, 0, 1)})
	fleet.Await("p0", engine.Unready, because(engine.ReasonStarting))
	e.Unhealthy.Store(false)
	s := fleet.Await("p0", engine.Ready, isBoot(first.BootID))
	got := fmt.Sprintln(s.Role, s.Model.Revision, s.KV.Fabric, s.Model.Name, s.Parallel.TP, s.Model.Layers, s.Workerless, s.Warnings)
	if want := "prefill abc1234 rail-1 the plug-in's 2 30 false []\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if boot := announced(t, agent, socket.Key{}); boot.Name != "p0" || boot.BootID != s.BootID {
		t.Errorf("the plug-in is told %+v", boot)
	}
}

func TestAllRanksOfANodeHaveTheAgentsOneLeaseAndItsTTL(t *testing.T) {
	direct, registry := newFleet(t)
	proxy := testkit.NewHTTPProxy(t, registry.URL)
	ttls := make(chan int, 100)
	proxy.Set(func(_ http.ResponseWriter, r *http.Request) bool {
		if lease, ok := strings.CutSuffix(r.URL.Path, "/renew"); ok {
			if renewed, err := direct.Renew(r.Context(), lease[strings.LastIndex(lease, "/")+1:]); err == nil {
				ttls <- renewed.TTLSeconds
			}
		}
		return false
	})
	e, agent := startLoading(t, enginetest.NewFleet(t, proxy.URL), engine.Decode, "--ttl", "45s")
	for rank := range 8 { // None of them says any more, as when it keeps the GIL.
		reportTo(t, agent, socket.Report{Engine: pluginOf(engine.Decode, engine.SGLang, 8, rank)})
	}
	direct.Await("e0", engine.Unready)
	e.Unhealthy.Store(false)
	direct.Await("e0", engine.Ready, hasPluginSpec)
	testkit.Eventually(t, "the agent renews", func() bool { return len(ttls) > 0 })
	status, err := direct.Status(t.Context())
	if ttl := <-ttls; err != nil || status.Leases != 1 || ttl != 45 || proxy.Count("GET /v1/namespaces/default/engines") > 1 {
		t.Errorf("got a TTL of %d, %d reads, %+v and %v", ttl, proxy.Count("GET "), status, err)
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

func TestAPluginsRanksCanBeLookedUpWhileTheAgentDrainsThem(t *testing.T) {
	for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
		t.Run(string(role), func(t *testing.T) {
			fleet, _ := newFleet(t)
			e, agent := startLoading(t, fleet, role)
			reportTo(t, agent, socket.Report{Engine: pluginOf(role, engine.SGLang, 1, 0)})
			fleet.Await("e0", engine.Unready, because(engine.ReasonStarting))
			e.Unhealthy.Store(false)
			fleet.Await("e0", engine.Ready)
			agent.Signal(syscall.SIGTERM)
			fleet.Await("e0", engine.Draining)
			got, _, err := fleet.Lookup(t.Context(), client.LookupQuery{Name: "e0"})
			if err != nil || len(got.Engine.Warnings) > 0 || len(got.Workers) != 1 || len(got.Workers[0].KVBaseAddrs) != 1 ||
				(got.Engine.Bootstrap != nil) != role.Produces() {
				t.Errorf("got %+v, %v", got, err)
			}
		})
	}
}

func TestAPluginThatReportsLateGetsANewBoot(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, flags := range map[string][]string{"learned": nil, "given": {"--role", "prefill", "--model", "m"}} {
		e := startSGLang(t, engine.Prefill, recorded{})
		agent := fleet.Agent(name, append(flags, "--endpoint", e.URL()), stockCommand(t, "start-script"))
		state := map[string]engine.State{"learned": engine.Ready, "given": engine.Incomplete}[name]
		first := fleet.Await(name, state, func(s *engine.Summary) bool { return !s.Provisional })
		reportTo(t, agent, socket.Report{Engine: pluginOf(engine.Prefill, engine.SGLang, 1, 0)})
		second := fleet.Await(name, engine.Ready, hasPluginSpec, enginetest.After(first))
		if boot := announced(t, agent, socket.Key{}); boot.BootID != second.BootID {
			t.Errorf("%s: the plug-in is told %+v", name, boot)
		}
	}
}

func TestAnEngineWhosePluginFailsBecomesReadyAsStock(t *testing.T) {
	half := socket.Report{Engine: pluginOf(engine.Prefill, engine.SGLang, 2, 0)}
	for warning, reports := range map[string][]socket.Report{
		"only some ranks":    {half},
		"a step has failed":  {half, {Stock: "a step has failed"}},
		"rank.tp is 5":       {{Engine: pluginOf(engine.Prefill, engine.SGLang, 1, 5)}},
		"connector is \"new": {{Engine: pluginOf(engine.Prefill, "new", 1, 0)}},
	} {
		t.Run(warning, func(t *testing.T) {
			fleet, _ := newFleet(t)
			e, agent := startLoading(t, fleet, engine.Prefill)
			for _, report := range reports {
				reportTo(t, agent, report)
				fleet.Await("e0", engine.Incomplete, func(s *engine.Summary) bool { return !s.Provisional || warned(warning)(s) })
			}
			e.Unhealthy.Store(false)
			s := fleet.Await("e0", engine.Ready, warned(warning))
			if s.Model.Name != enginetest.RecordedModel || s.Replicas[0].Ports["zmq"] != e.RankPort(0) {
				t.Errorf("got %+v", s)
			}
		})
	}
}

func TestEachSwitchOfRoleUnderAPluginIsANewBoot(t *testing.T) {
	fleet, _ := newFleet(t)
	e, agent := startLoading(t, fleet, engine.Prefill, "--role", "prefill")
	_, end := reportTo(t, agent, socket.Report{Engine: pluginOf(engine.Prefill, engine.SGLang, 1, 0)})
	fleet.Await("e0", engine.Unready)
	e.Unhealthy.Store(false)
	last := fleet.Await("e0", engine.Ready)
	for _, switches := range []int{1, 3} { // The second is there and back.
		end()
		next := pluginOf(engine.Decode, engine.SGLang, 1, 0)
		next.Switches = switches
		_, end = reportTo(t, agent, socket.Report{Engine: next})
		last = fleet.Await("e0", engine.Ready, enginetest.After(last))
		if boot := announced(t, agent, next.Key); last.Role != engine.Decode || last.Bootstrap != nil || boot.BootID != last.BootID {
			t.Errorf("got %+v, and the plug-in is told %+v", last, boot)
		}
	}
}

func TestASupersededEngineThatSwitchesRoleLeavesItsSuccessorAlone(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startSGLang(t, engine.Prefill, recorded{})
	old := fleet.Agent("e0", []string{"--ttl", "2s", "--drain-delay", "0s"}, sglangCommand(t, e))
	first := fleet.Await("e0", engine.Ready)
	fleet.Agent("e0", decoder(), []string{"sleep", "600"})
	successor := fleet.Await("e0", engine.Ready, enginetest.After(first))
	old.Await("runs on, unregistered")
	reportTo(t, old, socket.Report{Engine: pluginOf(engine.Decode, engine.SGLang, 1, 0)})
	e.Unhealthy.Store(true)
	old.Await(`the engine is ready(?s).*the engine is not ready`)
	old.Terminate()
	fleet.Await("e0", engine.Ready, isBoot(successor.BootID))
}

func TestAPluginShowsTheDPRanksThatAScriptGivesPortsOfTheirOwn(t *testing.T) {
	fleet, _ := newFleet(t)
	base := neighbouringPorts(t)
	agent := fleet.Agent("d", []string{"--endpoint", "http://" + testkit.Address(base)}, stockCommand(t, "start-script"))
	fleet.Await("d", engine.Incomplete)
	for offset := range 2 {
		e := enginetest.Start(t, enginetest.Options{Role: engine.Decode, Port: base + offset})
		rank, name := pluginOf(engine.Decode, engine.NIXL, 1, 0), fmt.Sprint("d-dp", 4+offset)
		rank.MultiPort, rank.PortOffset, rank.DPRank = true, offset, 4+offset
		reportTo(t, agent, socket.Report{Engine: rank})
		if s := fleet.Await(name, engine.Ready); s.Endpoint != e.URL() || announced(t, agent, rank.Key).Name != name {
			t.Errorf("got %+v", s)
		}
	}
	fleet.Await("d", engine.Down, because(engine.ReasonStopped))
}
