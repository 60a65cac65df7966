//go:build interop

package interop

import (
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const (
	ttl    = 4 * time.Second
	settle = 6 * time.Second
)

type routerCase struct {
	name, kind string
	command    []string
	connector  engine.Connector
	dp         int
}

func sglangRouter() routerCase {
	command := []string{"python", "-m", "sglang_router.launch_router", "--pd-disaggregation"}
	return routerCase{"sglang-router", "sglang-router", command, engine.SGLang, 1}
}

func vllmRouter() routerCase {
	return routerCase{"vllm-router", "vllm-router", []string{"vllm-router", "--enable-igw"}, engine.NIXL, 1}
}

func smg(flags ...string) routerCase {
	// By module, as sglang-router installs a script named smg too.
	command := []string{"python", "-m", "smg.cli", "launch", "--pd-disaggregation", "--disable-tokenizer-autoload"}
	return routerCase{"smg" + strings.ReplaceAll(strings.Join(flags, ""), "--", "-"), "smg", append(command, flags...), engine.SGLang, 1}
}

// noRetries turns off what would hide a slow feed.
func noRetries() []string { return []string{"--disable-retries", "--disable-circuit-breaker"} }

func TestRoutersFollowTheFleet(t *testing.T) {
	t.Parallel()
	dpAware, mooncake := smg("--dp-aware"), smg()
	dpAware.dp = 2
	mooncake.name, mooncake.connector = "smg-mooncake", engine.Mooncake
	for _, c := range []routerCase{sglangRouter(), vllmRouter(), smg(), dpAware, mooncake} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			d := deploy(t, c)
			d.expectNoFailure("restart", d.restartInOrder)
			d.expectNoFailure("drain", d.drain)
			d.expectNoFailure("registry outage", d.stopTheRegistry)
			d.crash()
			d.restartTheRouter()
			d.failWithoutTheFeed()
		})
	}
}

// deployment is two prefill and two decode stand-ins under agents, and a real router.
type deployment struct {
	routerCase
	t        *testing.T
	registry *registrytest.Server
	fleet    *enginetest.Fleet
	port     int
	url      string
	router   *testkit.Child
	feed     *enginetest.Process
	engines  map[string]enginetest.Options
	agents   map[string]*enginetest.Process
}

func deploy(t *testing.T, c routerCase) *deployment {
	var options registrytest.Options
	options.Registry.Settle = settle
	d := &deployment{
		routerCase: c, t: t, registry: registrytest.Start(t, options), port: testkit.FreePort(t),
		engines: map[string]enginetest.Options{}, agents: map[string]*enginetest.Process{},
	}
	d.fleet, d.url = enginetest.NewFleet(t, d.registry.URL), "http://"+testkit.Address(d.port)
	d.startRouter()
	d.startFeed()
	for name, role := range map[string]engine.Role{"p0": engine.Prefill, "p1": engine.Prefill, "d0": engine.Decode, "d1": engine.Decode} {
		o := enginetest.NewOptions(t, role, c.connector)
		o.DP = c.dp
		d.engines[name] = o
		d.startEngine(name)
	}
	d.awaitWorkers("p0", "p1", "d0", "d1")
	d.awaitService()
	return d
}

func (d *deployment) startRouter() {
	d.router = startRouter(d.t, d.port, slices.Concat(d.command, []string{"--policy", "random"}, noRetries()))
}

func startRouter(t *testing.T, port int, command []string, env ...string) *testkit.Child {
	// A router that looks for a tokenizer finds only its own port.
	env = append(env, "HF_ENDPOINT=http://"+testkit.Address(port), "HF_HUB_OFFLINE=1", "TOKIO_WORKER_THREADS=2")
	p := testkit.Run(t, env, slices.Concat([]string{installed(t, ".venv/bin/"+command[0])}, command[1:], []string{
		"--host", "127.0.0.1", "--port", strconv.Itoa(port),
		"--prometheus-host", "127.0.0.1", "--prometheus-port", strconv.Itoa(testkit.FreePort(t)),
	})...)
	awaitListening(t, p, "http://"+testkit.Address(port)+"/workers")
	return p
}

