package feed

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/probe"
)

// Named reads a spec from a name such as "pA1": the role (p, d, or r for both), the
// revision (0 for none), and anything. The model is "m", unless the name ends in "x".
func Named(name string) engine.Spec {
	s := engine.Spec{
		Role:  map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode, 'r': engine.Both}[name[0]],
		Model: engine.Model{Name: "m", Revision: strings.Trim(name[1:2], "0")}, Endpoint: "http://" + name, Workerless: true,
	}
	if strings.HasSuffix(name, "x") {
		s.Model.Name = "x"
	}
	return s
}

func ready(name string) engine.Summary {
	return engine.Summary{Name: name, BootID: name, State: engine.Ready, Spec: Named(name)}
}

// bench runs Decide, one step a second, against a router that makes each change at once.
type bench struct {
	Input
	memory Memory
	last   Decision
	// probeErrors has the result of each probe, by engine name.
	probeErrors map[string]error
	// unreachable names the engines that the router cannot add.
	unreachable string
	removals    int
	// answer gives the result of a real request, so long after it was sent. sentAt is by Request.ID.
	answer func(r Request, age time.Duration) probe.Result
	sentAt map[string]time.Time
}

func newBench(traits Traits) *bench {
	b := &bench{probeErrors: map[string]error{}, sentAt: map[string]time.Time{}}
	b.Owner, b.Router.Traits, b.Now = Owner{Name: "us"}, traits, time.Unix(1e9, 0)
	return b
}

func (b *bench) setTable(engines ...engine.Summary) {
	b.Table = Table{Settled: true}
	for _, e := range engines {
		if e.State == engine.Down {
			b.Table.Reports = append(b.Table.Reports, &e)
		} else {
			b.Table.Engines = append(b.Table.Engines, &e)
		}
	}
}

// setFleet takes names, of which +name is also put in the router, !name is put there by hand, ~name drains,
// ?name is unready, and -name is unready because it shuts down.
func (b *bench) setFleet(fleet string) {
	var engines []engine.Summary
	for word := range strings.FieldsSeq(fleet) {
		e := ready(strings.TrimLeft(word, "+!~?-"))
		switch word[0] {
		case '+':
			b.put(NewWorker(&e))
		case '!':
			b.Router.Workers = append(b.Router.Workers, Listed{Worker: Worker{URL: e.Endpoint, Role: e.Role}})
		case '~':
			e.State = engine.Draining
		case '-':
			e.State, e.Reason = engine.Unready, engine.ReasonShuttingDown
		case '?':
			e.State = engine.Unready
		}
		engines = append(engines, e)
	}
	b.setTable(engines...)
}

func (b *bench) put(w Worker) {
	if !b.refuses(w) {
		b.Router.Workers = append(b.Router.Workers, Recall(Worker{URL: w.URL, Role: w.Role, Pool: w.Pool}, w.Mark(b.Owner)))
	}
}

func (b *bench) refuses(w Worker) bool {
	return slices.Contains(strings.Fields(b.unreachable), w.Name())
}

func (b *bench) drop(w Worker) {
	b.Router.Workers = slices.DeleteFunc(b.Router.Workers, func(listed Listed) bool { return listed.URL == w.URL })
}

func (b *bench) step() {
	probes := map[string]Probe{}
	for _, w := range b.last.Probe {
		p := b.Probes[w.Key()]
		p.BootID = w.Boots.firstID()
		probes[w.Key()] = p.With(b.probeErrors[w.Name()])
	}
	b.Results = map[string]probe.Result{}
	for _, r := range b.last.Send {
		b.sentAt[r.ID] = cmp.Or(b.sentAt[r.ID], b.Now)
		b.Results[r.ID] = b.answer(r, b.Now.Add(time.Second).Sub(b.sentAt[r.ID]))
	}
	b.Now, b.Probes = b.Now.Add(time.Second), probes
	b.last, b.memory = Decide(b.Input, b.memory)
	for _, r := range b.last.Remove {
		b.drop(r.Worker)
		b.removals++
	}
	adding := slices.Concat(b.last.Add, b.last.Relabel)
	for _, h := range b.last.HandOvers {
		if !slices.ContainsFunc(h.To, b.refuses) {
			for _, w := range h.From {
				b.drop(w)
				b.removals++
			}
			adding = append(adding, h.To...)
		}
	}
	for _, w := range adding {
		b.drop(w)
		b.put(w)
	}
}

