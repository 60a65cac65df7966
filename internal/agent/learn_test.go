package agent_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
)

type recorded = map[string]any

// stockCommand has the command line of a real engine, and a program that prints its environment and
// waits. A stand-in in the test's process answers for it. Leading words such as A=b are variables.
func stockCommand(t *testing.T, line string, more ...string) []string {
	words := strings.Fields(line)
	i := slices.IndexFunc(words, func(word string) bool { return !strings.Contains(word, "=") })
	const program = "#!/bin/sh\n" +
		"env | grep -E '^(KVREGISTRY_|VLLM_NIXL|SGLANG_HOST_IP)'\necho engine-started\nexec sleep 600\n"
	words[i] = testkit.WriteFile(t, t.TempDir(), words[i], program)
	testkit.Check(t, os.Chmod(words[i], 0o755))
	// Through sh, as a file that was just written may be busy in a process that another test has forked.
	return slices.Concat([]string{"env", "HF_HUB_CACHE=" + enginetest.ModelCache(t), "VLLM_HOST_IP=127.0.0.1"}, words[:i], []string{"sh"},
		words[i:], more)
}

func startSGLang(t *testing.T, role engine.Role, replies recorded) *enginetest.Engine {
	o := enginetest.NewOptions(t, role, engine.SGLang)
	o.Recorded, o.BootstrapPort = replies, testkit.FreePort(t)
	return enginetest.Start(t, o)
}

func sglangCommand(t *testing.T, e *enginetest.Engine, more ...string) []string {
	return stockCommand(t, fmt.Sprintf("python -m sglang.launch_server --model-path %s --port %d --disaggregation-mode %s --disaggregation-bootstrap-port %d",
		enginetest.RecordedModel, e.Port, e.Role, e.BootstrapPort), more...)
}

func vllmCommand(t *testing.T, variables string, port int, transfer string, more ...string) []string {
	line := fmt.Sprintf("%s vllm serve %s --port %d", variables, enginetest.RecordedModel, port)
	return stockCommand(t, line, append(more, "--kv-transfer-config", transfer)...)
}

// flagless starts an agent without a name, and returns the name that it gives the engine at port.
func flagless(fleet *enginetest.Fleet, port int, flags, command []string) (*enginetest.Process, string) {
	if len(command) > 0 {
		command = append([]string{"--"}, command...)
	}
	return fleet.Run(slices.Concat([]string{"agent", "--health-interval", "100ms"}, flags, command)...), "127.0.0.1-" + strconv.Itoa(port)
}

func warnsOf(pattern string) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool {
		return slices.ContainsFunc(s.Warnings, regexp.MustCompile(pattern).MatchString)
	}
}

func TestAnSGLangEngineNeedsNoFlags(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startSGLang(t, engine.Prefill, recorded{})
	_, name := flagless(fleet, e.Port, []string{"--label", "zone=a"}, sglangCommand(t, e))
	got := fleet.Await(name, engine.Ready)
	want := engine.Spec{
		Role: engine.Prefill, Connector: engine.SGLang, Endpoint: e.URL(), Labels: map[string]string{"zone": "a"},
		Model: engine.Model{Name: enginetest.RecordedModel, Layers: 30, KVHeads: 3, MLA: new(false), Hybrid: new(false), ContextLength: 8192},
		KV: engine.KV{
			DType: "bfloat16", BlockSize: 32, DTypeSetting: "auto", TransferBackend: "mooncake", EngineVersion: "1.0.1",
			ModelPath: enginetest.RecordedModel, ModelDType: "bfloat16", Draft: "none",
		},
		Parallel:  engine.Parallel{}.WithDefaults(),
		Bootstrap: &engine.HostPort{Host: "127.0.0.1", Port: e.BootstrapPort},
	}
	if diff := cmp.Diff(want, got.Spec); diff != "" || len(got.Warnings) > 0 || got.Replicas[0].Ports["zmq"] != e.RankPort(0) {
		t.Errorf("warnings %q, replicas %v, spec:\n%s", got.Warnings, got.Replicas, diff)
	}
}

