package feed_test

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// standInEngine answers every path with one status.
type standInEngine struct {
	*httptest.Server
	status, probes atomic.Int32
}

func newStandInEngine(t *testing.T) *standInEngine {
	e := &standInEngine{}
	e.status.Store(http.StatusOK)
	e.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(int(e.status.Load()))
		e.probes.Add(1)
	}))
	t.Cleanup(e.Close)
	return e
}

func (e *standInEngine) boot() *engine.Registration {
	reg := boot("m")
	reg.Endpoint = e.URL
	return reg
}

func (e *standInEngine) awaitProbes(t *testing.T) {
	t.Helper()
	goal := e.probes.Load() + 6
	testkit.Eventually(t, "the engine is probed", func() bool { return e.probes.Load() >= goal })
}

func newProbingRig(t *testing.T) *rig {
	r := newRig(t)
	r.config.Dials = true
	return r
}

func (r *rig) expectEngines(engines ...*standInEngine) {
	r.t.Helper()
	var hosts []string
	for _, e := range engines {
		hosts = append(hosts, hostOf(e.URL))
	}
	slices.Sort(hosts)
	r.expect(strings.Join(hosts, " "))
}

// publishRenewed renews a short lease until lapse is called.
func (r *rig) publishRenewed(name string, reg *engine.Registration) (lapse func()) {
	reg.TTLSeconds = engine.MinTTL
	r.publish(name, reg)
	stop := make(chan struct{})
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for {
			select {
			case <-stop:
				return
			case <-time.After(200 * time.Millisecond):
				_, _ = r.fleet.Renew(r.t.Context(), reg.Lease)
			}
		}
	})
	lapse = sync.OnceFunc(func() {
		close(stop)
		renewing.Wait()
	})
	r.t.Cleanup(lapse)
	return lapse
}

// keepOne has a feed keep one worker, whose engine a has expired.
func (r *rig) keepOne() (e *standInEngine, stopFeed func()) {
	e = newStandInEngine(r.t)
	lapse := r.publishRenewed("a", e.boot())
	stopFeed = r.startFeed("us", client.Filter{Model: "m"})
	r.expectEngines(e)
	if n := e.probes.Load(); n > 1 { // The first step may come before the first snapshot.
		r.t.Errorf("a ready engine got %d probes", n)
	}
	r.router.takeLog()
	lapse()
	r.fleet.Await("a", engine.Down)
	e.awaitProbes(r.t)
	r.expectEngines(e)
	r.expectChanges("")
	return e, stopFeed
}

func TestAnExpiredWorkerStaysWhileItAnswers(t *testing.T) {
	r := newProbingRig(t)
	e, stop := r.keepOne()
	r.awaitLog("the leases behind " + e.URL + " have lapsed")
	stop()
	r.startFeed("us", client.Filter{})
	e.awaitProbes(t)
	r.expectChanges("")
	r.router.restart()
	r.expectEngines(e)

	e.status.Store(http.StatusServiceUnavailable)
	r.expectEngines()
	r.awaitLog("answered 503")
	e.status.Store(http.StatusOK)
	r.expectEngines(e)
}

func TestWhatRemovesAKeptWorker(t *testing.T) {
	t.Parallel()
	ofAnotherModel := func(reg *engine.Registration) *engine.Registration {
		reg.Model.Name = "other"
		return reg
	}
	for cause, act := range map[string]func(*rig, *standInEngine){
		"connection refused": func(_ *rig, e *standInEngine) { e.Close() },
		"a is drained": func(r *rig, _ *standInEngine) {
			_, err := r.fleet.Drain(r.t.Context(), "a", engine.DrainRequest{})
			testkit.Check(r.t, err)
		},
		"is on the cordoned host 127.0.0.1": func(r *rig, _ *standInEngine) { r.cordonLoopback() },
		"a has ended: evicted":              func(r *rig, _ *standInEngine) { testkit.Check(r.t, r.fleet.Evict(r.t.Context(), "a", "")) },
		"a has another boot": func(r *rig, _ *standInEngine) {
			r.publish("a", ofAnotherModel(newStandInEngine(r.t).boot()))
		},
		"z has its endpoint": func(r *rig, e *standInEngine) { r.publish("z", ofAnotherModel(e.boot())) },
	} {
		t.Run(cause, func(t *testing.T) {
			r := newProbingRig(t)
			e, _ := r.keepOne()
			act(r, e)
			r.expectEngines()
			r.awaitLog(cause)
		})
	}
}

