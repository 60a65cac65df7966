package kubernetes_test

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	"k8s.io/client-go/rest"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/kubernetes"
	"github.com/kvregistry/kvregistry/internal/podref"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
)

// rig is a real registry, and a stand-in API server. Its engines have names such as pA1: the role, the revision and anything.
type rig struct {
	*apiServer
	t        *testing.T
	registry *registrytest.Server
	fleet    *enginetest.Fleet
	logFile  *os.File
	leases   map[string]string
	// options are for the feeds that start after they are set.
	options kubernetes.Options
	steps   atomic.Int64
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	logFile, err := os.Create(filepath.Join(t.TempDir(), "log"))
	testkit.Check(t, err)
	r := &rig{apiServer: newAPIServer(t), t: t, registry: registrytest.Start(t, registrytest.Options{}), logFile: logFile, leases: map[string]string{}}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(r.log())
		}
		_ = logFile.Close()
	})
	r.fleet = enginetest.NewFleet(t, r.registry.URL)
	r.options = kubernetes.Options{
		Config:  feed.Config{Owner: feed.Owner{Name: "default"}, SwitchAfter: time.Hour},
		Cluster: &rest.Config{Host: r.URL}, Namespaces: []string{"llm"}, Registry: r.fleet.Client,
		OnFailedCall: func(string) {}, Log: slog.New(slog.NewTextHandler(logFile, nil)),
	}
	return r
}

func (r *rig) log() string { return testkit.ReadFile(r.t, r.logFile.Name()) }

func (r *rig) awaitLog(text string) {
	r.t.Helper()
	testkit.Eventually(r.t, "the log has "+text, func() bool { return strings.Contains(r.log(), text) })
}

type counted struct {
	feed.Router
	steps *atomic.Int64
}

func (c counted) List(ctx context.Context) (feed.Listing, error) {
	c.steps.Add(1)
	return c.Router.List(ctx)
}

