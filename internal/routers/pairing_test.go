package routers

import (
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

// named reads a spec from a name such as "pA1": the role (p, d, or r for both), the
// revision (0 for none), and anything. The model is "m", unless the name ends in "x".
func named(name string) engine.Spec {
	s := engine.Spec{
		Role:  map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode, 'r': engine.Both}[name[0]],
		Model: engine.Model{Name: "m", Revision: strings.Trim(name[1:2], "0")}, Endpoint: "http://" + name, Workerless: true,
	}
	if strings.HasSuffix(name, "x") {
		s.Model.Name = "x"
	}
	return s
}

func readyAs(name string, spec engine.Spec) engine.Summary {
	return engine.Summary{Name: name, BootID: uuid.NewString(), State: engine.Ready, Spec: spec}
}

func newPairer(mode Pairing) *pairer {
	return &pairer{mode: mode, scope: &Scope{}, log: slog.New(slog.DiscardHandler)}
}

func (p *pairer) step(live []engine.Summary, router Contents) choice {
	router.Check = checkURL
	p.scope.update(live)
	return p.choose(new(grouping).ready(live), live, router)
}

func TestWhatIsFed(t *testing.T) {
	mixing, llmd := Contents{MixesModels: true}, Contents{MixesModels: true, PairsBoth: true}
	// In a fleet, +name is in the router, and !name is there by hand.
	for name, test := range map[string]struct {
		router               Contents
		fleet, want, warning string
	}{
		"a newcomer that fails is held":      {fleet: "+pA1 +dA1 pB1", want: "dA1 pA1"},
		"a newcomer that fits joins":         {fleet: "+pA1 +dA1 dA2 pB1", want: "dA1 dA2 pA1"},
		"an equal pool does not take over":   {fleet: "pA1 dA1 +pB1 +dB1", want: "dB1 pB1"},
		"a larger pool does":                 {fleet: "+pA1 +dA1 pB1 pB2 dB1", want: "dB1 pB1 pB2"},
		"a larger side does not":             {fleet: "+pA1 +dA1 pB1 pB2 pB3", want: "dA1 pA1"},
		"the serving pool has lost a side":   {fleet: "+pA1 +pA2 +pA3 pB1 dB1", want: "dB1 pB1"},
		"one side is fed whole":              {fleet: "pA1 pB1", want: "pA1 pB1"},
		"no pool, so nothing moves":          {fleet: "+pA1 dB1 dB2", want: "pA1"},
		"a wrong pair in the router is cut":  {fleet: "+pA1 +dA1 +pB1", want: "dA1 pA1"},
		"one side gives no revision":         {fleet: "p01 dA1", want: "dA1 p01"},
		"and joins a pool that has one":      {fleet: "p01 pA1 dA1", want: "dA1 p01 pA1"},
		"unless it has a pool of its own":    {fleet: "+pA1 +dA1 p01 d01", want: "dA1 pA1"},
		"which it then leaves for":           {fleet: "+pA1 +pA2 +dA1 +p01 d01", want: "dA1 pA1 pA2"},
		"without taking the router along":    {fleet: "+pA1 +dA1 +p01 d01", want: "dA1 pA1"},
		"whichever side came first":          {fleet: "+pA1 +dA1 +d01 p01", want: "dA1 pA1"},
		"a silent decode gets one revision":  {fleet: "+pA1 +d01 pB1", want: "d01 pA1"},
		"and waits until the other has gone": {fleet: "!pA1 !pB1 d01", want: "pA1 pB1"},
		"models are apart":                   {fleet: "pA1 dA1 pBx dBx", want: "dA1 dBx pA1 pBx"},
		"unless the router mixes them":       {router: mixing, fleet: "pA1 dA1 +pAx +dAx", want: "dAx pAx"},
		"as it does with regular workers":    {router: mixing, fleet: "+rAx rA1 rA2", want: "rAx"},
		"regular workers are never paired":   {router: mixing, fleet: "+pA1 +dA1 rB1 rC1", want: "dA1 pA1 rB1 rC1"},
		"except by llm-d":                    {router: llmd, fleet: "+pA1 +dA1 rB1 rA1", want: "dA1 pA1 rA1"},
		"a worker added by hand has its say": {fleet: "!dB1 pA1 pA2 dA1 pB1", want: "dB1 pB1"},
		"an odd endpoint is not a side":      {fleet: "+pA1 +dA1 pB1 pB2 dB1/@0", want: "dA1 pA1", warning: "may have no @"},
	} {
		var live []engine.Summary
		router := test.router
		router.Atomic = true
		for word := range strings.FieldsSeq(test.fleet) {
			host := strings.TrimLeft(word, "+!")
			s := readyAs(host, named(host))
			live = append(live, s)
			switch word[0] {
			case '+':
				router.Workers = append(router.Workers, Listed{Target: Target{URL: s.Endpoint, Role: s.Role, Boots: Boots{{Name: host, ID: s.BootID}}}, Mine: true})
			case '!':
				router.Workers = append(router.Workers, Listed{Target: Target{URL: s.Endpoint, Role: s.Role}})
			}
		}
		c := newPairer(PairingHold).step(live, router)
		var hosts []string
		for _, target := range c.targets {
			hosts = append(hosts, hostOf(target.URL))
		}
		warnings := fmt.Sprint(c.Problems)
		if got := strings.Join(hosts, " "); got != test.want || !strings.Contains(warnings, test.warning) || test.warning == "" && len(c.Problems) > 0 {
			t.Errorf("%s: got %q and %s, want %q and %q", name, got, warnings, test.want, test.warning)
		}
	}
}

