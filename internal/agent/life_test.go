package agent_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// vllmFront stands in for the routes by which vLLM shows its health and its load.
type vllmFront struct {
	*httptest.Server
	running, scrapes            atomic.Int64
	coreDead, frozen, streaming atomic.Bool
	// guarded makes /metrics need an API key.
	guarded atomic.Bool
}

func newVLLMFront(t *testing.T) *vllmFront {
	v, mux := new(vllmFront), http.NewServeMux()
	mux.HandleFunc("/load", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, `{"server_load":0}`) })
	mux.HandleFunc("/health", func(w http.ResponseWriter, _ *http.Request) {
		if v.coreDead.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("/metrics", func(w http.ResponseWriter, r *http.Request) {
		if v.guarded.Load() && r.Header.Get("Authorization") == "" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		if n := v.scrapes.Add(1); v.streaming.Load() {
			_, _ = fmt.Fprintf(w, "vllm:generation_tokens_total %d\n", n)
		}
		_, _ = fmt.Fprintf(w, "vllm:num_requests_running %d\n", v.running.Load())
	})
	mux.HandleFunc("/health_generate", func(w http.ResponseWriter, _ *http.Request) {
		if v.frozen.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	v.Server = httptest.NewServer(mux)
	t.Cleanup(v.Close)
	return v
}

// awaitScrapes returns when the agent has had several more looks at the load.
func (v *vllmFront) awaitScrapes(t *testing.T) {
	t.Helper()
	enough := v.scrapes.Load() + 6
	testkit.Eventually(t, "the agent asks again", func() bool { return v.scrapes.Load() >= enough })
}

var untilSIGTERM = shell(`trap 'echo "engine got SIGTERM"; exit 0' TERM; trap 'exit 0' USR1; echo "id $KVREGISTRY_BOOT_ID"` + idle)

// registerItself does what a connector does inside the engine. It never releases its lease.
func registerItself(t *testing.T, fleet *enginetest.Fleet, name, bootID, endpoint string) {
	t.Helper()
	spec := engine.Spec{Role: engine.Decode, Model: engine.Model{Name: "m"}, Endpoint: endpoint, Workerless: true}
	_, err := fleet.Publish(t.Context(), name, &engine.Registration{BootID: bootID, Lease: uuid.NewString(), TTLSeconds: 300, Spec: spec})
	testkit.Check(t, err)
}

func lastExit(t *testing.T, fleet *enginetest.Fleet, name string) string {
	t.Helper()
	history, _, err := fleet.History(t.Context(), name)
	testkit.Check(t, err)
	b := history.Boots[0]
	if b.ExitCode == nil {
		return b.Reason
	}
	return strings.TrimSpace(fmt.Sprintln(b.Reason, *b.ExitCode, b.Signal))
}

func warned(text string) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return strings.Contains(strings.Join(s.Warnings, " "), text) }
}

func TestAnEngineIsListedAtOnceAndWarnedOfIfItNeverRegisters(t *testing.T) {
	fleet, _ := newFleet(t)
	agent := fleet.Agent("e", []string{"--health-url", "none", "--ttl", "300s"},
		[]string{"sh", "-c", `trap 'kill -KILL $$' USR1; echo "id $KVREGISTRY_BOOT_ID"` + idle})
	fleet.Await("e", engine.Incomplete, because(engine.ReasonStarting))
	fleet.Await("e", engine.Incomplete, warned("has not registered"))
	registerItself(t, fleet, "e", agent.Await(`id (\S+)\n`), "")
	fleet.Await("e", engine.Ready, func(s *engine.Summary) bool { return len(s.Warnings) == 0 })
	agent.Signal(syscall.SIGUSR1)
	agent.Wait()
	if got := lastExit(t, fleet, "e"); got != "crashed 137 SIGKILL" {
		t.Errorf("the boot ended as %q", got)
	}
}

// The connector's lease outlasts the test, so only the agent can have ended these boots.
func TestAnExitEndsABootThatHasOtherLeases(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, c := range map[string]struct {
		end  func(*enginetest.Process, *vllmFront)
		want string
	}{
		"core-killed": {func(agent *enginetest.Process, v *vllmFront) {
			v.coreDead.Store(true)
			fleet.Await("core-killed", engine.Unready)
			agent.Signal(syscall.SIGUSR1)
		}, "crashed 0"},
		"terminated": {func(agent *enginetest.Process, _ *vllmFront) { agent.Signal(syscall.SIGTERM) }, "stopped 0"},
		"drained": {func(agent *enginetest.Process, _ *vllmFront) {
			_, err := fleet.Drain(t.Context(), "drained", engine.DrainRequest{})
			testkit.Check(t, err)
			agent.Signal(syscall.SIGUSR1)
		}, "stopped 0"},
	} {
		v := newVLLMFront(t)
		agent := fleet.Agent(name, []string{"--endpoint", v.URL, "--drain-delay", "0s", "--ttl", "300s"}, untilSIGTERM)
		registerItself(t, fleet, name, agent.Await(`id (\S+)\n`), v.URL)
		agent.Await(`"registered"`)
		agent.Await("the engine is ready")
		fleet.Await(name, engine.Ready)
		c.end(agent, v)
		agent.Wait()
		if got := lastExit(t, fleet, name); got != c.want {
			t.Errorf("%s ended as %q, want %q", name, got, c.want)
		}
	}
}

func TestSIGTERMWaitsForTheEnginesWork(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, timeout := range map[string]string{"finishes": "1h", "never-finishes": "300ms"} {
		v := newVLLMFront(t)
		v.running.Store(1)
		agent := fleet.Agent(name, decoder("--endpoint", v.URL, "--drain-delay", "0s", "--drain-timeout", timeout), untilSIGTERM)
		fleet.Await(name, engine.Ready)
		agent.Signal(syscall.SIGTERM)
		if name == "finishes" {
			fleet.Await(name, engine.Draining)
			v.awaitScrapes(t)
			if strings.Contains(agent.Output(), "engine got SIGTERM") {
				t.Fatal("the engine got the signal while it was busy")
			}
			v.running.Store(0)
		} else {
			agent.Await("--drain-timeout is over")
		}
		agent.Await("engine got SIGTERM")
	}
}

func TestSIGTERMWaitsForAStreamOnlyWhileAHealthyEngineMakesTokens(t *testing.T) {
	for name, end := range map[string]func(*vllmFront){
		"stalls": func(v *vllmFront) { v.streaming.Store(false) }, "dies": func(v *vllmFront) { v.coreDead.Store(true) },
	} {
		t.Run(name, func(t *testing.T) {
			fleet, _ := newFleet(t)
			v := newVLLMFront(t)
			v.running.Store(1)
			v.streaming.Store(true)
			const stall = 2 * time.Second
			agent := fleet.Agent("d0", decoder("--endpoint", v.URL, "--drain-delay", "0s", "--drain-stall", stall.String()), untilSIGTERM)
			fleet.Await("d0", engine.Ready)
			agent.Signal(syscall.SIGTERM)
			for start := time.Now(); time.Since(start) < stall+stall/2; {
				v.awaitScrapes(t)
			}
			if strings.Contains(agent.Output(), "engine got SIGTERM") {
				t.Fatal("the stream was cut")
			}
			end(v)
			agent.Await("has made no token(?s).*engine got SIGTERM")
		})
	}
}

func TestAnUndrainAfterSIGTERMNeverMakesTheEngineReady(t *testing.T) {
	fleet, _ := newFleet(t)
	v := newVLLMFront(t)
	v.running.Store(1)
	agent := fleet.Agent("d0", decoder("--endpoint", v.URL, "--drain-delay", "0s"), untilSIGTERM)
	fleet.Await("d0", engine.Ready)
	agent.Signal(syscall.SIGTERM)
	fleet.Await("d0", engine.Draining)
	undrained, err := fleet.Undrain(t.Context(), "d0", "")
	testkit.Check(t, err)
	v.awaitScrapes(t)
	later, _, err := fleet.Get(t.Context(), "d0")
	testkit.Check(t, err)
	for _, s := range []*engine.Summary{undrained, later} {
		if s.State != engine.Unready || s.Reason != "shutting down" {
			t.Errorf("it is %s: %s", s.State, s.Reason)
		}
	}
}

func TestTheHealthRoutesFollowTheEngineAndNeverTheRegistry(t *testing.T) {
	t.Parallel()
	fleet, listen := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t)), testkit.FreeAddress(t)
	status := func(path string) int {
		code, _ := testkit.Send(t.Context(), http.MethodGet, "http://"+listen+path, nil)
		return code
	}
	expect := func(what string, healthz, readyz int) {
		t.Helper()
		testkit.Eventually(t, what, func() bool { return status("/healthz") == healthz && status("/readyz") == readyz })
	}
	v := newVLLMFront(t)
	v.coreDead.Store(true)
	agent := fleet.Agent("d0", decoder("--endpoint", v.URL, "--health-listen", listen, "--hung-after", "1ns"),
		shell(`trap '' TERM; while kill -0 $PPID; do sleep 0.05; done`))
	agent.Await("the engine is not ready")
	expect("a start of any length is no hang", 200, 503)
	v.coreDead.Store(false)
	expect("it serves", 200, 200)
	v.frozen.Store(true)
	expect("its core hangs", 503, 503)
	v.frozen.Store(false)
	expect("it serves again", 200, 200)
	agent.Signal(syscall.SIGTERM)
	expect("it drains", 200, 503)
}

