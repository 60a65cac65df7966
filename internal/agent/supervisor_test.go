package agent_test

import (
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

func newFleet(t *testing.T) (*enginetest.Fleet, *registrytest.Server) {
	t.Parallel()
	registry := registrytest.Start(t, registrytest.Options{})
	return enginetest.NewFleet(t, registry.URL), registry
}

// decoder is a spec with no health URL. Its lease outlasts any test, so what
// ends its boot is the agent.
func decoder(more ...string) []string {
	return append([]string{"--role", "decode", "--model", "m", "--ttl", "300s"}, more...)
}

func shell(script string, args ...string) []string {
	return append([]string{"sh", "-c", script, "sh"}, args...)
}

// idle keeps a shell alive and able to run its traps.
const idle = `; while :; do sleep 0.05; done`

func because(reason string) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return s.Reason == reason }
}

// findings joins the texts of the findings that have the code.
func findings(t *testing.T, fleet *enginetest.Fleet, code string) (text string) {
	t.Helper()
	all, _, err := fleet.Findings(t.Context())
	testkit.Check(t, err)
	for _, f := range all.Findings {
		if f.Code == code {
			text += f.Detail + ". " + f.Advice + "\n"
		}
	}
	return text
}

func awaitFinding(t *testing.T, fleet *enginetest.Fleet, code, text string) {
	t.Helper()
	testkit.Eventually(t, "a finding "+code+" has "+text, func() bool { return strings.Contains(findings(t, fleet, code), text) })
}

func TestTheEnginesExitEndsTheBootAndGivesTheCode(t *testing.T) {
	fleet, _ := newFleet(t)
	for i, c := range []struct {
		end, reason string
		code        int
	}{{"exit 0", "stopped", 0}, {"exit 3", "crashed", 3}, {"kill -KILL $$", "crashed", 137}, {"kill -TERM $$", "crashed", 143}} {
		name := fmt.Sprint("d", i)
		agent := fleet.Agent(name, decoder(),
			shell(`trap '`+c.end+`' USR1; echo "id $KVREGISTRY_BOOT_ID $KVREGISTRY_NAME"; echo "to stderr" >&2`+idle))
		s := fleet.Await(name, engine.Ready)
		agent.Await("id " + s.BootID + " " + name + "\n")
		agent.Await("to stderr")
		agent.Signal(syscall.SIGUSR1)
		if code := agent.Wait(); code != c.code {
			t.Errorf("after %q the agent exited with %d, want %d", c.end, code, c.code)
		}
		fleet.Await(name, engine.Down, because(c.reason))
	}
}

func TestArgumentsReachTheEngineAsTheyAre(t *testing.T) {
	fleet, _ := newFleet(t)
	agent := fleet.Agent("d0", decoder(), shell(`printf '[%s]' "$@"`, "--name", "a b", "$HOME", "--", ""))
	agent.Wait()
	if !strings.Contains(agent.Output(), "[--name][a b][$HOME][--][]") {
		t.Errorf("the output is %q", agent.Output())
	}
}

