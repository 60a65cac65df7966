package agent_test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func hasNodes(n int) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return len(s.Nodes) == n }
}

// startNodes starts the agents of a two-node SGLang prefill that is not healthy yet. Node 1 knows only the name and the boot id.
func startNodes(t *testing.T, fleet *enginetest.Fleet, flags ...string) (e *enginetest.Engine, first, second *enginetest.Process) {
	flags = append(flags, "--boot-id", uuid.NewString())
	e, first = startLoading(t, fleet, engine.Prefill, append(slices.Clone(flags), "--node", "gpu-a", "--revision", "abc1234")...)
	second = fleet.Agent("e0", append(flags, "--node", "gpu-b"), sglangCommand(t, e, "--nnodes", "2", "--node-rank", "1"))
	fleet.Await("e0", engine.Incomplete, hasNodes(2))
	return e, first, second
}

func TestAnEngineIsUnreadyOnceANodeHasNeitherALeaseNorAnAnswer(t *testing.T) {
	fleet, _ := newFleet(t)
	e, _, second := startNodes(t, fleet, "--ttl", "2s")
	e.Unhealthy.Store(false)
	fleet.Await("e0", engine.Ready)

	second.Freeze() // Its machine still answers.
	fleet.Await("e0", engine.Incomplete, func(s *engine.Summary) bool { return slices.Equal(s.LostNodes(), []string{"gpu-b"}) })
	second.Signal(syscall.SIGCONT)
	fleet.Await("e0", engine.Ready)

	second.Kill()
	if s := fleet.Await("e0", engine.Unready); !strings.Contains(s.Reason, "node gpu-b is lost") {
		t.Errorf("the reason is %q", s.Reason)
	}
}

func TestEachNodeRegistersItsPluginsRanksUnderNodeZerosSpec(t *testing.T) {
	fleet, _ := newFleet(t)
	e, first, second := startNodes(t, fleet)
	last := &engine.Summary{}
	for switches, role := range []engine.Role{engine.Prefill, engine.Decode} {
		agents, key := []*enginetest.Process{first, second}, socket.Key{Switches: switches}
		for rank, agent := range slices.Backward(agents) {
			for local := range 2 {
				part := pluginOf(role, engine.SGLang, 4, 2*rank+local)
				part.Key = key
				reportTo(t, agent, socket.Report{Engine: part})
			}
		}
		if switches == 0 {
			fleet.Await("e0", engine.Unready)
			e.Unhealthy.Store(false)
		}
		last = fleet.Await("e0", engine.Ready, enginetest.After(last), hasNodes(2))
		status, err := fleet.Status(t.Context())
		if err != nil || status.Leases != 2 || status.Watchers != 2 || last.Role != role || last.Model.Revision != "abc1234" {
			t.Errorf("got %+v, %+v and %v", last, status, err)
		}
		for _, agent := range agents {
			if boot := announced(t, agent, key); boot.BootID != last.BootID {
				t.Errorf("a plug-in is told %+v, want %s", boot, last.BootID)
			}
		}
	}
}

func TestANodeBehindAStartScriptAddsItsRanksAfterNodeZero(t *testing.T) {
	fleet, _ := newFleet(t)
	flags := []string{"--boot-id", uuid.NewString(), "--health-url", "none"}
	first := fleet.Agent("e0", append(slices.Clone(flags), "--health-interval", "2s"), stockCommand(t, "start-script"))
	first.Await(`"registered"`)
	second := fleet.Agent("e0", append(flags, "--node-rank", "1"), stockCommand(t, "start-script"))
	second.Await(`"registered"`)
	reportTo(t, first, socket.Report{Engine: pluginOf(engine.Decode, engine.SGLang, 2, 0)})
	fleet.Await("e0", engine.Incomplete, hasPluginSpec)
	reportTo(t, second, socket.Report{Engine: pluginOf(engine.Decode, engine.SGLang, 2, 1)})
	fleet.Await("e0", engine.Ready, hasPluginSpec)
}

func TestAnEngineWithAPluginOnOnlyOneNodeServesAsStockWithBothNodes(t *testing.T) {
	for rank := range 2 {
		t.Run(fmt.Sprint("node ", rank), func(t *testing.T) {
			fleet, _ := newFleet(t)
			e, first, second := startNodes(t, fleet, "--on-superseded", "exit")
			reportTo(t, []*enginetest.Process{first, second}[rank], socket.Report{Engine: pluginOf(engine.Prefill, engine.SGLang, 2, rank)})
			if rank == 0 {
				fleet.Await("e0", engine.Incomplete, hasPluginSpec)
			}
			e.Unhealthy.Store(false)
			if s := fleet.Await("e0", engine.Ready, hasNodes(2)); hasPluginSpec(s) || s.Replicas[0].Ports["zmq"] != e.RankPort(0) {
				t.Errorf("got %+v", s)
			}
			second.Signal(syscall.SIGUSR1)
			fleet.Await("e0", engine.Down, because(engine.ReasonCrashed))
		})
	}
}

func TestANodeWithoutAnAPIServerWaitsForTheWholeEnginesWork(t *testing.T) {
	for name, c := range map[string]struct {
		headless                []string
		guarded, registryIsAway bool
	}{
		"headless":                   {headless: []string{"--headless"}},
		"without the engine's key":   {headless: []string{"--api-server-count", "0"}, guarded: true},
		"while the registry is away": {headless: []string{"--headless"}, registryIsAway: true},
	} {
		t.Run(name, func(t *testing.T) {
			fleet, registry := newFleet(t)
			v := newVLLMFront(t)
			v.running.Store(1)
			v.guarded.Store(c.guarded)
			flags := []string{"--boot-id", uuid.NewString(), "--drain-delay", "0s", "--ttl", "3s"}
			first := fleet.Agent("d0", append(decoder("--endpoint", v.URL, "--engine-api-key", "key"), flags...), untilSIGTERM)
			fleet.Await("d0", engine.Ready)
			second := fleet.Agent("d0", flags,
				vllmCommand(t, "", 8000, nixlConfig(engine.Decode), append(c.headless, "-n", "2", "-r", "1")...))
			fleet.Await("d0", engine.Ready, hasNodes(2))
			if c.registryIsAway {
				testkit.Eventually(t, "both nodes watch", func() bool {
					status, err := fleet.Status(t.Context())
					return err == nil && status.Watchers == 2
				})
				v.awaitScrapes(t)
				registry.Stop()
			}
			first.Signal(syscall.SIGTERM)
			second.Signal(syscall.SIGTERM)
			for range 3 {
				v.awaitScrapes(t)
			}
			if !second.Running() {
				t.Fatal("node 1 has stopped under node 0's requests")
			}
			v.running.Store(0)
			if first.Wait() != 0 || second.Wait() != 143 {
				t.Errorf("the agents exited with %d and %d", first.Wait(), second.Wait())
			}
		})
	}
}