// slowRouter does each change after a random number of steps.
type slowRouter struct {
	workers map[string]Target
	jobs    map[string]Listed
}

func (r *slowRouter) contents() (c Contents) {
	c.Labels = LabelsObeyed
	for _, url := range slices.Sorted(maps.Keys(r.workers)) {
		w := Listed{Target: r.workers[url], Mine: true}
		w.Spec = nil // A router keeps none.
		if r.jobs[url].Phase == Leaving {
			w.Phase = Leaving
		}
		c.Workers = append(c.Workers, w)
	}
	for _, url := range slices.Sorted(maps.Keys(r.jobs)) {
		if r.jobs[url].Phase == Arriving {
			c.Workers = append(c.Workers, r.jobs[url])
		}
	}
	return c
}

func (r *slowRouter) sync(targets []Target) {
	wanted := map[string]Target{}
	for _, t := range targets {
		wanted[t.URL] = t
	}
	for url, w := range r.workers {
		if _, busy := r.jobs[url]; !busy && !wanted[url].Boots.same(w.Boots) {
			r.jobs[url] = Listed{Phase: Leaving}
		}
	}
	for url, t := range wanted {
		w, present := r.workers[url]
		if _, busy := r.jobs[url]; !busy && (!present || w.Pool != t.Pool) {
			r.jobs[url] = Listed{Target: t, Mine: true, Phase: Arriving}
		}
	}
}

// finish ends about half of the jobs, and calls check after each.
func (r *slowRouter) finish(random *rand.Rand, check func()) {
	for _, url := range slices.Sorted(maps.Keys(r.jobs)) {
		if random.IntN(2) == 0 {
			continue
		}
		if job := r.jobs[url]; job.Phase == Leaving {
			delete(r.workers, url)
		} else {
			r.workers[url] = job.Target
		}
		delete(r.jobs, url)
		check()
	}
}

// pairs calls f with each prefill and decode that the router could pair.
func (r *slowRouter) pairs(f func(p, d Target)) {
	for _, p := range r.workers {
		for _, d := range r.workers {
			if p.Role == engine.Prefill && d.Role == engine.Decode && p.Pool == d.Pool {
				f(p, d)
			}
		}
	}
}