func TestACommandThatCannotStartRegistersNothing(t *testing.T) {
	fleet, _ := newFleet(t)
	for command, want := range map[string]int{"no-such-engine": 127, testkit.WriteFile(t, t.TempDir(), "not-executable", ""): 126} {
		agent := fleet.Agent("d0", decoder(), []string{command})
		if code := agent.Wait(); code != want || !strings.Contains(agent.Output(), command) {
			t.Errorf("%s: exit %d, want %d; output %q", command, code, want, agent.Output())
		}
	}
	if s, _, err := fleet.Get(t.Context(), "d0"); engine.CodeOf(err) != engine.CodeNotFound {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestReadinessFollowsTheHealthURL(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	fleet.Agent("d0", o.Flags(), shell("true"+idle))
	first := fleet.Await("d0", engine.Incomplete, because(engine.ReasonStarting))
	e := enginetest.Start(t, o)
	fleet.Await("d0", engine.Ready)
	e.Unhealthy.Store(true)
	fleet.Await("d0", engine.Unready)
	e.Unhealthy.Store(false)
	if last := fleet.Await("d0", engine.Ready); last.BootID != first.BootID {
		t.Error("the boot changed")
	}
}

func TestSIGTERMDrainsBeforeItReachesTheEngine(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
	agent := fleet.Agent("p0", append(o.Flags(), "--drain-delay", "1h"), enginetest.Command(o))
	fleet.Await("p0", engine.Ready)
	agent.Signal(syscall.SIGTERM)
	fleet.Await("p0", engine.Draining)
	if got, _, err := fleet.Lookup(t.Context(), client.LookupQuery{Name: "p0"}); err != nil || len(got.Workers) != 1 ||
		enginetest.Served(o.URL()) < 0 {
		t.Fatalf("a draining engine must run and be found: got %+v, %v", got, err)
	}
	if code := agent.Terminate(); code != 0 || !strings.Contains(agent.Output(), "engine got SIGTERM") {
		t.Errorf("after a second SIGTERM: exit %d", code)
	}
	fleet.Await("p0", engine.Down, because("stopped"))
}

func TestAWorkerTokenIsEnoughToDrain(t *testing.T) {
	t.Parallel()
	tokens := filepath.Join(t.TempDir(), "tokens")
	token := testkit.Run(t, nil, registrytest.Binary(t), "token", "--file", tokens, "--name", "w", "--role", "worker", "--namespace",
		"default").Await(`(?m)^(\S+)\n`)
	registry := registrytest.Start(t, registrytest.Options{TokenFile: tokens})
	c, err := client.New(client.Options{Servers: []string{registry.URL}, Namespace: "default", Token: token})
	testkit.Check(t, err)
	defer c.Close()
	fleet := enginetest.NewFleet(t, registry.URL)
	fleet.Client = c
	agent := fleet.Agent("d0", decoder("--token", token, "--drain-delay", "1h"), []string{"sleep", "600"})
	fleet.Await("d0", engine.Ready)
	agent.Signal(syscall.SIGTERM)
	fleet.Await("d0", engine.Draining)
	if strings.Contains(agent.Output(), token) {
		t.Error("the agent logged its token")
	}
}

func TestWhenTheSignalIsPassedOn(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, c := range map[string]struct {
		flags  []string
		state  engine.State
		signal syscall.Signal
	}{
		"after-the-delay": {[]string{"--drain-delay", "200ms"}, engine.Ready, syscall.SIGTERM},
		"never-ready": {[]string{"--drain-delay", "1h", "--endpoint", "http://" + testkit.FreeAddress(t)}, engine.Incomplete,
			syscall.SIGTERM},
		"interrupted": {[]string{"--drain-delay", "1h"}, engine.Ready, syscall.SIGINT},
	} {
		agent := fleet.Agent(name, decoder(c.flags...), []string{"sleep", "600"})
		fleet.Await(name, c.state)
		agent.Signal(c.signal)
		if agent.Wait() != 128+int(c.signal) {
			t.Errorf("%s: exit %d, want 128 + %d", name, agent.Wait(), c.signal)
		}
		fleet.Await(name, engine.Down, because("stopped"))
	}
}

func TestARegistryThatHangsHoldsNothingUp(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	testkit.Check(t, err)
	defer silent.Close()
	fleet := enginetest.NewFleet(t, "http://"+silent.Addr().String())
	agent := fleet.Agent("d0", decoder("--request-timeout", "1h", "--drain-delay", "100ms"), shell(`trap 'exit 7' TERM; echo started`+idle))
	agent.Await("started")
	if agent.Terminate() != 7 {
		t.Errorf("exit %d, want the engine's 7", agent.Wait())
	}
}

func TestAnEngineThatStartedInAnOutageIsRegisteredAfterIt(t *testing.T) {
	fleet, registry := newFleet(t)
	registry.Stop()
	id := fleet.Agent("d0", decoder(), shell(`echo "id $KVREGISTRY_BOOT_ID"`+idle)).Await(`id (\S+)\n`)
	registry.Restart()
	if s := fleet.Await("d0", engine.Ready); s.BootID != id {
		t.Errorf("the boot is %s, but the engine was given %s", s.BootID, id)
	}
}

func TestASupersededEngineRunsOnAndLeavesItsSuccessorAlone(t *testing.T) {
	fleet, _ := newFleet(t)
	old := fleet.Agent("d0", decoder("--ttl", "2s", "--drain-delay", "100ms"), []string{"sleep", "600"})
	first := fleet.Await("d0", engine.Ready)
	fleet.Agent("d0", decoder(), []string{"sleep", "600"})
	fleet.Await("d0", engine.Ready, enginetest.After(first))
	old.Await("superseded.*runs on, unregistered")
	awaitFinding(t, fleet, "superseded_running", "an earlier boot of d0")
	if old.Terminate() != 143 {
		t.Errorf("exit %d, want that of an engine that lived until SIGTERM", old.Wait())
	}
	fleet.Await("d0", engine.Ready, enginetest.After(first))
	if found := findings(t, fleet, "superseded_running"); found != "" {
		t.Errorf("after its end: %s", found)
	}
}

func TestOnSupersededExitDrainsAndStopsTheEngine(t *testing.T) {
	fleet, _ := newFleet(t)
	v := newVLLMFront(t)
	v.running.Store(1)
	old := fleet.Agent("d0", decoder("--endpoint", v.URL, "--ttl", "2s", "--drain-delay", "0s", "--on-superseded", "exit"), untilSIGTERM)
	first := fleet.Await("d0", engine.Ready)
	fleet.Agent("d0", decoder(), []string{"sleep", "600"})
	old.Await("a successor has the engine's name")
	v.awaitScrapes(t)
	if strings.Contains(old.Output(), "engine got SIGTERM") {
		t.Fatal("the engine got the signal while it was busy")
	}
	v.running.Store(0)
	if old.Wait() != 0 || !strings.Contains(old.Output(), "engine got SIGTERM") {
		t.Errorf("exit %d", old.Wait())
	}
	fleet.Await("d0", engine.Ready, enginetest.After(first))
}

func TestACrashedEnginesWorkersAreKilled(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	agent := fleet.Agent("d0", o.Flags(), shell(`trap 'exit 1' USR1; "$@" & true`+idle, enginetest.Command(o)...))
	fleet.Await("d0", engine.Ready)
	agent.Signal(syscall.SIGUSR1)
	testkit.Eventually(t, "the worker's port is closed", func() bool { return enginetest.Served(o.URL()) < 0 })
}

func TestTheFileIsPublishedWithFlagsOverIt(t *testing.T) {
	fleet, _ := newFleet(t)
	file := testkit.WriteFile(t, t.TempDir(), "spec.yaml", `
name: from-file
role: prefill
model: {name: old, layers: 36}
parallel: {tp: 2}
labels: {zone: a, rack: r1}
workers:
  - {host: 192.0.2.10, ports: {rpc: 1}, kv_base_addrs: ["0x7f3a00000000"]}
  - {host: 192.0.2.10, ports: {rpc: 2}, rank: {tp: 1}}
`)
	fleet.Run("agent", "-f", file, "--model", "new", "--label", "zone=b=c,d", "--", "sleep", "600")
	fleet.Await("from-file", engine.Ready)
	got, _, err := fleet.Lookup(t.Context(), client.LookupQuery{Name: "from-file"})
	testkit.Check(t, err)
	s := got.Engine
	if text := fmt.Sprint(s.Model.Name, " ", s.Model.Layers, s.Labels, got.Workers[0].KVBaseAddrs,
		got.Workers[1].Ports); text != "new 36 map[rack:r1 zone:b=c,d] [0x7f3a00000000] map[rpc:2]" {
		t.Errorf("got %s", text)
	}
}

func TestAMirrorThatDoesNotFitTheSpecStaysIncomplete(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, c := range map[string]struct {
		connector engine.Connector
		flags     []string
		log       string
		missing   int
	}{
		"half-registered": {engine.Mooncake, []string{"--dp", "3"}, "the engine is ready", 1},
		"too-many":        {engine.Mooncake, nil, "parallel.dp is 1.*publishing no ranks", 1},
		"other-sizes": {engine.SGLang, []string{"--tp", "2"},
			"the spec has dp 2, pp 1, tp 2, pcp 1, but the engine has dp 2, pp 1, tp 1", 4},
	} {
		o := enginetest.NewOptions(t, engine.Prefill, c.connector)
		o.DP = 2
		enginetest.Start(t, o)
		fleet.Agent(name, append(o.Flags(), c.flags...), []string{"sleep", "600"}).Await(c.log)
		fleet.Await(name, engine.Incomplete, func(s *engine.Summary) bool { return len(s.Missing) == c.missing })
	}
}

func TestTheAgentJoinsAnEngineThatRegistersItself(t *testing.T) {
	fleet, _ := newFleet(t)
	for endpoint, names := range map[string][]string{"": {"p0"}, "http://192.0.2.10:8100": {"p1-dp0", "p1-dp1"}} {
		agent := fleet.Agent(names[0][:2], []string{"--endpoint", endpoint, "--health-url", "none", "--ttl", "300s"},
			shell(`trap 'exit 1' USR1; echo "id $KVREGISTRY_BOOT_ID at $KVREGISTRY_ENDPOINT."`+idle))
		id := agent.Await(`id (\S+) at ` + endpoint + `\.`)
		for dp, name := range names {
			spec := engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "m"}, Endpoint: endpoint, Workerless: true, Parallel: engine.Parallel{DPOffset: dp}}
			if _, err := fleet.Publish(t.Context(), name,
				&engine.Registration{BootID: id, Lease: uuid.NewString(), TTLSeconds: 300, Spec: spec}); err != nil {
				t.Fatal(err)
			}
			agent.Await(name + `.*"registered"`)
		}
		agent.Signal(syscall.SIGUSR1)
		for _, name := range names {
			fleet.Await(name, engine.Down, because("crashed"))
		}
	}
}