func (r *rig) startFeed() (stop func()) {
	router, err := kubernetes.New(r.options)
	testkit.Check(r.t, err)
	options := feed.Options{
		Config: r.options.Config, Interval: 10 * time.Millisecond, Probe: feed.ProbeOptions{Interval: 10 * time.Millisecond},
		Metrics: feed.NewMetrics(), Log: r.options.Log,
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := feed.Run(ctx, r.fleet.Client, counted{router, &r.steps}, options); err != nil {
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

func (r *rig) register(name string, in podref.Ref, changes ...func(*engine.Registration)) {
	r.t.Helper()
	r.leases[name] = uuid.NewString()
	reg := &engine.Registration{BootID: uuid.NewString(), Lease: r.leases[name], TTLSeconds: 300, Spec: engine.Spec{
		Role: map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode}[name[0]], Model: engine.Model{Name: "m", Revision: name[1:2]},
		Endpoint: "http://" + testkit.FreeAddress(r.t), Workerless: true, Labels: in.Labels(),
	}}
	for _, change := range changes {
		change(reg)
	}
	_, err := r.fleet.Publish(r.t.Context(), name, reg)
	testkit.Check(r.t, err)
}

// start gives each engine a pod of its name.
func (r *rig) start(names string, changes ...func(*engine.Registration)) {
	r.t.Helper()
	for name := range strings.FieldsSeq(names) {
		r.register(name, r.create("llm", strings.ToLower(name)), changes...)
	}
}

func (r *rig) drain(name string) {
	_, err := r.fleet.Drain(r.t.Context(), name, engine.DrainRequest{})
	testkit.Check(r.t, err)
}

// expect waits for the serving pods, and then sees no patch in ten more steps.
func (r *rig) expect(pods string) {
	r.t.Helper()
	testkit.Eventually(r.t, "the serving pods are "+pods, func() bool {
		before, enough := len(r.patches()), r.steps.Load()+10
		testkit.Eventually(r.t, "the feed has looked again", func() bool { return r.steps.Load() >= enough })
		return r.serving() == pods && len(r.patches()) == before
	})
}

func (r *rig) checkNeverMixed() {
	r.t.Helper()
	for _, pods := range r.patches() {
		if strings.Contains(pods, "pa") && strings.Contains(pods, "db") || strings.Contains(pods, "pb") && strings.Contains(pods, "da") {
			r.t.Errorf("%s served together", pods)
		}
	}
}

func TestOnePoolIsLabelledAndASwitchNeverMixesTwo(t *testing.T) {
	for _, lag := range []bool{false, true} {
		t.Run(fmt.Sprint("the watch lags: ", lag), func(t *testing.T) {
			r := newRig(t)
			r.start("pA1 pA2 dA pB dB")
			r.startFeed()
			r.expect("da pa1 pa2")
			pools, _, err := r.fleet.Pools(t.Context(), client.Filter{})
			testkit.Check(t, err)
			id := pools.Pools[slices.IndexFunc(pools.Pools, func(p plan.Pool) bool { return p.Revision == "A" })].ID
			if got := r.labels("da"); !maps.Equal(got, map[string]string{"app": "da", "kvregistry_serving": "true", "kvregistry_pool": id}) {
				t.Errorf("the labels are %v, and the pool is %s", got, id)
			}
			r.locked(func() { r.watchesLag = lag })
			r.drain("dA")
			r.expect("db pb")
			r.checkNeverMixed()
			if got := r.labels("pa1"); len(got) != 1 || len(r.patches()) != 8 {
				t.Errorf("a held pod has %v, after the patches %q", got, r.patches())
			}
		})
	}
}

func TestAPatchWhoseReplyWasLostIsUndoneBeforeAnotherPoolServes(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	r.start("pB dB", func(reg *engine.Registration) { reg.Ready = new(false) })
	r.drain("pA")
	r.drain("dA")
	r.startFeed()
	r.expect("")
	r.locked(func() { r.watchesLag, r.repliesAreLost = true, true })
	for _, name := range []string{"pA", "dA"} {
		_, err := r.fleet.Undrain(t.Context(), name, "")
		testkit.Check(t, err)
	}
	testkit.Eventually(t, "A serves", func() bool { return r.serving() == "da pa" })
	r.locked(func() { r.forbidden = "a" })
	r.drain("dA")
	for _, name := range []string{"pB", "dB"} {
		r.register(name, r.pods[strings.ToLower(name)].Ref)
	}
	r.awaitLog("the router must first drop")
	r.locked(func() { r.forbidden, r.repliesAreLost = "", false })
	r.expect("db pb")
	r.checkNeverMixed()
}

func TestPairingLabelGivesEachPoolItsOwn(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	stop := r.startFeed()
	r.expect("da pa")
	stop()
	before := r.labels("pa")["kvregistry_pool"]
	r.options.Pairing = feed.Label
	r.start("dB")
	r.startFeed()
	r.expect("da pa") // llm-d would give a lone decoder any prefill.
	r.start("pB")
	r.expect("da db pa pb")
	pool := func(name string) string { return r.labels(name)["kvregistry_pool"] }
	if pool("pa") != before || pool("da") != before || pool("pb") != pool("db") || pool("pb") == before || pool("pb") == "" {
		t.Errorf("A had %s, and the pools are %s, %s, %s and %s", before, pool("pa"), pool("da"), pool("pb"), pool("db"))
	}
}

func TestALabelStaysOffUntilSMGWouldSeeItsReturn(t *testing.T) {
	r := newRig(t)
	r.options.RelabelAfter = time.Second
	r.start("pA1 pA2 dA")
	r.startFeed()
	r.expect("da pa1 pa2")
	drained := time.Now()
	r.drain("pA1")
	testkit.Eventually(t, "the label is off", func() bool { return r.serving() == "da pa2" })
	_, err := r.fleet.Undrain(t.Context(), "pA1", "")
	testkit.Check(t, err)
	testkit.Eventually(t, "the label is back", func() bool { return r.serving() == "da pa1 pa2" })
	if off := time.Since(drained); off < time.Second || len(r.patches()) != 5 {
		t.Errorf("it was off for %v, and the patches left %q", off, r.patches())
	}
}

func TestAServingPoolKeepsItsLabelWhenItsIDChanges(t *testing.T) {
	r := newRig(t)
	r.start("pA1 dA")
	r.startFeed()
	r.expect("da pa1")
	before := r.labels("da")["kvregistry_pool"]
	r.start("pA2", func(reg *engine.Registration) { reg.Parallel.TP = 2 })
	r.expect("da pa1 pa2")
	r.drain("pA1")
	r.expect("da pa2")
	pools, _, err := r.fleet.Pools(t.Context(), client.Filter{})
	testkit.Check(t, err)
	if pools.Pools[0].ID == before || r.labels("da")["kvregistry_pool"] != before || r.labels("pa2")["kvregistry_pool"] != before {
		t.Errorf("the label was %s; now there are %v, %v and %+v", before, r.labels("da"), r.labels("pa2"), pools.Pools)
	}
}

func TestEachModelHasAPoolThatServes(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	r.start("pB dB", func(reg *engine.Registration) { reg.Model.Name = "other" })
	stop := r.startFeed()
	r.expect("da db pa pb")
	stop()
	r.options.Filter.Model = "m"
	r.drain("pA")
	r.startFeed()
	r.expect("da db pb") // The other model's pods may be another feed's.
}

func TestOnlyThePodThatRegisteredIsLabelled(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	r.register("pA-nameless", podref.Ref{})
	r.register("pA-elsewhere", r.create("other", "elsewhere"))
	r.register("pA-replaced", r.create("llm", "replaced"))
	r.create("llm", "replaced")
	r.create("llm", "stranger")
	r.edit("stranger", func(p *pod) { p.labels["kvregistry_serving"] = "true" })
	r.startFeed()
	r.expect("da pa stranger")
	for _, reason := range []string{"give its agent --pod", "outside this feed's Kubernetes namespaces", "there is no pod llm/replaced with the UID"} {
		r.awaitLog(reason)
	}

	r.locked(func() { r.watchesLag = true })
	r.create("llm", "pa")
	r.edit("pa", func(p *pod) { p.labels["kvregistry_serving"] = "true" })
	r.drain("pA")
	r.awaitLog("labelling the pod llm/pa")
	r.expect("da pa stranger")
}

func TestANewFeedChangesNothingThatIsRight(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	stop := r.startFeed()
	r.expect("da pa")
	stop()
	r.start("pB1 pB2 dB1 dB2")
	r.registry.Stop()
	r.startFeed()
	r.awaitLog("the labels stay until the registry says")
	r.registry.Restart()
	r.awaitLog("an engine is held back")
	r.expect("da pa")
	if len(r.patches()) != 2 {
		t.Errorf("the patches left %q", r.patches())
	}
}

func TestANewFeedWaitsForEnginesThatAnUnsettledRegistryLacks(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	stop := r.startFeed()
	r.expect("da pa")
	stop()
	var empty registrytest.Options
	empty.Registry.Settle = time.Hour
	r.fleet = enginetest.NewFleet(t, registrytest.Start(t, empty).URL)
	r.options.Registry = r.fleet.Client
	r.start("pB1 pB2 dB")
	r.startFeed()
	r.awaitLog("until the registry has settled")
	r.expect("da pa")
	r.register("pA", r.pods["pa"].Ref)
	r.register("dA", r.pods["da"].Ref)
	r.awaitLog("an engine is held back")
	r.expect("da pa")
}

func TestANewFeedCatchesUpWithWhatHappenedWithoutIt(t *testing.T) {
	r := newRig(t)
	r.start("pA dA pA-drained pA-crashed pA-starting pA-superseded")
	answering := enginetest.Start(t, enginetest.NewOptions(t, engine.Prefill, engine.NIXL))
	r.options.Dials = true
	stop := r.startFeed()
	r.start("pA-lapsed pA-dead")
	r.expect("da pa pa-crashed pa-dead pa-drained pa-lapsed pa-starting pa-superseded")
	stop()

	r.drain("pA-drained")
	testkit.Check(t, r.fleet.Release(t.Context(), r.leases["pA-crashed"], engine.ReasonCrashed))
	r.register("pA-starting", r.pods["pa-starting"].Ref, func(reg *engine.Registration) { reg.Provisional = true })
	r.register("pA-superseded", r.create("llm", "successor"))
	r.register("pA.marker", r.pods["pa-superseded"].Ref, func(reg *engine.Registration) {
		reg.Provisional, reg.Ready, reg.Spec = true, new(false), engine.Spec{Labels: reg.Labels}
	})
	r.register("pA-dead", r.pods["pa-dead"].Ref, func(reg *engine.Registration) { reg.TTLSeconds = engine.MinTTL })
	r.register("pA-lapsed", r.pods["pa-lapsed"].Ref, func(reg *engine.Registration) {
		reg.TTLSeconds, reg.Endpoint = engine.MinTTL, answering.URL()
	})
	r.fleet.Await("pA-dead", engine.Down)
	r.fleet.Await("pA-lapsed", engine.Down)
	r.startFeed()
	r.expect("da pa pa-lapsed successor")
}

func TestALabelFromThePodsTemplateIsTakenOffUntilItsEngineMayServe(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	r.startFeed()
	r.expect("da pa")
	for _, name := range []string{"pB", "pA2"} {
		ref := r.create("llm", strings.ToLower(name))
		r.edit(ref.Name, func(p *pod) { p.labels["kvregistry_serving"] = "true" })
		r.register(name, ref, func(reg *engine.Registration) { reg.Provisional = true })
		r.expect("da pa")
		r.register(name, ref)
	}
	r.expect("da pa pa2")
}

func TestAPodThatRoutersSkipDoesNotCountForItsPool(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	r.startFeed()
	r.expect("da pa")
	r.start("pB dB")
	r.edit("da", func(p *pod) { p.unready = true })
	r.expect("db pb")
	r.edit("da", func(p *pod) { p.unready = false })
	r.expect("db pb")
	r.edit("pb", func(p *pod) { p.deleting = true })
	r.expect("da pa")
}

func TestTheEnginesOfOnePodServeTogether(t *testing.T) {
	r := newRig(t)
	ranks, mixed := r.create("llm", "ranks"), r.create("llm", "mixed")
	for name, in := range map[string]podref.Ref{"dA-dp0": ranks, "dA-dp1": ranks, "dA": mixed, "dB": mixed} {
		r.register(name, in)
	}
	r.start("pA")
	r.startFeed()
	r.expect("pa ranks")
	r.drain("dA-dp1")
	r.expect("pa")
	r.awaitLog("it shares its pod with dA-dp1, which is draining")
}

func TestACordonOfAnyNodeOfAnEngineIsFollowedWhenAsked(t *testing.T) {
	r := newRig(t)
	r.start("pA1 dA")
	r.start("pA2", func(reg *engine.Registration) { reg.Node = &engine.Node{Name: "worker"} })
	r.cordon("worker", true)
	stop := r.startFeed()
	r.expect("da pa1 pa2")
	stop()
	r.options.FollowCordons = true
	r.startFeed()
	r.expect("da pa1")
	r.awaitLog("its node worker is cordoned")
	r.cordon("worker", false)
	r.expect("da pa1 pa2")
	r.registry.Stop()
	r.cordon("pa1", true)
	r.expect("da pa2")
}

func TestMissingRightsAreNamedAndThoseToNodesStopNothing(t *testing.T) {
	r := newRig(t)
	r.start("pA dA")
	r.options.FollowCordons = true
	r.locked(func() { r.forbidden = "pods" })
	stop := r.startFeed()
	r.awaitLog("reading the pods of llm: ")
	stop()
	r.locked(func() { r.forbidden = "nodes" })
	r.startFeed()
	r.awaitLog("reading the nodes, for --follow-cordons: ")
	r.expect("da pa")
}