func TestAVLLMEngineNeedsNoFlags(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Prefill, engine.Mooncake)
	o.Recorded, o.APIKey = recorded{"version": "0.35.0"}, "secret-key"
	enginetest.Start(t, o)
	command := vllmCommand(t, fmt.Sprint("VLLM_MOONCAKE_BOOTSTRAP_PORT=", o.BootstrapPort), o.Port,
		`{"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"}`, "--api-key", o.APIKey)
	agent, name := flagless(fleet, o.Port, nil, command)
	got := fleet.Await(name, engine.Ready)
	want := engine.Spec{
		Role: engine.Prefill, Connector: engine.Mooncake, Endpoint: o.URL(),
		Model: engine.Model{Name: enginetest.RecordedModel, Layers: 30, KVHeads: 3, MLA: new(false), Hybrid: new(false), ContextLength: 1024},
		KV: engine.KV{
			DType: "bfloat16", BlockSize: 128, DTypeSetting: "auto", EngineVersion: "0.35.0",
			ModelPath: enginetest.RecordedModel, ModelDType: "bfloat16", Draft: "none",
			HybridManager: new(true), SlidingWindowDType: "none", TransferMode: "request",
		},
		Parallel:  engine.Parallel{}.WithDefaults(),
		Bootstrap: &engine.HostPort{Host: "127.0.0.1", Port: o.BootstrapPort},
	}
	if diff := cmp.Diff(want, got.Spec); diff != "" || len(got.Warnings) > 0 || got.Replicas[0].EngineID == "" {
		t.Errorf("warnings %q, replicas %v, spec:\n%s", got.Warnings, got.Replicas, diff)
	}
	if strings.Contains(agent.Output(), o.APIKey) {
		t.Error("the agent logged the engine's key")
	}
}

func TestUnequalPageSizesAreSeenHoweverTheAgentIsStarted(t *testing.T) {
	fleet, _ := newFleet(t)
	released := func(e *enginetest.Engine) []string {
		return []string{"--role", string(e.Role), "--model", "m", "--mirror", "sglang", "--endpoint", e.URL()}
	}
	endpoint := func(e *enginetest.Engine) []string { return []string{"--endpoint", e.URL()} }
	script := []string{"sleep", "600"}
	for how, start := range map[string]func(*enginetest.Engine) (flags, command []string){
		"no flags":                 func(e *enginetest.Engine) (_, _ []string) { return nil, sglangCommand(t, e) },
		"every flag":               func(e *enginetest.Engine) (_, _ []string) { return released(e), sglangCommand(t, e) },
		"every flag and --tp":      func(e *enginetest.Engine) (_, _ []string) { return append(released(e), "--tp", "1"), script },
		"a sidecar with all flags": func(e *enginetest.Engine) (_, _ []string) { return released(e), nil },
		"a script":                 func(e *enginetest.Engine) (_, _ []string) { return endpoint(e), script },
		"a sidecar":                func(e *enginetest.Engine) (_, _ []string) { return endpoint(e), nil },
	} {
		var specs []*engine.Spec
		for _, e := range []*enginetest.Engine{startSGLang(t, engine.Prefill, recorded{"page_size": 32}), startSGLang(t, engine.Decode, recorded{"page_size": 64})} {
			flags, command := start(e)
			_, name := flagless(fleet, e.Port, flags, command)
			specs = append(specs, &fleet.Await(name, engine.Ready).Spec)
		}
		reasons := plan.Judge(specs[0], specs[1]).Fails
		if len(reasons) != 1 || reasons[0].Code != plan.KVMismatch || specs[0].KV.BlockSize != 32 || specs[1].KV.BlockSize != 64 {
			t.Errorf("%s: the reasons are %v for %+v and %+v", how, reasons, specs[0].KV, specs[1].KV)
		}
	}
}

func TestAGivenValueWinsAndItsContradictionIsNamed(t *testing.T) {
	fleet, _ := newFleet(t)
	const contradiction = `kv.dtype is registered as float16 \(\S+spec.yaml\), but the engine has fp8_e5m2`
	for name, c := range map[string]struct {
		role engine.Role
		spec string
	}{
		"p0": {engine.Prefill, "kv: {dtype: float16}"},
		"d0": {engine.Decode, "kv: {dtype: float16}"},
		"p1": {engine.Prefill, "{role: prefill, model: {name: m}, kv: {dtype: float16}, workers: [{host: 127.0.0.1, ports: {zmq: 1}}]}"},
	} {
		e := startSGLang(t, c.role, recorded{"kv_cache_dtype": "fp8_e5m2"})
		agent := fleet.Agent(name, []string{"--endpoint", e.URL(), "-f", testkit.WriteFile(t, t.TempDir(), "spec.yaml", c.spec)}, nil)
		agent.Await(contradiction)
		if s := fleet.Await(name, engine.Ready, warnsOf(contradiction)); s.KV.DType != "float16" {
			t.Errorf("%s has %+v", name, s.KV)
		}
	}
}