// TP sizes make pairing intransitive: 2 pairs with 4 and 6, and 3 only with 6.
// So do engines without a revision, which half of the fleets have.
func TestNoChurnPutsAWrongPairInTheRouter(t *testing.T) {
	t.Parallel()
	for first, mode := range []Pairing{PairingHold, PairingLabel} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			churn(t, mode, uint64(first))
		})
	}
}

func churn(t *testing.T, mode Pairing, firstSeed uint64) {
	for seed := firstSeed; seed < 200; seed += 2 {
		random, p := rand.New(rand.NewPCG(seed, 0)), newPairer(mode)
		router, fleet := &slowRouter{map[string]Target{}, map[string]Listed{}}, map[string]engine.Summary{}
		step := func() {
			router.sync(p.step(slices.Collect(maps.Values(fleet)), router.contents()).targets)
		}
		check := func() {
			revisions := map[string]string{}
			router.pairs(func(p, d Target) {
				if failures := plan.Judge(p.Spec, d.Spec).Fails; len(failures) > 0 {
					t.Fatalf("seed %d, %s: the router has %s and %s: %v", seed, mode, p.URL, d.URL, failures)
				}
				revisions[p.Pool] += p.Spec.Model.Revision + d.Spec.Model.Revision
				if strings.Contains(revisions[p.Pool], "A") && strings.Contains(revisions[p.Pool], "B") {
					t.Fatalf("seed %d, %s: the pool of %s and %s has two revisions", seed, mode, p.URL, d.URL)
				}
			})
		}
		for range 60 {
			name := fmt.Sprint("e", random.IntN(10))
			spec := named(string("pd"[random.IntN(2)]) + string("AAB0"[random.IntN(3+int(seed/2%2))]))
			spec.Endpoint, spec.Parallel.TP = "http://"+name, []int{2, 3, 4, 6}[random.IntN(4)]
			fleet[name] = readyAs(name, spec)
			if random.IntN(4) == 0 {
				delete(fleet, name)
			}
			step()
			router.finish(random, check)
		}
		for range 80 {
			step()
			router.finish(random, check)
		}
		p = newPairer(mode)
		step()
		if len(router.jobs) > 0 {
			t.Fatalf("seed %d, %s: a restarted feed changes a router that had time to settle: %v", seed, mode, router.jobs)
		}
		paired := map[string]bool{}
		router.pairs(func(p, d Target) { paired[hostOf(p.URL)], paired[hostOf(d.URL)] = true, true })
		var summaries []*engine.Summary
		for _, s := range fleet {
			summaries = append(summaries, &s)
		}
		for _, pool := range plan.NewPools(summaries).Pools {
			stranded := slices.ContainsFunc(slices.Concat(pool.Prefill, pool.Decode), func(name string) bool { return !paired[name] })
			if mode == PairingLabel && stranded || len(paired) < pool.Size() {
				t.Fatalf("seed %d, %s: only %v serve, and there is the pool %+v", seed, mode, paired, pool)
			}
		}
	}
}

func TestEnginesOfEveryConnectorAreFed(t *testing.T) {
	for _, connector := range engine.Connectors() {
		live := []engine.Summary{readyAs("pA1", named("pA1")), readyAs("dA1", named("dA1"))}
		live[0].Connector, live[1].Connector = connector, connector
		if c := newPairer(PairingHold).step(live, Contents{}); len(c.targets) != 2 || len(c.Problems) > 0 {
			t.Errorf("%s: the router gets %+v, with %v", connector, c.targets, c.Problems)
		}
	}
}

func TestALabelOutlastsItsPoolsID(t *testing.T) {
	p := newPairer(PairingLabel)
	live := []engine.Summary{readyAs("pA1", named("pA1")), readyAs("dA1", named("dA1"))}
	router := Contents{Labels: LabelsObeyed}
	first := p.step(live, router).targets
	router.Workers = []Listed{{Target: first[0], Mine: true}}
	wider := named("pA2")
	wider.Parallel.TP = 2
	live[0] = readyAs("pA2", wider)
	if fresh := newPairer(PairingLabel).step(live, Contents{Labels: LabelsObeyed}).targets; fresh[0].Pool == first[0].Pool {
		t.Fatal("the pool's id has not changed, so this shows nothing")
	}
	next := newPairer(PairingLabel).step(live, router).targets
	if len(next) != 2 || next[0].Pool != first[0].Pool || next[1].Pool != first[0].Pool {
		t.Errorf("the label was %q, and the workers are now %+v", first[0].Pool, next)
	}
}