func (d *deployment) startFeed() { d.feed = d.fleet.Run("feed", d.kind, d.url) }

func (d *deployment) startEngine(name string) {
	o := d.engines[name]
	flags := append(o.Flags(), "--ttl", ttl.String(), "--drain-delay", "2s", "--health-interval", "500ms")
	d.agents[name] = d.fleet.Agent(name, flags, enginetest.Command(o))
}

// workers returns the names of the engines that the router would pick, and the
// URLs of any others, sorted.
func (d *deployment) workers() (names []string) {
	var list struct {
		Workers []struct {
			URL     string `json:"url"`
			Healthy bool   `json:"is_healthy"`
			Type    string `json:"worker_type"`
		} `json:"workers"`
	}
	_, reply := testkit.Send(d.t.Context(), http.MethodGet, d.url+"/workers", nil)
	_ = json.Unmarshal([]byte(reply), &list)
	for _, w := range list.Workers {
		name, _, _ := strings.Cut(w.URL, "@")
		for n, o := range d.engines {
			if o.URL() == name {
				name = n
			}
		}
		// A placeholder is a prefill or a decode that is listed as a regular worker.
		if placeholder := w.Type == "regular" && d.engines[name].Role != engine.Both; w.Healthy && !placeholder {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (d *deployment) hasWorkers(names ...string) bool {
	return slices.Equal(d.workers(), slices.Sorted(slices.Values(slices.Repeat(names, d.dp))))
}

func (d *deployment) awaitWorkers(names ...string) {
	d.t.Helper()
	testkit.Eventually(d.t, "the router has "+strings.Join(names, ", "), func() bool {
		time.Sleep(50 * time.Millisecond)
		return d.hasWorkers(names...)
	})
}

func (d *deployment) awaitService() {
	d.t.Helper()
	testkit.Eventually(d.t, "a request succeeds", func() bool { return complete(d.url) == nil })
}

func (d *deployment) awaitTraffic(name string) {
	d.t.Helper()
	before := max(enginetest.Served(d.engines[name].URL()), 0)
	testkit.Eventually(d.t, name+" gets requests", func() bool {
		time.Sleep(50 * time.Millisecond)
		return enginetest.Served(d.engines[name].URL()) > before+5
	})
}

func (d *deployment) count(what string, action func(*load)) *load {
	l := underLoad(d.url, action)
	d.t.Logf("%s, %s: %d of %d requests failed", d.name, what, l.failed.Load(), l.sent.Load())
	return l
}

func (d *deployment) expectNoFailure(what string, action func(*load)) {
	if l := d.count(what, action); l.failed.Load() > 0 {
		d.t.Errorf("%s: a request failed with %v", what, l.example.Load())
	}
}

func (d *deployment) restartInOrder(*load) {
	d.awaitTraffic("p0")
	for _, name := range []string{"p0", "d0"} {
		if code := d.agents[name].Terminate(); code != 0 {
			d.t.Fatalf("the agent of %s exited with %d", name, code)
		}
		d.startEngine(name)
	}
	d.awaitTraffic("p0")
	d.awaitTraffic("d0")
}

func (d *deployment) drain(l *load) {
	ctx, url := d.t.Context(), d.engines["p1"].URL()
	if _, err := d.fleet.Drain(ctx, "p1", engine.DrainRequest{}); err != nil {
		d.t.Fatal(err)
	}
	d.awaitWorkers("p0", "d0", "d1")
	l.more(20) // Those that were already on their way.
	before := enginetest.Served(url)
	l.more(60)
	if before < 0 || enginetest.Served(url) != before {
		d.t.Errorf("the drained engine went from %d to %d requests", before, enginetest.Served(url))
	}
	if _, err := d.fleet.Undrain(ctx, "p1", ""); err != nil {
		d.t.Fatal(err)
	}
	d.awaitTraffic("p1")
}

// stopTheRegistry stops it for three TTLs, and kills the feed halfway.
func (d *deployment) stopTheRegistry(*load) {
	all := []string{"p0", "p1", "d0", "d1"}
	d.awaitWorkers(all...)
	hold := func(period time.Duration) {
		for end := time.Now().Add(period); time.Now().Before(end); time.Sleep(200 * time.Millisecond) {
			if !d.hasWorkers(all...) {
				d.t.Fatalf("in the outage the router has only %v", d.workers())
			}
		}
	}
	d.registry.Stop()
	hold(3 * ttl / 2)
	d.feed.Kill()
	d.startFeed()
	hold(3 * ttl / 2)
	d.registry.Restart()
	hold(settle + 2*time.Second)
	if strings.Contains(d.feed.Output(), "a worker") {
		d.t.Error("the restarted feed changed the router")
	}
}

// crash loses the requests that are in the engine, or on their way. No later one may fail.
func (d *deployment) crash() {
	d.count("crash", func(l *load) {
		d.awaitTraffic("p0")
		d.agents["p0"].KillEngine()
		d.agents["p0"].Wait()
		d.awaitWorkers("p1", "d0", "d1")
		l.more(20)
	})
	d.expectNoFailure("return from the crash", func(*load) {
		d.startEngine("p0")
		d.awaitTraffic("p0")
	})
}

// restartTheRouter also gives the new one a worker that is not the feed's.
func (d *deployment) restartTheRouter() {
	d.router.Kill()
	d.startRouter()
	o := enginetest.NewOptions(d.t, engine.Decode, d.connector)
	o.DP = d.dp
	enginetest.Start(d.t, o)
	byHand := object{"url": o.URL(), "worker_type": "decode"}
	if status, reply := testkit.Send(d.t.Context(), http.MethodPost, d.url+"/workers", byHand); status/100 != 2 {
		d.t.Fatalf("adding a worker by hand: %d %s", status, reply)
	}
	d.awaitWorkers("p0", "p1", "d0", "d1", o.URL())
	d.agents["d1"].KillEngine()
	d.awaitWorkers("p0", "p1", "d0", o.URL())
	d.awaitService()
}

// failWithoutTheFeed shows that the counts can see a worker that was not removed.
func (d *deployment) failWithoutTheFeed() {
	if code := d.feed.Terminate(); code != 0 {
		d.t.Errorf("the feed exited with %d", code)
	}
	l := d.count("a stop without the feed", func(l *load) {
		d.agents["p0"].Terminate()
		l.more(100)
	})
	if l.failed.Load() == 0 {
		d.t.Error("no request failed, so this test cannot tell whether the feed works")
	}
}

func TestVLLMRouterWithoutIGWIsExplained(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, registrytest.Start(t, registrytest.Options{}).URL)
	port := testkit.FreePort(t)
	static := enginetest.Start(t, enginetest.NewOptions(t, engine.Prefill, engine.NIXL)).URL()
	startRouter(t, port, []string{"vllm-router", "--vllm-pd-disaggregation", "--prefill", static, "--decode", static})
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	fleet.Agent("d0", o.Flags(), enginetest.Command(o))
	fleet.Run("feed", "vllm-router", "http://"+testkit.Address(port)).Await("start vllm-router with --enable-igw")
}

func TestAPIKeysReachTheRouter(t *testing.T) {
	t.Parallel()
	fleet := enginetest.NewFleet(t, registrytest.Start(t, registrytest.Options{}).URL)
	port := testkit.FreePort(t)
	url := "http://" + testkit.Address(port)
	startRouter(t, port, []string{"python", "-m", "sglang_router.launch_router", "--pd-disaggregation", "--api-key", "open-sesame"})
	o := enginetest.NewOptions(t, engine.Decode, engine.SGLang)
	agent := fleet.Agent("d0", o.Flags(), enginetest.Command(o))
	fleet.Run("feed", "sglang-router", url).Await("check the router's API key")
	feed := fleet.Run("feed", "sglang-router", url, "--api-key", "open-sesame")
	feed.Await("adding a worker")
	agent.Terminate()
	feed.Await("removing a worker")
}
