package agent_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

const eventsConfig = `{"enable_kv_cache_events":true}`

// vllmSources is a reply of /kv_event_sources, with an endpoint for each DP rank.
func vllmSources(topic string, endpoints ...string) string {
	var ranks []string
	for dp, endpoint := range endpoints {
		ranks = append(ranks, fmt.Sprintf(`"%d":{"enable_kv_cache_events":true,"endpoint":%q,"replay_endpoint":null,"topic":%q}`, dp, endpoint, topic))
	}
	return "{" + strings.Join(ranks, ",") + "}"
}

func sglangSources(host string, ranks int) string {
	return fmt.Sprintf(`{"publisher":"zmq","endpoint_host":%q,"endpoint_port_base":5557,"replay_endpoint_port_base":6557,`+
		`"topic":"t","block_size":64,"dp_size":%d}`, host, ranks)
}

func startPublishing(t *testing.T, role engine.Role, connector engine.Connector, sources string) *enginetest.Engine {
	o := enginetest.Options{Role: role, Connector: connector, Port: testkit.FreePort(t), Recorded: recorded{}, KVEvents: json.RawMessage(sources)}
	return enginetest.Start(t, o)
}

func TestEventSourcesAreLearnedOrWarnedOf(t *testing.T) {
	t.Parallel()
	const (
		vllm   = "vllm serve m --kv-events-config " + eventsConfig
		sglang = `python -m sglang.launch_server --model m --kv-events-config {"publisher":"zmq"}`
		first  = "{0 tcp://192.0.2.10:5557  t 128}"
	)
	for _, c := range []struct{ line, reply, sources, warning string }{
		{"vllm serve m", "{}", "", ""},
		{vllm, "{}", "", "names no KV event source"},
		{vllm + " -dp 2", vllmSources("t", "tcp://*:5557", "tcp://*:5558"), first + " {1 tcp://192.0.2.10:5558  t 128}", ""},
		{vllm + " -tp 2 -dcp 2", vllmSources("t", "tcp://*:5557"), "{0 tcp://192.0.2.10:5557  t 256}", ""},
		{vllm + " -dp 2 -dpl 1", vllmSources("t", "tcp://*:5557", "tcp://*:5558"), first, "on other nodes"},
		{vllm, vllmSources("t", "tcp://192.0.2.99:45557"), "", "connects to a named host"},
		{vllm, vllmSources("t", "tcp://0.0.0.0:5557"), "", "connects to a named host"},
		{vllm, vllmSources("t", "ipc:///tmp/events"), "", "no TCP address"},
		{
			`vllm serve m -dp 2 -dpl 1 --kv-events-config {"endpoint":"tcp://*:0"}`,
			vllmSources("t", "tcp://192.0.2.10:5557", "tcp://192.0.2.11:40001"), first + " {1 tcp://192.0.2.11:40001  t 128}", "",
		},
		{"./start", vllmSources("t", "tcp://192.0.2.11:40001"), "{0 tcp://192.0.2.11:40001  t 128}", ""},
		{"./start", vllmSources("t", "tcp://192.0.2.99:5557"), "", "connects to a named host"},
		{sglang, "null", "", "names no KV event source"},
		{
			sglang, sglangSources("*", 2),
			"{0 tcp://192.0.2.10:5557 tcp://192.0.2.10:6557 t 64} {1 tcp://192.0.2.10:5558 tcp://192.0.2.10:6558 t 64}", "",
		},
		{sglang, sglangSources("192.0.2.99", 1), "", "connects to a named host"},
	} {
		connector := engine.NIXL
		if c.line == sglang {
			connector = engine.SGLang
		}
		e := startPublishing(t, "null", connector, c.reply)
		told, err := stocktest.Read(t, c.line).Ask(t.Context(), probe.Server{Base: e.URL()})
		testkit.Check(t, err)
		report := told.Describe(&engine.Spec{Endpoint: "http://192.0.2.10:8000"})
		spec, err := report.Facts.Spec()
		testkit.Check(t, err)
		got, warnings := strings.Trim(fmt.Sprint(spec.KVEvents), "[]"), strings.Join(report.Warnings, "\n")
		if got != c.sources || !strings.Contains(warnings, c.warning) || c.warning == "" && strings.Contains(warnings, "KV event") {
			t.Errorf("%+v: got %s, with the warnings %q", c, got, warnings)
		}
	}
}

func TestPlainServersNeedNoFlagsAndRaiseNoFinding(t *testing.T) {
	fleet, _ := newFleet(t)
	for _, c := range []struct {
		connector   engine.Connector
		line, reply string
	}{
		{engine.NIXL, "vllm serve", vllmSources("t", "tcp://*:5557")},
		{engine.SGLang, "python -m sglang.launch_server --model-path", sglangSources("*", 1)},
	} {
		e := startPublishing(t, "null", c.connector, c.reply)
		_, name := flagless(fleet, e.Port, nil, stockCommand(t, fmt.Sprintf("%s %s --port %d", c.line, enginetest.RecordedModel, e.Port)))
		s := fleet.Await(name, engine.Ready)
		if s.Role != engine.Both || !s.Workerless || s.Bootstrap != nil || len(s.Warnings) > 0 || len(s.KVEvents) != 1 {
			t.Errorf("%s is registered as %+v", c.line, s)
		}
		if doctor := fleet.Run("doctor"); doctor.Wait() != 0 || strings.Contains(doctor.Output(), "pair") {
			t.Errorf("after %s, doctor says %s", c.line, doctor.Output())
		}
		fleet.Run("describe", name).Await(`KV events:? +dp 0 at tcp://127.0.0.1:5557, .*topic "t", block size`)
	}
}

func TestASourceThatTheRegistryWouldRefuseCostsOnlyAWarning(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startPublishing(t, engine.Both, engine.NIXL, vllmSources(strings.Repeat("t", 2000), "tcp://*:5557"))
	_, name := flagless(fleet, e.Port, nil, stockCommand(t, fmt.Sprintf("vllm serve %s --port %d", enginetest.RecordedModel, e.Port)))
	fleet.Await(name, engine.Ready, warnsOf(`sources are left out: .*kv_events\[0\].topic`))
}

func TestAPluginsSpecWaitsForTheEventSources(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startPublishing(t, engine.Prefill, engine.NIXL, vllmSources("t", "tcp://*:5557"))
	e.Unhealthy.Store(true)
	const transfer = `{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}`
	agent := fleet.Agent("p0", nil, vllmCommand(t, "", e.Port, transfer, "--kv-events-config", eventsConfig))
	reportTo(t, agent, socket.Report{Engine: pluginOf(engine.Prefill, engine.NIXL, 1, 0)})
	first := fleet.Await("p0", engine.Incomplete, hasPluginSpec)
	e.Unhealthy.Store(false)
	s := fleet.Await("p0", engine.Ready, hasPluginSpec, isBoot(first.BootID))
	if want := []engine.KVEventSource{{Endpoint: "tcp://127.0.0.1:5557", Topic: "t", BlockSize: 128}}; !slices.Equal(s.KVEvents, want) {
		t.Errorf("got %+v", s.KVEvents)
	}
}