func TestDrainWaitReturnsWhenTheAgentSeesNoWork(t *testing.T) {
	fleet, _ := newFleet(t)
	for name, c := range map[string]struct{ command, drain []string }{
		"parent":  {untilSIGTERM, []string{"drain", "parent"}},
		"sidecar": {nil, []string{"cordon", "127.0.0.1"}},
	} {
		v := newVLLMFront(t)
		v.running.Store(1)
		fleet.Agent(name, decoder("--endpoint", v.URL, "--drain-delay", "0s", "--ttl", "3s"), c.command)
		fleet.Await(name, engine.Ready)
		if late := fleet.Run(append(c.drain, "--yes", "--wait", "--timeout", "1s")...); late.Wait() != 1 ||
			!regexp.MustCompile("left in .*"+name).MatchString(late.Output()) {
			t.Errorf("at the timeout: exit %d, %s", late.Wait(), late.Output())
		}
		waiting := fleet.Run(append(c.drain, "--yes", "--wait")...)
		v.awaitScrapes(t)
		fleet.Await(name, engine.Draining, func(s *engine.Summary) bool { return s.Work == engine.Busy })
		v.running.Store(0)
		if waiting.Wait() != 0 {
			t.Errorf("exit %d, %s", waiting.Wait(), waiting.Output())
		}
		fleet.Await(name, engine.Draining, func(s *engine.Summary) bool { return s.Work == engine.Idle })
		testkit.Check(t, fleet.Uncordon(t.Context(), "127.0.0.1"))
	}
	fleet.Agent("unwatched", decoder(), untilSIGTERM)
	fleet.Await("unwatched", engine.Ready)
	if cannot := fleet.Run("drain", "unwatched", "--wait"); cannot.Wait() != 1 || !strings.Contains(cannot.Output(), "nobody can tell") {
		t.Errorf("without a watcher: exit %d, %s", cannot.Wait(), cannot.Output())
	}
}