func TestAModelThatIsNamedByHandKeepsTheEnginesRevision(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startSGLang(t, engine.Decode, recorded{"revision": "abc1234"})
	fleet.Agent("d0", []string{"--endpoint", e.URL(), "--model", enginetest.RecordedModel}, nil)
	if s := fleet.Await("d0", engine.Ready); s.Model.Revision != "abc1234" {
		t.Errorf("got %+v", s.Model)
	}
}

func TestASwitchOfRoleIsANewBootInThatRole(t *testing.T) {
	fleet, _ := newFleet(t)
	for _, how := range []string{"parent", "sidecar", "flags"} {
		e := startSGLang(t, engine.Prefill, recorded{})
		flags := map[string][]string{"sidecar": {"--endpoint", e.URL()}, "flags": {"--role", "prefill", "--model", "m", "--mirror", "sglang"}}[how]
		var command []string
		if how != "sidecar" {
			command = sglangCommand(t, e)
		}
		_, name := flagless(fleet, e.Port, flags, command)
		first := fleet.Await(name, engine.Ready)
		e.SwitchRole(engine.Decode)
		second := fleet.Await(name, engine.Ready, enginetest.After(first))
		e.SwitchRole(engine.Prefill)
		third := fleet.Await(name, engine.Ready, enginetest.After(second))
		if second.Role != engine.Decode || second.Bootstrap != nil || !second.Workerless || !cmp.Equal(first.Spec, third.Spec) ||
			len(third.Replicas) != 1 {
			t.Errorf("%s: after the switch %+v, and after the switch back %+v", how, second, third)
		}
	}
}

func TestTheRustServersBootstrapPortIsFound(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
	o.Recorded, o.BootstrapPort = recorded{}, o.Port
	enginetest.Start(t, o)
	line := fmt.Sprintf("SGLANG_RUST_SERVER=1 python -m sglang.launch_server --model m --disaggregation-mode prefill --port %d", o.Port)
	fleet.Agent("p0", []string{"--role", "prefill", "--model", "m", "--mirror", "sglang", "--endpoint", o.URL()}, stockCommand(t, line))
	if s := fleet.Await("p0", engine.Ready); s.Bootstrap.Port != o.Port || len(s.Replicas) != 1 {
		t.Errorf("got %+v", s)
	}
}

func TestLayerSplitIsLearned(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startSGLang(t, engine.Prefill, recorded{"tp_size": 8, "attn_cp_size": 8, "enable_dsa_cache_layer_split": true})
	_, name := flagless(fleet, e.Port, []string{"--endpoint", e.URL(), "--workerless"}, nil)
	if s := fleet.Await(name, engine.Ready); !slices.Contains(s.Features, "layer_split") || s.Parallel.PCP != 8 || s.Parallel.TP != 1 {
		t.Errorf("got %+v", s.Spec)
	}
}

func TestASidecarIsToldWhatItCannotLearn(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.SGLang)
	o.Recorded, o.APIKey = recorded{}, "secret-key"
	enginetest.Start(t, o)
	keyless := fleet.Agent("d0", []string{"--endpoint", o.URL()}, nil)
	fleet.Await("d0", engine.Incomplete, warnsOf("set KVREGISTRY_ENGINE_API_KEY"))
	keyless.Kill()
	fleet.Agent("d0", []string{"--endpoint", o.URL(), "--engine-api-key", o.APIKey}, nil)
	fleet.Await("d0", engine.Ready)

	o = enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	o.Recorded = recorded{}
	enginetest.Start(t, o)
	roleless := fleet.Agent("d1", []string{"--endpoint", o.URL()}, nil)
	fleet.Await("d1", engine.Incomplete, warnsOf("does not tell its role over HTTP: give --role"))
	roleless.Kill()
	fleet.Agent("d1", []string{"--endpoint", o.URL(), "--role", "decode"}, nil)
	if s := fleet.Await("d1", engine.Ready, warnsOf("give --connector and --tp")); s.KV.BlockSize != 128 ||
		s.Model.Name != enginetest.RecordedModel {
		t.Errorf("got %+v", s.Spec)
	}
}