func TestNodesShareOneBoot(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, how := range map[string][]string{
		"given":      {"--boot-id", uuid.NewString()},
		"rendezvous": {"--rendezvous", testkit.FreeAddress(t)},
	} {
		o := enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
		enginetest.Start(t, o)
		node := func(rank int) *enginetest.Process {
			return fleet.Agent(name, slices.Concat(o.Flags(), how, []string{"--node-rank", strconv.Itoa(rank), "--ttl", "300s"}),
				shell(`trap 'exit 1' USR1; echo "id $KVREGISTRY_BOOT_ID"`+idle))
		}
		second, first := node(1), node(0)
		s := fleet.Await(name, engine.Ready)
		for _, agent := range []*enginetest.Process{first, second} {
			agent.Await("id " + s.BootID)
			agent.Await(`"registered"`)
		}
		second.Signal(syscall.SIGUSR1)
		fleet.Await(name, engine.Down, because("crashed"))
		if name != "rendezvous" {
			continue
		}
		second = node(1)
		second.Await("node 0 must restart too")
		first.Kill()
		node(0)
		second.Await("id " + fleet.Await(name, engine.Ready, enginetest.After(s)).BootID)
	}
}

func TestMistakesAreNamedBeforeTheEngineStarts(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t))
	const prefill, run = "--name p0 --role prefill --model m ", " -- echo engine-started"
	for args, want := range map[string]string{
		"--role decode --model m" + run:                                "has no name",
		"--name p0 --model m" + run:                                    "has no role",
		"--name p0 --role prefill" + run:                               "model.name",
		"--name p0 --endpoint http://127.0.0.1:1 --on-superseded exit": "a sidecar cannot stop",
		prefill + "--on-superseded stop" + run:                         "want stay or exit",
		prefill + "--health-listen 8081" + run:                         "want host:port",
		prefill + "--drain-stall -1s" + run:                            "want 0 or more",
		"--interface nosuch0 -- vllm serve m":                          "no address that the engine listens on",
		"--interface nosuch0 -- sglang serve m":                        "listens only on 127.0.0.1",
		"--name p0":                                                    "a sidecar needs a spec",
		prefill:                                                        "could not tell that the engine has died",
		prefill + "echo engine-started":                                "put -- before",
		prefill + "--":                                                 "no command after --",
		prefill + "--tp 0" + run:                                       "--tp is 0",
		prefill + "--ttl 2500ms" + run:                                 "whole seconds",
		prefill + "--label a=1 --label a=2" + run:                      "given as both",
		prefill + "--label zone" + run:                                 "key=value",
		prefill + "--endpoint http://0.0.0.0:8100" + run:               "wildcard",
		prefill + "--endpoint htp://node:8000" + run:                   "did you mean http",
		`-- vllm serve m --host 127.0.0.1 --kv-transfer-config {"kv_connector":"NixlConnector"}`: "without a kv_role",
		"-- vllm serve m --config gone.yaml":                                                     "gone.yaml",
		"-- vllm serve m --kv-transfer-config {kv_role:1}":                                       "--kv-transfer-config is not the JSON object",
		"-- vllm serve m --uds engine.sock":                                                      "give --endpoint",
		"--name p0 -- vllm serve m --headless":                                                   "would supersede node 0",
		prefill + "--health-url localhost:8100" + run:                                            "http or https URL",
		prefill + "--mirror nixl" + run:                                                          "want sglang or vllm-mooncake",
		prefill + "--mirror sglang" + run:                                                        "give --bootstrap",
		prefill + "--mirror sglang --bootstrap 8998" + run:                                       "want host:port",
		prefill + "--mirror sglang --connector nixl" + run:                                       "is for sglang",
		prefill + "--mirror vllm-mooncake" + run:                                                 "give --tp",
		prefill + "--node-rank 1" + run:                                                          "would supersede node 0",
		prefill + "--boot-id 12345" + run:                                                        "want a UUID",
		prefill + "--rendezvous leader" + run:                                                    "host:port",
		prefill + "-f " + testkit.WriteFile(t, t.TempDir(), "a.yaml", "seq: 3") + run:            "remove boot_id, lease",
		prefill + "-f " + testkit.WriteFile(t, t.TempDir(), "b.yaml", "sizes: {}") + run:         "sizes is not a known field",
		prefill + "-f " + filepath.Join(t.TempDir(), "gone.yaml") + run:                          "gone.yaml",
	} {
		agent := fleet.Run(strings.Fields("agent " + args)...)
		if code := agent.Wait(); code != 2 || !strings.Contains(agent.Output(), want) ||
			strings.Contains(agent.Output(), "engine-started") {
			t.Errorf("%s: exit %d and %q, want 2 and %q", args, code, agent.Output(), want)
		}
	}
}