func (b *bench) router() (workers []Worker) {
	for _, w := range b.Router.Workers {
		workers = append(workers, w.Worker)
	}
	slices.SortFunc(workers, func(a, b Worker) int { return strings.Compare(a.URL, b.URL) })
	return workers
}

// after takes a step in each of so many seconds, and returns what the router then has.
func (b *bench) after(seconds int) string {
	for range seconds {
		b.step()
	}
	return strings.ReplaceAll(names(b.router()), "http://", "")
}

func (b *bench) expect(t *testing.T, want string) {
	t.Helper()
	if got := b.after(5); got != want {
		t.Fatalf("the router has %q, want %q: %+v", got, want, b.last.Report)
	}
}

func (b *bench) reasonFor(name string) string {
	if i := slices.IndexFunc(b.last.LeftOut, func(e Exclusion) bool { return e.Engine == name }); i >= 0 {
		return b.last.LeftOut[i].Reason
	}
	return ""
}

func TestWhatIsFed(t *testing.T) {
	mixing, llmd := Traits{MixesModels: true}, Traits{MixesModels: true, PairsBoth: true}
	for name, test := range map[string]struct {
		router      Traits
		fleet, want string
	}{
		"a newcomer that fails is held":           {fleet: "+pA1 +dA1 pB1", want: "dA1 pA1"},
		"a newcomer that fits joins":              {fleet: "+pA1 +dA1 dA2 pB1", want: "dA1 dA2 pA1"},
		"an equal pool does not take over":        {fleet: "pA1 dA1 +pB1 +dB1", want: "dB1 pB1"},
		"a larger pool does":                      {fleet: "+pA1 +dA1 pB1 pB2 dB1", want: "dB1 pB1 pB2"},
		"by its smaller side first":               {fleet: "+pA1 +pA2 +dA1 +dA2 pB1 dB1 dB2 dB3 dB4", want: "dA1 dA2 pA1 pA2"},
		"a larger side does not":                  {fleet: "+pA1 +dA1 pB1 pB2 pB3", want: "dA1 pA1"},
		"the serving pool has lost a side":        {fleet: "+pA1 +pA2 +pA3 pB1 dB1", want: "dB1 pB1"},
		"an empty router gets the largest":        {fleet: "pA1 dA1 dA2 dA3 dA4 pB1 pB2 dB1 dB2", want: "dB1 dB2 pB1 pB2"},
		"no pool, so nothing moves":               {fleet: "+pA1 dB1 dB2", want: "pA1"},
		"a wrong pair in the router is cut":       {fleet: "+pA1 +dA1 +pB1", want: "dA1 pA1"},
		"one side gives no revision":              {fleet: "p01 dA1", want: "dA1 p01"},
		"and joins a pool that has one":           {fleet: "p01 pA1 dA1", want: "dA1 p01 pA1"},
		"unless it has a pool of its own":         {fleet: "+pA1 +dA1 p01 d01", want: "dA1 pA1"},
		"which it then leaves for":                {fleet: "+pA1 +dA1 +p01 d01", want: "dA1 pA1"},
		"whichever side came first":               {fleet: "+pA1 +dA1 +d01 p01", want: "dA1 pA1"},
		"but not with most of a side":             {fleet: "+pA1 +dA1 +dA2 +dA3 +p01 +p02 d01", want: "dA1 dA2 dA3 p01 p02 pA1"},
		"a silent decode gets one revision":       {fleet: "+pA1 +d01 pB1", want: "d01 pA1"},
		"models are apart":                        {fleet: "pA1 dA1 pBx dBx", want: "dA1 dBx pA1 pBx"},
		"unless the router mixes them":            {router: mixing, fleet: "pA1 pA2 dA1 dA2 +pAx +dAx", want: "dAx pAx"},
		"when the larger pool starts":             {router: mixing, fleet: "pA1 dA1 pAx pA2x dAx", want: "dAx pA2x pAx"},
		"as it does with regular workers":         {router: mixing, fleet: "+rAx rA1 rA2", want: "rAx"},
		"regular workers are never paired":        {router: mixing, fleet: "+pA1 +dA1 rB1 rC1", want: "dA1 pA1 rB1 rC1"},
		"except by llm-d":                         {router: llmd, fleet: "+pA1 +dA1 rB1 rA1", want: "dA1 pA1 rA1"},
		"a stray added by hand empties no router": {fleet: "!dB1 +pA1 +dA1 pA2", want: "dA1 dB1 pA1"},
		"nor does it change the model":            {router: mixing, fleet: "!dAx !pAx +pA1 +dA1", want: "dA1 dAx pA1 pAx"},
		"a worker added by hand has its say":      {fleet: "!dB1 pA1 pA2 dA1 pB1", want: "dB1 pB1"},
	} {
		b := newBench(test.router)
		b.setFleet(test.fleet)
		if got := b.after(4); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestAnEngineThatTheRouterRefusesIsNoSideOfAPool(t *testing.T) {
	b := newBench(Traits{})
	b.setFleet("+pA1 +dA1 pB1 pB2 dB1")
	b.Refused = map[string]error{"dB1": errors.New("it is odd")}
	b.expect(t, "dA1 pA1")
	if b.reasonFor("dB1") != "it is odd" {
		t.Errorf("the report is %+v", b.last.Report)
	}
}

func TestEnginesOfEveryConnectorAreFed(t *testing.T) {
	for _, connector := range engine.Connectors() {
		b := newBench(Traits{})
		b.setFleet("pA1 dA1")
		b.Table.Engines[0].Connector, b.Table.Engines[1].Connector = connector, connector
		b.expect(t, "dA1 pA1")
	}
}

func TestARouterKeepsItsModelEvenWhenAllItsEnginesAreGone(t *testing.T) {
	const other = " pAx pA2x pA3x dAx dA2x"
	b := newBench(Traits{MixesModels: true})
	b.setFleet("pA1 dA1")
	b.expect(t, "dA1 pA1")
	b.setFleet("pA1" + other)
	b.expect(t, "pA1")
	b.memory = Memory{}
	b.expect(t, "pA1")
	b.setFleet(other)
	b.expect(t, "")
	if reason := b.reasonFor("pAx"); !strings.Contains(reason, "--model") {
		t.Errorf("the reason is %q", reason)
	}
	b.setFleet("pA1 dA1" + other)
	b.expect(t, "dA1 pA1")
	b.memory, b.Filter.Model = Memory{}, "x"
	b.expect(t, "dA2x dAx pA2x pA3x pAx")
}

const fourServing, fiveOthers = "pA1 pA2 dA1 dA2", " pB1 pB2 pB3 dB1 dB2"

func newSwitchingBench(t *testing.T, traits Traits) *bench {
	b := newBench(traits)
	b.Dials, b.SwitchAfter = true, 30*time.Second
	b.setFleet(fourServing)
	b.expect(t, "dA1 dA2 pA1 pA2")
	b.setFleet(fourServing + fiveOthers)
	return b
}

func (b *bench) failProbes(names string, err error) {
	for name := range strings.FieldsSeq(names) {
		b.probeErrors[name] = err
	}
}

func TestWhenALargerPoolTakesOver(t *testing.T) {
	const stays, switches = "dA1 dA2 pA1 pA2", "dB1 dB2 pB1 pB2 pB3"
	for name, test := range map[string]struct {
		closed string
		dials  bool
		want   string
	}{
		"it answers":                 {"", true, switches},
		"none of it answers":         {fiveOthers, true, stays},
		"one side does not":          {"dB1 dB2", true, stays},
		"too little of it does":      {"dB1", true, stays},
		"the feed reaches no engine": {fourServing + fiveOthers, true, switches},
		"the feed may not dial":      {fiveOthers, false, switches},
	} {
		b := newSwitchingBench(t, Traits{})
		b.Dials = test.dials
		b.failProbes(test.closed, syscall.ECONNREFUSED)
		if early, late := b.after(29), b.after(60); early != stays || late != test.want {
			t.Errorf("%s: the router has %q after 29 s, and then %q", name, early, late)
		}
	}
}

func TestASwitchThatDoesNotCompleteIsTakenBack(t *testing.T) {
	for _, handsOver := range []bool{false, true} {
		b := newSwitchingBench(t, Traits{HandsOver: handsOver})
		b.unreachable = fiveOthers
		secondsEmpty := 0
		for range 280 {
			if b.after(1) != "dA1 dA2 pA1 pA2" {
				secondsEmpty++
			}
		}
		// A hand-over finds out while the old pool is still there.
		if want := map[bool]int{false: 15, true: 0}[handsOver]; secondsEmpty != want {
			t.Errorf("hand-overs %v: the router was without its pool for %d s, want %d", handsOver, secondsEmpty, want)
		}
		b.unreachable = ""
		if got := b.after(120); got != "dB1 dB2 pB1 pB2 pB3" {
			t.Errorf("hand-overs %v: the switch was not tried again: the router has %q", handsOver, got)
		}
	}
}

func TestACanaryPairTakesNoPlaceFromAFleetWithRevisionsOnOneSide(t *testing.T) {
	var fleet string
	for i := range 8 {
		fleet += fmt.Sprintf(" pA%d d0%d", i, i)
	}
	for _, pairing := range []Pairing{Hold, Label} {
		for _, canary := range []string{" pBc dBc", " pAc dAc", " p0c d0c", " p0c dBc", " p0c dAc", " dAc p0c"} {
			b := newBench(Traits{ObeysLabels: true})
			b.Pairing = pairing
			b.setFleet(fleet)
			b.after(2)
			b.setFleet(fleet + canary[:4])
			b.after(2)
			b.setFleet(fleet + canary)
			b.after(5)
			b.memory = Memory{}
			if got := b.after(5); b.removals > 0 || len(b.router()) < 16 {
				t.Errorf("%s, with%s: %d removals left %q", pairing, canary, b.removals, got)
			}
		}
	}
}

func TestAPoolWhoseOnlyPrefillFlapsNeverTakesOver(t *testing.T) {
	b := newBench(Traits{})
	b.Dials, b.SwitchAfter = true, 30*time.Second
	b.setFleet("+pA1 +dA1")
	for range 20 {
		for _, prefill := range []string{"pB1", "?pB1"} {
			b.setFleet("pA1 dA1 dB1 dB2 dB3 dB4 " + prefill)
			b.after(20)
		}
	}
	if b.removals > 0 {
		t.Errorf("%d workers were removed", b.removals)
	}
}

func TestAWorkerReturnsWhenItAnswersAgainWithTheRegistryAway(t *testing.T) {
	for _, err := range []error{errors.New("503"), syscall.ECONNREFUSED} {
		b := newBench(Traits{})
		b.setFleet("pA1 dA1")
		b.Dials = true
		b.expect(t, "dA1 pA1")
		b.Table.Settled = false
		b.expect(t, "dA1 pA1")
		b.failProbes("pA1", err)
		b.expect(t, "dA1")
		b.failProbes("pA1", nil)
		b.expect(t, "dA1 pA1")
	}
}

func TestALapsedWorkerWhosePortHasClosedNeedsTheRegistryToReturn(t *testing.T) {
	b := newBench(Traits{})
	b.setFleet("+pA1 +dA1")
	b.Dials = true
	b.step()
	b.setFleet("dA1")
	b.failProbes("pA1", syscall.ECONNREFUSED)
	b.expect(t, "dA1")
	b.failProbes("pA1", nil)
	b.expect(t, "dA1")
}

func TestAnIncompleteEngineStaysUntilItIsUnready(t *testing.T) {
	b := newBench(Traits{})
	b.setFleet("+pA1 +dA1")
	b.Dials = true
	b.step()
	b.setFleet("pA1 dA1")
	b.Table.Engines[0].State = engine.Incomplete
	b.expect(t, "dA1 pA1")
	b.setFleet("?pA1 dA1")
	b.expect(t, "dA1")
}

func TestOnlyTheFailureOfALastPartnerRenewsACircuitBreaker(t *testing.T) {
	for fleet, want := range map[string]int{"pA1 ?dA1 ?dA2": 3, "pA1 ?dA1 dA2": 1, "pA1 ~dA1 ~dA2": 2} {
		b := newBench(Traits{BlamesBothSides: true})
		b.setFleet("+pA1 +dA1 +dA2")
		b.step()
		b.setFleet(fleet)
		if got := b.after(5); b.removals != want || !strings.Contains(got, "pA1") {
			t.Errorf("%s: %d removals left %q, want %d", fleet, b.removals, got, want)
		}
	}
}

func TestADrainedPoolIsHandedOverAndADeadOneIsRemoved(t *testing.T) {
	for fleet, want := range map[string]int{"~pA1 dA1": 1, "-pA1 -dA1": 1, "?pA1 dA1": 0} {
		b := newBench(Traits{HandsOver: true})
		b.setFleet("+pA1 +dA1 pB1 dB1")
		b.step()
		b.setFleet(fleet + " pB1 dB1")
		b.step()
		if len(b.last.HandOvers) != want || len(b.last.Add) > 0 {
			t.Errorf("%s: the changes are %+v", fleet, b.last.Changes)
		}
		b.expect(t, "dB1 pB1")
	}
}

func TestALabelOutlastsItsPoolsID(t *testing.T) {
	labelled := func(b *bench, fleet string) []Worker {
		b.Pairing, b.memory = Label, Memory{}
		b.setFleet(fleet)
		if fleet == "pA2 dA1" {
			b.Table.Engines[0].Parallel.TP = 2
		}
		b.after(3)
		return b.router()
	}
	b := newBench(Traits{ObeysLabels: true})
	first := labelled(b, "pA1 dA1")[0].Pool
	if labelled(newBench(b.Router.Traits), "pA2 dA1")[0].Pool == first {
		t.Fatal("the pool's id has not changed, so this shows nothing")
	}
	if next := labelled(b, "pA2 dA1"); len(next) != 2 || next[0].Pool != first || next[1].Pool != first {
		t.Errorf("the label was %q, and the workers are now %+v", first, next)
	}
}

// BenchmarkIdleStep has engines that are alike, and engines with a fabric for each pair.
func BenchmarkIdleStep(t *testing.B) {
	for _, engines := range []int{600, 6000} {
		for _, distinct := range []bool{false, true} {
			for _, pairing := range []Pairing{Hold, Label} {
				t.Run(fmt.Sprintf("engines=%d/distinct=%v/%s", engines, distinct, pairing), func(t *testing.B) {
					fleet := make([]engine.Summary, engines)
					for i := range fleet {
						fleet[i] = ready(fmt.Sprint("pd"[i%2:i%2+1], "A", i))
						if distinct {
							fleet[i].KV.Fabric = fmt.Sprint(i / 2)
						}
					}
					b := newBench(Traits{ObeysLabels: true})
					b.Pairing = pairing
					b.setTable(fleet...)
					b.after(2)
					for t.Loop() {
						Decide(b.Input, b.memory)
					}
				})
			}
		}
	}
}