func TestLLMDGetsPoolsAndNoLoneDecoder(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	for i, name := range []string{"pA1", "dA1", "pB1", "dB1", "dC1", "pAx", "dAx"} {
		reg := boot(name)
		reg.Spec = named(name)
		reg.Endpoint = fmt.Sprint("http://192.0.2.", i+1)
		r.publish(name, reg)
	}
	for _, test := range []struct{ pairing, want string }{{"hold", "dA1 pA1"}, {"label", "dA1 pA1, dB1 pB1"}} {
		feed := r.fleet.Run("feed", "llm-d", path, "--pairing", test.pairing)
		testkit.Eventually(t, "the file has "+test.want, func() bool {
			entries, _, _ := llmdFile(path).read()
			byPool := map[string]string{}
			for _, e := range entries {
				byPool[e.Labels[llmdPoolLabel]] = strings.TrimSpace(byPool[e.Labels[llmdPoolLabel]] + " " + e.Name)
			}
			return strings.Join(slices.Sorted(maps.Values(byPool)), ", ") == test.want
		})
		feed.Await("dC1.*held back")
		feed.Terminate()
	}
}

func TestAWorkerWithoutASpecHoldsNobodyBack(t *testing.T) {
	adopted := Target{URL: "http://dA1", Role: engine.Decode, Boots: parseBoots("dA1/b/1")}
	live := []engine.Summary{readyAs("pB1", named("pB1"))}
	wanted := new(grouping).ready(live)
	wanted[engine.CanonicalEndpoint(adopted.URL)] = adopted
	router := Contents{Check: checkURL, Workers: []Listed{{Target: adopted, Mine: true}}}
	if c := newPairer(PairingHold).choose(wanted, live, router); len(c.targets) != 2 {
		t.Errorf("the router gets only %+v", c.targets)
	}
	// One that is on its way out is soon gone, so a newcomer waits for that.
	if c := newPairer(PairingHold).step(live, router); len(c.targets) != 0 || !c.Urgent {
		t.Errorf("beside an unknown worker that is being removed, the router gets %+v", c.targets)
	}
}

// newRolloutRig has a router that fails the test if it is given a prefill and a decode of two revisions.
func newRolloutRig(t *testing.T) *rig {
	r := newRig(t)
	r.router.locked(func() {
		r.router.forbidden = func(a, b worker) bool { return a.Type != b.Type && hostOf(a.URL)[1] != hostOf(b.URL)[1] }
	})
	return r
}

func (r *rig) start(names string) {
	for name := range strings.FieldsSeq(names) {
		reg := boot(name)
		reg.Spec = named(name)
		r.publish(name, reg)
	}
}

func (r *rig) logged(text string) int {
	return strings.Count(testkit.ReadFile(r.t, r.logFile.Name()), text)
}

func TestHoldIsStickyAndSaysWhyOnce(t *testing.T) {
	r := newRolloutRig(t)
	r.metrics = NewMetrics()
	r.start("pB1 dB1")
	stop := r.startFeed("us", client.Filter{})
	r.expect("dB1 pB1")
	r.start("pA1 dA1")
	r.awaitMetrics("workers_fed 2", "workers_held 2")
	r.router.restart()
	r.expect("dB1 pB1")
	if n := r.logged(`held back" engine=pA1 url=http://pA1 against=dB1 reason="model.revision`); n != 1 {
		t.Errorf("pA1 was logged %d times", n)
	}

	stop()
	r.router.takeLog()
	r.startFeed("us", client.Filter{})
	r.expect("dB1 pB1")
	r.expectChanges("")
	r.start("pA2")
	r.expect("dA1 pA1 pA2")
	testkit.Check(t, r.fleet.Evict(t.Context(), "dA1", ""))
	r.expect("dB1 pB1")
}

