package agent_test

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func TestTheWithdrawnClassIsRefusedWithTheUpgradeStep(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	const class = `{"kv_connector": "NixlConnector", "kv_connector_module_path": "kvregistry.vllm", "kv_role": "kv_producer"}`
	agent := fleet.Agent("p0", nil, vllmCommand(t, "", testkit.FreePort(t), class))
	code, output := agent.Wait(), agent.Output()
	if code != 2 || !strings.Contains(output, `remove "kv_connector_module_path"`) || strings.Contains(output, "engine-started") {
		t.Errorf("exit %d and %s", code, output)
	}
}

func TestThePluginsSettingsHoldAlsoWithoutThePlugin(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startVLLM(t, engine.Prefill, recorded{})
	config := fmt.Sprintf(`{"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"kvregistry":
		{"name": "p0", "endpoint": %q, "role": "prefill", "fabric": "rail-1", "labels": {"zone": "b", "rack": "7"}}}}`, e.URL())
	agent, _ := flagless(fleet, 0, []string{"--label", "zone=a"}, vllmCommand(t, "", testkit.FreePort(t), config))
	agent.Await("KVREGISTRY_PLUGINS=on\n")
	s := fleet.Await("p0", engine.Ready)
	if s.Role != engine.Prefill || s.KV.Fabric != "rail-1" || fmt.Sprint(s.Labels) != "map[rack:7 zone:a]" || len(s.Warnings) > 0 {
		t.Errorf("got %+v", s)
	}
}

func TestEveryConnectorWithAKVRoleIsServed(t *testing.T) {
	fleet, _ := newFleet(t)
	const multi = `{"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"connectors": [
		{"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}, {"kv_connector": %q, "kv_role": "kv_producer"}]}}`
	const alone = `{"kv_connector": %q, "kv_role": "kv_producer"}`
	const foreign = `{"kv_connector": %q, "kv_role": "kv_producer", "kv_connector_module_path": "acme.kv"}`
	for i, c := range []struct {
		config, name string
		want         engine.Connector
	}{
		{alone, "MooncakePullConnector", engine.MooncakePull}, {multi, "MooncakePullConnector", engine.MooncakePull},
		{alone, "MooncakeHybridConnector", engine.AscendHybrid}, {multi, "MooncakeHybridConnector", engine.AscendHybrid},
		{alone, "MoRIIOConnector", engine.Generic}, {multi, "MoRIIOConnector", engine.Generic}, {foreign, "AcmeConnector", engine.Generic},
	} {
		name := fmt.Sprint("p", i)
		o := enginetest.NewOptions(t, engine.Prefill, c.want)
		o.Recorded = recorded{"version": "0.36.0"}
		enginetest.Start(t, o)
		variable := fmt.Sprint("VLLM_MOONCAKE_BOOTSTRAP_PORT=", o.BootstrapPort)
		fleet.Agent(name, nil, vllmCommand(t, variable, o.Port, fmt.Sprintf(c.config, c.name)))
		s := fleet.Await(name, engine.Ready)
		if s.Role != engine.Prefill || s.Connector != c.want || warned(c.name)(s) != (c.want == engine.Generic) ||
			s.Workerless == (c.want == engine.MooncakePull) {
			t.Errorf("%s: got %+v", c.name, s)
		}
	}
}

func TestMooncakesMirrorServesItsPullConnectorToo(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	command := vllmCommand(t, "", testkit.FreePort(t), `{"kv_connector": "MooncakePullConnector", "kv_role": "kv_producer"}`)
	fleet.Agent("p0", []string{"--dry-run", "--mirror", "vllm-mooncake"}, command).Await(`connector +mooncake-pull `)
}

func TestAConnectorThatRegistersItselfKeepsItsSpecAndGetsTheLabels(t *testing.T) {
	fleet, _ := newFleet(t)
	for _, plugins := range []string{"on", "off"} {
		e := startVLLM(t, engine.Decode, recorded{})
		e.Unhealthy.Store(true)
		name := "plugins-" + plugins
		agent := fleet.Agent(name, []string{"--label", `zone=a "b"`}, vllmCommand(t, "KVREGISTRY_PLUGINS="+plugins, e.Port,
			`{"kv_connector": "AcmeConnector", "kv_connector_module_path": "acme.kv", "kv_role": "kv_consumer"}`))
		agent.Await(regexp.QuoteMeta(`KVREGISTRY_LABELS={"zone":"a \"b\""}`))
		registerItself(t, fleet, name, fleet.Await(name, engine.Incomplete).BootID, e.URL())
		e.Unhealthy.Store(false)
		agent.Await("the engine has registered itself")
		fleet.Await(name, engine.Ready, func(s *engine.Summary) bool { return s.Model.Name == "m" && len(s.Warnings) == 0 })
	}
}

func TestVLLMsRustFrontendIsLearnedAndItsWorkAwaited(t *testing.T) {
	fleet, _ := newFleet(t)
	e := enginetest.Start(t, enginetest.Options{Role: engine.Decode, Port: testkit.FreePort(t), Recorded: recorded{}, Rust: true})
	e.Running.Store(1)
	agent := fleet.Agent("d0", []string{"--drain-delay", "0s"}, vllmCommand(t, "VLLM_USE_RUST_FRONTEND=1", e.Port, nixlConfig(e.Role)))
	s := fleet.Await("d0", engine.Ready)
	if s.KV.EngineVersion != "0.36.0" || s.KV.BlockSize != 128 || s.Model.ContextLength != 1024 || len(s.Warnings) > 0 {
		t.Errorf("got %+v", s)
	}
	agent.Signal(syscall.SIGTERM)
	fleet.Await("d0", engine.Draining, func(s *engine.Summary) bool { return s.Work == engine.Busy })
	e.Running.Store(0)
	agent.Await("the engine has no work left")
}