func TestAWorkerThatWasUnreadyIsNotKeptEvenIfNoStepSawThat(t *testing.T) {
	r := newProbingRig(t)
	e := newStandInEngine(t)
	reg := e.boot()
	lapse := r.publishRenewed("a", reg)
	r.startFeed("us", client.Filter{})
	r.expectEngines(e)
	// The feed's step waits for the router meanwhile.
	r.router.locked(func() {
		unready := *reg
		unready.Ready, unready.Seq = new(false), 1
		r.publish("a", &unready)
		lapse()
		r.fleet.Await("a", engine.Down)
	})
	r.expectEngines()
}

func TestWithoutProbesAnExpiredWorkerIsRemoved(t *testing.T) {
	r := newRig(t)
	e := newStandInEngine(t)
	lapse := r.publishRenewed("a", e.boot())
	r.startFeed("us", client.Filter{})
	r.expectEngines(e)
	lapse()
	r.expectEngines()
	if n := e.probes.Load(); n > 0 {
		t.Errorf("the engine got %d probes", n)
	}
}

func TestAWorkerThatLacksARankOrADPEngineIsKept(t *testing.T) {
	r := newProbingRig(t)
	wide, deep := newStandInEngine(t), newStandInEngine(t)
	first, second := wide.boot(), wide.boot()
	second.Parallel.DPOffset = 1
	r.publish("dp0", first)
	lapseEngine := r.publishRenewed("dp1", second)
	ranks := []*engine.Registration{deep.boot(), deep.boot()}
	for tp, reg := range ranks {
		reg.BootID, reg.Workerless, reg.Parallel.TP = ranks[0].BootID, false, 2
		reg.Workers = []engine.Worker{{Rank: engine.Rank{TP: tp}, Host: "127.0.0.1", Ports: map[string]int{"side_channel": 5600 + tp}}}
	}
	r.publishRenewed("tp", ranks[0])
	lapseRank := r.publishRenewed("tp", ranks[1])
	stop := r.startFeed("us", client.Filter{})
	r.expectEngines(wide, deep)
	r.router.takeLog()

	lapseEngine()
	lapseRank()
	r.fleet.Await("dp1", engine.Down)
	r.fleet.Await("tp", engine.Incomplete)
	stop()
	r.startFeed("us", client.Filter{})
	wide.awaitProbes(t)
	deep.awaitProbes(t)
	r.expectChanges("")

	_, err := r.fleet.Drain(t.Context(), "tp", engine.DrainRequest{})
	testkit.Check(t, err)
	r.expectEngines(wide)
}

func TestProbesThroughAnOutageAndAWipe(t *testing.T) {
	r := newProbingRig(t)
	healthy, dying, unprobeable := newStandInEngine(t), newStandInEngine(t), newStandInEngine(t)
	unprobeable.status.Store(http.StatusNotFound)
	for name, e := range map[string]*standInEngine{"a": healthy, "b": dying, "c": unprobeable} {
		r.publish(name, e.boot())
	}
	r.startFeed("us", client.Filter{})
	r.expectEngines(healthy, dying, unprobeable)

	r.registry.Stop()
	dying.awaitProbes(t)
	dying.status.Store(http.StatusServiceUnavailable)
	r.expectEngines(healthy, unprobeable)

	// When no worker answers, the fault may well be the feed's.
	healthy.status.Store(http.StatusServiceUnavailable)
	healthy.awaitProbes(t)
	r.expectEngines(healthy, unprobeable)
	healthy.status.Store(http.StatusOK)
	dying.status.Store(http.StatusOK)
	r.expectEngines(healthy, dying, unprobeable)

	r.registry.Restart()
	r.expectEngines(healthy, dying, unprobeable)

	r.registry.Stop()
	wiped := registrytest.Options{Listen: hostOf(r.registry.URL)}
	wiped.Registry.DataDir = t.TempDir()
	r.registry = registrytest.Start(t, wiped)
	r.expectEngines(healthy, dying)
	r.cordonLoopback()
	r.expectEngines()
}

func (r *rig) cordonLoopback() {
	_, err := r.fleet.Cordon(r.t.Context(), "127.0.0.1", engine.CordonRequest{})
	testkit.Check(r.t, err)
}