// neighbouringPorts returns the first of two free ports in a row.
func neighbouringPorts(t *testing.T) int {
	free := map[int]bool{}
	for {
		port := testkit.FreePort(t)
		free[port] = true
		for _, first := range []int{port - 1, port} {
			if free[first] && free[first+1] {
				return first
			}
		}
	}
}

func TestEachDPRankWithAPortOfItsOwnIsRegistered(t *testing.T) {
	fleet, _ := newFleet(t)
	base := neighbouringPorts(t)
	var ranks []*enginetest.Engine
	for local := range 2 {
		ranks = append(ranks, enginetest.Start(t,
			enginetest.Options{Role: engine.Decode, Connector: engine.NIXL, Port: base + local, Recorded: recorded{}}))
	}
	agent := fleet.Agent("d", []string{"--drain-delay", "1h"},
		vllmCommand(t, "", base, `{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}`,
			"-dp", "4", "-dpl", "2", "-dpr", "2", "--data-parallel-multi-port-external-lb"))
	names := []string{"d-dp2", "d-dp3"}
	for local, name := range names {
		if s := fleet.Await(name, engine.Ready); s.Endpoint != ranks[local].URL() || s.Parallel.DP != 1 {
			t.Errorf("%s has %+v", name, s.Spec)
		}
	}
	ranks[1].Unhealthy.Store(true)
	fleet.Await(names[1], engine.Unready)
	fleet.Await(names[0], engine.Ready)
	ranks[1].Unhealthy.Store(false)
	for _, state := range []engine.State{engine.Draining, engine.Down} {
		agent.Signal(syscall.SIGTERM)
		for _, name := range names {
			fleet.Await(name, state)
		}
	}
}

func TestADryRunShowsSourcesAndStartsNothing(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	const nixl = `{"kv_connector": "NixlConnector", "kv_role": "kv_both"}`
	config := testkit.WriteFile(t, t.TempDir(), "engine.yaml", "api-key: secret-key\ntensor_parallel_size: 4\n")
	sidecar := startSGLang(t, engine.Decode, recorded{"api_key": "secret-key"})
	for _, c := range []struct{ flags, command, want []string }{
		{
			[]string{"--role", "prefill", "--tp", "2"}, vllmCommand(t, "VLLM_HOST_IP=192.0.2.10", 8100, nixl, "--config", config),
			[]string{
				`name +192.0.2.10-8100 +the endpoint`, `role +prefill +--role`, `model.layers +30 +\S+config.json`,
				`Not known: kv.block_size`,
				`parallel.tp is registered as 2 \(--tp\), but the engine has 4 \(tensor_parallel_size in \S+engine.yaml\)`,
				`The engine gets VLLM_NIXL_SIDE_CHANNEL_HOST=192.0.2.10\n`,
			},
		},
		{
			nil, vllmCommand(t, "VLLM_HOST_IP=192.0.2.10 VLLM_NIXL_SIDE_CHANNEL_HOST=localhost", 8100, nixl, "-pp", "2",
				"--api-key=secret-key"),
			[]string{`would dial itself`, `refuses kv_both`},
		},
		{[]string{"--endpoint", sidecar.URL()}, nil, []string{`role +decode +/model_info`, `kv.block_size +32 +/server_info`}},
	} {
		agent, _ := flagless(fleet, 0, append(c.flags, "--dry-run"), c.command)
		code, output := agent.Wait(), agent.Output()
		if code != 0 || strings.Contains(output, "secret-key") || strings.Contains(output, "engine-started") {
			t.Errorf("exit %d and %s", code, output)
		}
		for _, want := range c.want {
			if !regexp.MustCompile(want).MatchString(output) {
				t.Errorf("want %s in\n%s", want, output)
			}
		}
	}
}

func TestTheEngineGetsItsSideChannelsHost(t *testing.T) {
	fleet, _ := newFleet(t)
	// Without a health URL the agent dials nothing.
	command := vllmCommand(t, "VLLM_HOST_IP=192.0.2.10", 8100, `{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}`)
	fleet.Agent("p0", []string{"--health-url", "none"}, command).Await("VLLM_NIXL_SIDE_CHANNEL_HOST=192.0.2.10\n")
	fleet.Await("p0", engine.Ready)
}