func TestASwitchWaitsForAQueuedAddition(t *testing.T) {
	r := newRolloutRig(t)
	r.start("pA1 dA1")
	r.startFeed("us", client.Filter{})
	r.expect("dA1 pA1")
	r.router.locked(func() { r.router.stall = "http://pA2" })
	r.start("pA2")
	r.awaitLog("url=http://pA2")
	r.start("pB1 pB2 dB1 dB2")
	r.awaitLog("engine=dB2")
	r.router.locked(func() { r.router.stall = "" })
	r.expect("dB1 dB2 pB1 pB2")
}

func TestWarnFeedsEverything(t *testing.T) {
	r := newRig(t)
	r.pairing = PairingWarn
	r.start("pA1 dA1 pB1")
	r.startFeed("us", client.Filter{})
	r.expect("dA1 pA1 pB1")
	r.awaitLog(`requests will fail" engine=pB1`)
}

func TestLabelsFallBackToHoldWhereTheyAreIgnored(t *testing.T) {
	r := newRolloutRig(t)
	r.pairing = PairingLabel
	r.start("pA1 pA2 dA1 pB1 dB1")
	r.startFeed("us", client.Filter{})
	r.awaitLog("the router ignores pool labels")
	r.expect("dA1 pA1 pA2")
}

func TestFeedsOfTwoRolesChooseOnePool(t *testing.T) {
	r := newRolloutRig(t)
	r.start("pA1 dA1")
	r.startFeed("", client.Filter{Role: engine.Prefill})
	r.startFeed("", client.Filter{Role: engine.Decode})
	r.expect("dA1 pA1")
	r.start("pB1 pB2")
	r.expect("dA1 pA1")
	r.start("dB1")
	r.expect("dB1 pB1 pB2")
	testkit.Check(t, r.fleet.Evict(t.Context(), "dB1", ""))
	r.expect("dA1 pA1")
}

func TestFilteredFeedsTakeOverWithoutARemoval(t *testing.T) {
	r := newRig(t)
	r.start("pA1 dA1 pAx dAx")
	stop := r.startFeed("", client.Filter{})
	r.expect("dA1 dAx pA1 pAx")
	stop()
	r.router.takeLog()
	r.startFeed("", client.Filter{Model: "m"})
	stop = r.startFeed("", client.Filter{Model: "x"})
	r.expect("dA1 dAx pA1 pAx")
	r.expectChanges("")

	r.start("pA2x")
	r.expect("dA1 dAx pA1 pA2x pAx")
	stop()
	testkit.Check(t, r.fleet.Evict(t.Context(), "pA2x", ""))
	testkit.Check(t, r.fleet.Evict(t.Context(), "pA1", ""))
	r.expect("dA1 dAx pA2x pAx")
}

func TestANamedOwnerDropsWhatItsNewFilterLeavesOut(t *testing.T) {
	r := newRolloutRig(t)
	r.start("pA1 dA1 pB1 dB1")
	stop := r.startFeed("us", client.Filter{Revision: "A"})
	r.expect("dA1 pA1")
	stop()
	r.startFeed("us", client.Filter{Revision: "B"})
	r.expect("dB1 pB1")
}

func TestOneOfTwoFeedsGivesWayInARouterThatMixesModels(t *testing.T) {
	r := newRig(t)
	r.start("pA1 dA1 pAx dAx")
	r.startFeed("first", client.Filter{Model: "x"})
	r.startFeed("second", client.Filter{Model: "m"})
	r.expect("dA1 dAx pA1 pAx")
	r.router.locked(func() { r.router.mixesModels = true })
	r.expect("dAx pAx")
	r.awaitLog("which this feed does not manage")
}
