package dynamo_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// indexer is a stand-in for the registrations of Dynamo's. test/engines runs the real one.
type indexer struct {
	*httptest.Server
	mu sync.Mutex
	// sockets has each instance's endpoints by rank, and calls the changes since the last expect, as +PORT or -PORT.
	sockets map[uint64]map[int]string
	calls   []string
	lists   atomic.Int64
	broken  atomic.Bool
}

func newIndexer(t *testing.T) *indexer {
	x := &indexer{sockets: map[uint64]map[int]string{}}
	x.Server = httptest.NewServer(x)
	t.Cleanup(x.Close)
	return x
}

func (x *indexer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x.mu.Lock()
	defer x.mu.Unlock()
	var body struct {
		ID       uint64 `json:"instance_id"`
		DP       int    `json:"dp_rank"`
		Endpoint string
	}
	_ = json.NewDecoder(r.Body).Decode(&body)
	port := func(socket string) string { return socket[strings.LastIndex(socket, ":")+1:] }
	switch {
	case x.broken.Load():
		w.WriteHeader(http.StatusServiceUnavailable)
	case r.URL.Path == "/register":
		if x.sockets[body.ID] == nil {
			x.sockets[body.ID] = map[int]string{}
		}
		x.sockets[body.ID][body.DP], x.calls = body.Endpoint, append(x.calls, "+"+port(body.Endpoint))
		w.WriteHeader(http.StatusCreated)
	case r.URL.Path == "/unregister":
		x.calls = append(x.calls, "-"+port(x.sockets[body.ID][0]))
		delete(x.sockets, body.ID)
	default:
		x.lists.Add(1)
		all := []map[string]any{}
		for id, sockets := range x.sockets {
			all = append(all, map[string]any{"instance_id": id, "model_name": "m", "endpoints": sockets})
		}
		_ = json.NewEncoder(w).Encode(all)
	}
}

func (x *indexer) locked(do func()) {
	x.mu.Lock()
	defer x.mu.Unlock()
	do()
}

// expect waits for these calls in any order, and sees no other through ten more steps.
func (x *indexer) expect(t *testing.T, want string) {
	t.Helper()
	var got string
	read := func() { got = strings.Join(slices.Sorted(slices.Values(x.calls)), " ") }
	testkit.Eventually(t, "the indexer gets "+want, func() bool {
		x.locked(read)
		return len(got) >= len(want)
	})
	lists := x.lists.Load()
	testkit.Eventually(t, "the feed has looked again", func() bool { return x.lists.Load() > lists+10 })
	x.locked(func() {
		read()
		x.calls = nil
	})
	if got != want {
		t.Fatalf("the indexer got %q, want %q", got, want)
	}
}

type rig struct {
	*enginetest.Fleet
	t        *testing.T
	registry *registrytest.Server
}

func newRig(t *testing.T) rig {
	t.Parallel()
	registry := registrytest.Start(t, registrytest.Options{})
	return rig{enginetest.NewFleet(t, registry.URL), t, registry}
}

func (r rig) feed(urls string, flags ...string) *enginetest.Process {
	return r.Run(append([]string{"feed", "dynamo-indexer", urls, "--interval", "10ms"}, flags...)...)
}

func (r rig) engine() *enginetest.Engine {
	return enginetest.Start(r.t, enginetest.NewOptions(r.t, engine.Decode, engine.NIXL))
}

// boot registers a new life of a stand-in, with a DP rank for each port. Nothing dials those.
func (r rig) boot(name string, e *enginetest.Engine, change func(*engine.Registration), ports ...int) *engine.Registration {
	r.t.Helper()
	reg := &engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300, Spec: engine.Spec{
		Role: engine.Decode, Connector: engine.NIXL, Model: engine.Model{Name: "m", Revision: name}, Endpoint: e.URL(), Workerless: true,
	}}
	for dp, port := range ports {
		reg.KVEvents = append(reg.KVEvents, engine.KVEventSource{DP: dp, Endpoint: fmt.Sprint("tcp://127.0.0.1:", port), BlockSize: 16})
	}
	if change != nil {
		change(reg)
	}
	_, err := r.Publish(r.t.Context(), name, reg)
	testkit.Check(r.t, err)
	return reg
}