func TestAnEngineInAShellsScriptIsReadOrTheAgentSaysWhereToGo(t *testing.T) {
	fleet, _ := newFleet(t)
	e := startVLLM(t, engine.Decode, recorded{})
	program := vllmCommand(t, "", e.Port, "")[4]
	script := fmt.Sprintf("exec env sh %s serve m --host 127.0.0.1 --port %d --kv-transfer-config '%s'", program, e.Port,
		nixlConfig(e.Role))
	_, name := flagless(fleet, e.Port, nil, []string{"sh", "-c", script})
	if s := fleet.Await(name, engine.Ready); s.Connector != engine.NIXL {
		t.Errorf("got %+v", s)
	}
	agent, _ := flagless(fleet, 0, nil, []string{"sh", "-c", ". ./settings && " + script})
	if agent.Wait() != 2 || !strings.Contains(agent.Output(), "put it inside the script") {
		t.Errorf("exit %d and %s", agent.Wait(), agent.Output())
	}
}

func TestACountThatMakesNoSenseStaysUnknown(t *testing.T) {
	fleet, _ := newFleet(t)
	for i, config := range []string{
		`{"num_hidden_layers": -1}`, `{"num_hidden_layers": 8, "num_key_value_heads": -4}`, `{"num_hidden_layers": 1e99}`,
	} {
		folder, name := stocktest.WithConfig(t, config), fmt.Sprint("d", i)
		fleet.Agent(name, nil, sglangCommand(t, startSGLang(t, engine.Decode, recorded{"model_path": folder}), "--model-path", folder))
		if s := fleet.Await(name, engine.Ready); s.Model.KVHeads != 0 || s.Model.Layers != []int{0, 8, 0}[i] {
			t.Errorf("%s: got %+v", config, s.Model)
		}
	}
}

func TestNoCredentialIsHandedDownOrPublished(t *testing.T) {
	fleet, registry := newFleet(t)
	const secret = "hunter2"
	const url = "redis://user:" + secret + "@store.example/m"
	file := testkit.WriteFile(t, t.TempDir(), "token", secret)
	for name, c := range map[string]struct {
		flags            []string
		script, getsFile bool
	}{"file": {flags: []string{"--token-file", file}}, "variable": {}, "script": {[]string{"--token-file", file}, true, true}} {
		e := startSGLang(t, engine.Decode, recorded{"model_path": url, "served_model_name": url})
		command := sglangCommand(t, e, "--model-path", url)
		if c.script {
			command = stockCommand(t, "start-script")
		}
		line := slices.Concat([]string{registrytest.Binary(t), "agent", "--name", name, "--endpoint", e.URL()}, c.flags, []string{"--"},
			command)
		agent := enginetest.Run(t, []string{"KVREGISTRY_SERVER=" + registry.URL, "KVREGISTRY_TOKEN=" + secret}, line...)
		agent.Await("engine-started")
		s := fleet.Await(name, engine.Ready)
		if all := fmt.Sprint(s) + agent.Output(); strings.Contains(all, secret) || strings.Contains(all, "TOKEN_FILE="+file) != c.getsFile {
			t.Errorf("%s: got %s", name, all)
		}
		if s.KV.ModelPath != "redis://store.example/m" {
			t.Errorf("%s: the path is %s", name, s.KV.ModelPath)
		}
	}
}

func TestASideChannelThatTwoEnginesShareIsNamed(t *testing.T) {
	fleet, _ := newFleet(t)
	p := startVLLM(t, engine.Prefill, recorded{})
	fleet.Agent("p", nil, vllmCommand(t, "", p.Port, nixlConfig(p.Role), "-dp", "2"))
	fleet.Await("p", engine.Ready)
	d := fleet.Agent("d", nil, vllmCommand(t, "VLLM_NIXL_SIDE_CHANNEL_PORT=5601", testkit.FreePort(t), nixlConfig(engine.Decode)))
	const conflict = "d, p each claim the worker address localhost:5601"
	// Older releases of vLLM hang when they cannot bind the port, and newer ones exit.
	for _, state := range []engine.State{engine.Incomplete, engine.Down} {
		fleet.Await("d", state)
		awaitFinding(t, fleet, "conflict", conflict)
		if advice := findings(t, fleet, "model_cannot_serve"); !strings.Contains(advice, conflict) ||
			strings.Contains(advice, "Start one") {
			t.Errorf("while d is %s: %s", state, advice)
		}
		d.Signal(syscall.SIGUSR1)
	}
}
