package feed_test

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/gateway"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// rig is a real registry, and a stand-in router. Without config.Dials, nothing dials the engines' endpoints.
type rig struct {
	t        *testing.T
	registry *registrytest.Server
	fleet    unprobedFleet
	router   *standInRouter
	logFile  *os.File
	// config and metrics are for the feeds that start after they are set.
	config  feed.Config
	metrics *feed.Metrics
}

// unprobedFleet runs feeds that dial no engine, as many endpoints here are made up and not on loopback.
type unprobedFleet struct{ *enginetest.Fleet }

func (f unprobedFleet) Run(args ...string) *enginetest.Process {
	if args[0] == "feed" {
		args = slices.Insert(args, 1, "--on-expiry", "remove")
	}
	return f.Fleet.Run(args...)
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	logFile, err := os.Create(filepath.Join(t.TempDir(), "log"))
	testkit.Check(t, err)
	t.Cleanup(func() { _ = logFile.Close() })
	registry := registrytest.Start(t, registrytest.Options{})
	fleet := unprobedFleet{enginetest.NewFleet(t, registry.URL)}
	return &rig{t: t, registry: registry, fleet: fleet, router: newStandInRouter(t), logFile: logFile}
}

func (r *rig) startFeed(owner string, filter client.Filter) (stop func()) {
	options := feed.Options{
		Config: r.config, Interval: 10 * time.Millisecond, Probe: feed.ProbeOptions{Interval: 10 * time.Millisecond},
		Metrics: cmp.Or(r.metrics, feed.NewMetrics()), Log: slog.New(slog.NewTextHandler(r.logFile, nil)),
	}
	options.Filter, options.Owner = filter, feed.Owner{Name: owner}
	if owner == "" {
		options.Owner = feed.Owner{Name: "default", Filter: feed.FilterMark(filter)}
	}
	router, err := gateway.New(workerapi.Options{URL: r.router.URL, Owner: options.Owner, OnFailedCall: options.Metrics.CountFailedCall})
	testkit.Check(r.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := feed.Run(ctx, r.fleet.Client, router, options); err != nil {
			r.t.Error(err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	r.t.Cleanup(stop)
	return stop
}

// boot is a new life of an engine, whose host is its name and whose model is its first letter.
func boot(name string) *engine.Registration {
	return &engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300, Spec: engine.Spec{
		Role: engine.Prefill, Model: engine.Model{Name: name[:1]}, Endpoint: "http://" + name, Workerless: true,
		Bootstrap: &engine.HostPort{Host: name, Port: 8998},
	}}
}

func (r *rig) publish(name string, reg *engine.Registration) *engine.Registration {
	r.t.Helper()
	if _, err := r.fleet.Publish(r.t.Context(), name, reg); err != nil {
		r.t.Fatal(err)
	}
	return reg
}

// expect waits for the workers, and then sees them stay through ten more rounds.
func (r *rig) expect(hosts string) {
	r.t.Helper()
	testkit.Eventually(r.t, "the router has "+hosts, func() bool { return r.router.hosts() == hosts })
	r.router.locked(func() { r.router.lists = 0 })
	testkit.Eventually(r.t, "the feed has looked again", func() (done bool) {
		r.router.locked(func() { done = r.router.lists >= 10 && len(r.router.jobs) == 0 })
		return done
	})
	if got := r.router.hosts(); got != hosts {
		r.t.Fatalf("the router went from %q to %q", hosts, got)
	}
}

func (r *rig) expectChanges(want string) {
	r.t.Helper()
	if got := r.router.takeLog(); got != want {
		r.t.Fatalf("the feed asked for %q, want %q", got, want)
	}
}

func (r *rig) awaitLog(text string) {
	r.t.Helper()
	testkit.Eventually(r.t, "the feed logs "+text, func() bool {
		return strings.Contains(testkit.ReadFile(r.t, r.logFile.Name()), text)
	})
}

func TestTheRouterFollowsRestartsDrainsAndCrashes(t *testing.T) {
	r := newRig(t)
	r.publish("a", boot("a"))
	b := r.publish("b", boot("b"))
	r.startFeed("us", client.Filter{})
	r.expect("a b")
	r.router.takeLog()

	next := r.publish("a", boot("a"))
	r.awaitLog(next.BootID)
	r.expect("a b")
	r.expectChanges("remove a, add a")

	_, err := r.fleet.Drain(t.Context(), "a", engine.DrainRequest{})
	testkit.Check(t, err)
	r.expect("b")
	_, err = r.fleet.Undrain(t.Context(), "a", "")
	testkit.Check(t, err)
	testkit.Check(t, r.fleet.Release(t.Context(), b.Lease, engine.ReasonCrashed))
	r.expect("a")

	r.router.restart()
	r.expect("a")
	r.router.locked(func() {
		for _, w := range r.router.workers {
			if w.Type != "prefill" || w.BootstrapPort != 8998 {
				t.Errorf("the router has %+v", w)
			}
		}
	})
}

func TestWorkersOfOthersAreLeftAlone(t *testing.T) {
	r := newRig(t)
	r.router.locked(func() {
		r.router.workers["1"], r.router.workers["2"] = worker{ID: "1", URL: "http://static"}, worker{ID: "2", URL: "http://a2"}
	})
	for _, name := range []string{"a1", "a2", "b1"} {
		r.publish(name, boot(name))
	}
	r.startFeed("for-a", client.Filter{Model: "a"})
	r.startFeed("for-b", client.Filter{Model: "b"})
	r.expect("a1 a2 b1 static")
	r.awaitLog("has http://a2 from someone else")
	testkit.Check(t, r.fleet.Evict(t.Context(), "a2", ""))
	testkit.Check(t, r.fleet.Evict(t.Context(), "a1", ""))
	r.expect("a2 b1 static")
}

func TestAFailedJobIsReportedAndTriedAgain(t *testing.T) {
	r := newRig(t)
	r.router.locked(func() { r.router.refuse = "http://a" })
	r.publish("a", boot("a"))
	r.publish("b", boot("b"))
	r.startFeed("us", client.Filter{})
	r.awaitLog("adding http://a: the router's job failed: no route to the worker")
	r.expect("b")
	r.router.locked(func() { r.router.refuse = "" })
	r.expect("a b")
}

func TestAnAdditionThatHangsHoldsUpNoRemoval(t *testing.T) {
	r := newRig(t)
	a := r.publish("a", boot("a"))
	r.startFeed("us", client.Filter{})
	r.expect("a")
	r.router.holdPosts.Lock()
	release := sync.OnceFunc(r.router.holdPosts.Unlock)
	defer release()
	r.publish("b", boot("b"))
	r.awaitLog("url=http://b")
	testkit.Check(t, r.fleet.Release(t.Context(), a.Lease, engine.ReasonCrashed))
	r.expect("")
	release()
	r.expect("b")
	r.expectChanges("add a, remove a, add b")
}

func TestNoOutageEmptiesTheRouter(t *testing.T) {
	r := newRig(t)
	r.publish("a", boot("a"))
	b := r.publish("b", boot("b"))
	r.publish("c", boot("c"))
	stop := r.startFeed("us", client.Filter{})
	r.expect("a b c")
	r.router.takeLog()

	r.registry.Stop()
	r.expect("a b c")
	stop()
	r.startFeed("us", client.Filter{})
	r.expect("a b c")
	r.expectChanges("")
	r.router.restart()
	r.expect("a b c")
	r.router.takeLog()

	// The registry returns with no data, and says that it is unsettled.
	wiped := registrytest.Options{Listen: hostOf(r.registry.URL)}
	wiped.Registry.Settle, wiped.Registry.DataDir = time.Hour, t.TempDir()
	r.registry = registrytest.Start(t, wiped)
	r.publish("d", boot("d"))
	r.expect("a b c d")
	testkit.Check(t, r.fleet.Release(t.Context(), r.publish("b", b).Lease, engine.ReasonCrashed))
	r.expect("a c d")
	r.expectChanges("add d, remove b")

	r.registry.Stop()
	wiped.Registry.Settle = 0
	r.registry = registrytest.Start(t, wiped)
	r.expect("d")
}

func TestMistakesEndTheCommand(t *testing.T) {
	r := newRig(t)
	config := testkit.WriteFile(t, t.TempDir(), "config.yaml", "plugins: []\n")
	for args, want := range map[string]string{
		"sglang-router":                                  "want a kind of router",
		"envoy " + r.router.URL:                          "want sglang-router, smg, vllm-router, llm-d or kubernetes",
		"vllm-router " + hostOf(r.router.URL):            "want one such as http://",
		"smg " + r.router.URL + " --role x":              "want prefill, decode or both",
		"smg " + r.router.URL + " --label zone":          "key=value",
		"smg " + r.router.URL + " --on-expiry keep":      "want probe or remove",
		"smg " + r.router.URL + " --health-path health":  "want one such as /health",
		"smg " + r.router.URL + " --metrics-listen 9100": "missing port",
		"smg " + r.router.URL + " --switch-after -1s":    "want 0 or more",
		"smg " + r.router.URL + " --pairing all":         "want hold, label or warn",
		"llm-d " + config:                                "will not be overwritten",
		"llm-d " + config + ".d/endpoints.yaml":          "a directory that exists",
	} {
		p := r.fleet.Run(strings.Fields("feed " + args)...)
		if code := p.Wait(); code != 2 || !strings.Contains(p.Output(), want) {
			t.Errorf("%s: exit %d and %q, want 2 and %q", args, code, p.Output(), want)
		}
	}
}