func TestABootStaysForAsLongAsItLivesAndNoLonger(t *testing.T) {
	r, x := newRig(t), newIndexer(t)
	x.locked(func() { x.sockets[7] = map[int]string{0: "tcp://127.0.0.1:7"} })
	a, b := r.engine(), r.engine()
	r.boot("a", a, nil, 1, 2)
	other := r.boot("b", b, func(reg *engine.Registration) { reg.Role, reg.Ready = engine.Prefill, new(false) }, 3)
	r.boot("silent", r.engine(), nil)
	feed := r.feed(x.URL)
	x.expect(t, "+1 +2 +3")
	feed.Await("silent.*has no KV event source")
	for _, command := range []string{"drain a", "cordon 127.0.0.1 --yes"} {
		if p := r.Run(strings.Fields(command)...); p.Wait() != 0 {
			t.Fatal(p.Output())
		}
	}
	x.expect(t, "")
	r.boot("a", a, nil, 1, 2)
	x.expect(t, "+1 +2 -1")
	testkit.Check(t, r.Release(t.Context(), other.Lease, engine.ReasonCrashed))
	x.expect(t, "-3")
	if feeds := r.Run("feeds"); feeds.Wait() != 0 || strings.Contains(feeds.Output(), x.URL) || a.Probed.Load()+b.Probed.Load() > 0 {
		t.Errorf("the feed has sent a real request, or has reported: %s", feeds.Output())
	}
}

func TestARestartedFeedKeepsWhatLivesAndRemovesWhatHasEnded(t *testing.T) {
	r, x := newRig(t), newIndexer(t)
	restarting := r.engine()
	r.boot("a", r.engine(), nil, 1)
	r.boot("b", restarting, nil, 2)
	feed := r.feed(x.URL)
	x.expect(t, "+1 +2")
	r.boot("lapsed", r.engine(), func(reg *engine.Registration) { reg.TTLSeconds = 5 }, 3)
	x.expect(t, "+3")
	r.Await("lapsed", engine.Down)
	x.expect(t, "")
	feed.Terminate()
	r.boot("b", restarting, nil, 2)
	r.registry.Stop()
	r.feed(x.URL).Await("the watch is broken")
	x.expect(t, "")
	r.registry.Restart()
	x.expect(t, "+2 -2")
}

func TestEachReplicaIsRefilledAndCatchesUp(t *testing.T) {
	r, first, second := newRig(t), newIndexer(t), newIndexer(t)
	e := r.engine()
	r.boot("a", e, nil, 1)
	feed := r.feed(first.URL + "," + second.URL)
	first.expect(t, "+1")
	second.expect(t, "+1")
	first.broken.Store(true)
	feed.Await("503 Service Unavailable")
	r.boot("a", e, nil, 1)
	second.expect(t, "+1 -1")
	first.broken.Store(false)
	first.expect(t, "+1 -1")
	r.registry.Stop()
	second.locked(func() { clear(second.sockets) })
	second.expect(t, "+1")
	first.expect(t, "")
}

func TestFeedsWithOtherFiltersShareAnIndexer(t *testing.T) {
	r, x := newRig(t), newIndexer(t)
	r.boot("a", r.engine(), nil, 1)
	r.boot("b", r.engine(), func(reg *engine.Registration) { reg.Role = engine.Prefill }, 2)
	r.feed(x.URL, "--role", "decode")
	x.expect(t, "+1")
	r.feed(x.URL, "--role", "prefill")
	x.expect(t, "+2")
}

func TestADPEngineOutlivesARestartOfAnotherAtItsEndpoint(t *testing.T) {
	r, x := newRig(t), newIndexer(t)
	e, second := r.engine(), func(reg *engine.Registration) { reg.Parallel.DPOffset = 1 }
	r.boot("a", e, nil, 1)
	r.boot("b", e, second, 2)
	r.feed(x.URL)
	x.expect(t, "+1 +2")
	r.boot("b", e, second, 2)
	x.expect(t, "+2 -2")
}

func TestBadArgumentsAreNamed(t *testing.T) {
	r, x := newRig(t), newIndexer(t)
	for args, want := range map[string]string{
		"dynamo-indexer " + x.URL + ",":                 "want one such as",
		"dynamo-indexer " + x.URL + " --routing-group=": "--routing-group is empty",
		"dynamo-indexer " + x.URL + " --events-port 1":  "only for feed llm-d",
		"llm-d " + t.TempDir() + "/f --events-port -1":  "want a port",
	} {
		if p := r.Run(strings.Fields("feed " + args)...); p.Wait() == 0 || !strings.Contains(p.Output(), want) {
			t.Errorf("%s: %s", args, p.Output())
		}
	}
}