// behindScript is a start script without exec, whose engine takes a while to stop.
var behindScript = shell(`sh -c 'trap "sleep 0.3; echo engine stopped in order; exit" TERM; echo started` + idle + `'; echo never`)

func TestAnEngineBehindAScriptGetsTheSignalAndTimeToStop(t *testing.T) {
	fleet, _ := newFleet(t)
	agent := fleet.Agent("d0", decoder("--drain-delay", "0s"), behindScript)
	agent.Await("started")
	fleet.Await("d0", engine.Ready)
	if code := agent.Terminate(); code != 143 || !strings.Contains(agent.Output(), "engine stopped in order") {
		t.Errorf("exit %d, with %s", code, agent.Output())
	}
	fleet.Await("d0", engine.Down, because("stopped"))
}

func TestAStartOnATakenPortDisturbsNobody(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	flags := append(o.Flags(), "--drain-delay", "0s")
	first := fleet.Agent("healthy", flags, enginetest.Command(o))
	healthy := fleet.Await("healthy", engine.Ready)
	var disturbed, secondEnded atomic.Bool
	table := fleet.NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
		if s.Name == "healthy" && (s.State != engine.Ready || s.BootID != healthy.BootID) {
			disturbed.Store(true)
		}
		secondEnded.Store(s.Name == "second" && s.State == engine.Down)
	}})
	defer table.Close()
	testkit.Check(t, table.Wait(t.Context()))

	// These engines load until they are told to go on, and then find the port taken.
	loading := shell(`trap 'exec "$@"' USR1; echo loading`+idle, enginetest.Command(o)...)
	for _, name := range []string{"healthy", "second"} {
		agent := fleet.Agent(name, flags, loading)
		agent.Await("loading")
		agent.Await("healthy still serves on")
		if name == "second" {
			fleet.Await(name, engine.Incomplete, warned("healthy still serves on"))
		}
		agent.Signal(syscall.SIGUSR1)
		agent.Await("address already in use")
		agent.Wait()
	}
	testkit.Eventually(t, "the watcher hears of the second's end", secondEnded.Load)
	if disturbed.Load() {
		t.Fatal("the healthy engine was taken out of routing")
	}

	// A successor that loads while the old engine stops gets the name after it.
	successor := fleet.Agent("healthy", flags, loading)
	successor.Await("loading")
	successor.Await("healthy still serves on")
	first.Terminate()
	successor.Signal(syscall.SIGUSR1)
	fleet.Await("healthy", engine.Ready, enginetest.After(healthy))
}

func TestASpecThatTheEngineFixedFirstStands(t *testing.T) {
	fleet, _ := newFleet(t)
	bootID := uuid.NewString()
	registerItself(t, fleet, "d0", bootID, "")
	agent := fleet.Agent("d0", decoder("--boot-id", bootID, "--revision", "other"), untilSIGTERM)
	agent.Await("id ")
	fleet.Await("d0", engine.Ready, warned("model.revision"))
	agent.Signal(syscall.SIGUSR1)
	fleet.Await("d0", engine.Down, because("stopped"))
}

func TestTheSearchForAnEnginesRegistrationScansNothingAndLogsARefusal(t *testing.T) {
	t.Parallel()
	registry := registrytest.Start(t, registrytest.Options{})
	var refuse, scanned atomic.Bool
	refuse.Store(true)
	front := testkit.NewHTTPProxy(t, registry.URL)
	front.Set(func(w http.ResponseWriter, r *http.Request) bool {
		isList := strings.HasSuffix(r.URL.Path, "/engines")
		if isList && !r.URL.Query().Has("boot_id") {
			scanned.Store(true)
		}
		if isList && refuse.Load() {
			http.Error(w, "no lists today", http.StatusTooManyRequests)
			return true
		}
		return false
	})
	fleet := enginetest.NewFleet(t, registry.URL)
	agent := fleet.Agent("d", []string{"--server", front.URL, "--health-url", "none"}, untilSIGTERM)
	agent.Await("cannot look for the engine's own registration")
	bootID := agent.Await(`id (\S+)\n`)
	registerItself(t, fleet, "another-engine-of-the-job", bootID, "")
	registerItself(t, fleet, "d-dp0", bootID, "")
	refuse.Store(false)
	agent.Await(`d-dp0.*"registered"`)
	fleet.Await("d", engine.Down, because("stopped"))
	agent.Signal(syscall.SIGUSR1)
	agent.Wait()
	list, _, err := fleet.List(t.Context(), client.ListQuery{BootID: bootID})
	testkit.Check(t, err)
	if scanned.Load() || !slices.EqualFunc(list.Engines, []string{"another-engine-of-the-job"},
		func(s engine.Summary, name string) bool { return s.Name == name }) {
		t.Errorf("scanned: %v; still live: %+v", scanned.Load(), list.Engines)
	}
}

func TestASidecarListsAnEngineThatIsStillLoading(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
	fleet.Agent("p0", o.Flags(), nil)
	starting := fleet.Await("p0", engine.Incomplete, because(engine.ReasonStarting))
	enginetest.Start(t, o)
	if ready := fleet.Await("p0", engine.Ready); ready.BootID != starting.BootID {
		t.Error("the boot changed")
	}
}
