package feed

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

// observed runs the real decision against a router that the test fills, on a fake clock.
type observed struct {
	t        *testing.T
	in       Input
	memory   Memory
	decision Decision
	observer *observer
}

func newObserved(t *testing.T) *observed {
	options := Options{Report: ReportOptions{Kind: "smg", Router: "http://gateway", Secrets: []string{"", "hunter2"}}}
	return &observed{t: t, observer: newObserver(options), in: Input{
		Config: Config{Owner: Owner{Name: "us"}}, Table: Table{Settled: true}, Now: time.Unix(1e9, 0),
		Router: Listing{Traits: Traits{BlamesBothSides: true}},
	}}
}

// start takes the role from each name's first letter.
func (o *observed) start(revision string, names ...string) {
	for _, name := range names {
		o.in.Table.Engines = append(o.in.Table.Engines, &engine.Summary{
			Name: name, BootID: uuid.NewString(), State: engine.Ready, Spec: engine.Spec{
				Role: map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode}[name[0]], Connector: engine.SGLang, Endpoint: "http://" + name,
				Model: engine.Model{Name: "m", Revision: revision}, Parallel: engine.Parallel{}.WithDefaults(),
			},
		})
	}
}

func (o *observed) stop(names ...string) {
	o.in.Table.Engines = slices.DeleteFunc(o.in.Table.Engines, func(e *engine.Summary) bool { return slices.Contains(names, e.Name) })
}

// step fails the test if the registry would refuse the report.
func (o *observed) step(after time.Duration, problems ...error) engine.FeedReport {
	o.t.Helper()
	o.in.Now = o.in.Now.Add(after)
	o.decision, o.memory = Decide(o.in, o.memory)
	r := o.observer.step(o.in, o.decision, o.memory, problems)
	encoded, _ := json.Marshal(r)
	var sent engine.FeedReport
	if err := errors.Join(json.Unmarshal(encoded, &sent), sent.Normalize()); err != nil || len(encoded) > engine.MaxFeedReportBytes {
		o.t.Fatalf("a report of %d bytes: %v", len(encoded), err)
	}
	return r
}

// settle has the router make every change at once.
func (o *observed) settle() (r engine.FeedReport) {
	o.t.Helper()
	for range 5 {
		r = o.step(time.Second)
		for _, gone := range o.decision.Remove {
			o.in.Router.Workers = slices.DeleteFunc(o.in.Router.Workers, func(w Listed) bool { return w.URL == gone.URL })
		}
		for _, w := range o.decision.Add {
			o.in.Router.Workers = append(o.in.Router.Workers, Listed{Worker: w, Owner: o.in.Owner, Healthy: true})
		}
	}
	return r
}

func (o *observed) expect(r engine.FeedReport, want string) {
	o.t.Helper()
	var parts []string
	for _, m := range r.Models {
		parts = append(parts, fmt.Sprintf("%dP %dD +%d", m.Prefill, m.Decode, m.Adding))
	}
	for _, e := range r.Engines {
		parts = append(parts, e.Name+" "+string(e.Status))
	}
	if s := r.Switch; s != nil {
		parts = append(parts, fmt.Sprint("switch ", s.Number, s.Old, s.New))
	}
	if got := strings.Join(append(parts, r.Problems...), ", "); got != want {
		o.t.Fatalf("the report says %q, want %q", got, want)
	}
}

func TestTheReportTellsSwitchesFromEnginesThatComeAndGo(t *testing.T) {
	o := newObserved(t)
	o.start("a", "p1", "d1")
	o.expect(o.step(0), "0P 0D +2")
	o.expect(o.settle(), "1P 1D +0")
	o.stop("p1", "d1")
	o.start("a", "p2", "d2")
	o.expect(o.settle(), "1P 1D +0")
	o.start("b", "p3", "d3")
	o.expect(o.settle(), "1P 1D +0, d3 held, p3 held")
	o.stop("p2")
	o.expect(o.settle(), "1P 1D +0, d2 held, switch 1 [d2 p2] [d3 p3]")
	o.start("a", "p4")
	o.expect(o.settle(), "1P 1D +0, d2 held, p4 held, switch 1 [d2 p2] [d3 p3]")
	o.stop("p3", "d3")
	o.expect(o.settle(), "1P 1D +0, switch 2 [d3 p3] [d2 p4]")
}

func TestAnAdditionThatKeepsFailingIsStuckThroughItsRetries(t *testing.T) {
	o := newObserved(t)
	o.start("a", "d")
	o.settle()
	o.start("a", "p")
	o.expect(o.step(0), "0P 1D +1")
	serving, refused := o.in.Router.Workers, Listed{Worker: o.decision.Add[0], Owner: o.in.Owner, Phase: Retired}
	for range 5 {
		o.in.Router.Workers = append(slices.Clone(serving), refused)
		o.step(time.Second, errors.New("422: api_key hunter2 is wrong"))
		o.in.Router.Workers = serving
		o.step(time.Second)
	}
	o.expect(o.step(0), "0P 1D +0, p stuck, 422: api_key [key] is wrong")
	o.settle()
	o.expect(o.step(StuckAfter), "1P 1D +0")
}

func TestAWorkerThatIsUnhealthyOrWillNotLeaveIsStuck(t *testing.T) {
	o := newObserved(t)
	o.start("a", "d1", "d2", "p")
	o.settle()
	for i := range o.in.Router.Workers {
		w := &o.in.Router.Workers[i]
		w.Healthy = w.Name() != "p"
	}
	o.stop("d2")
	o.step(0)
	o.expect(o.step(StuckAfter), "0P 2D +0, d2 stuck, p stuck")
}

func TestWorkersOfOthersCountAndAFileHasNoHealth(t *testing.T) {
	o := newObserved(t)
	o.in.Router.Traits = Traits{Atomic: true}
	o.start("a", "d")
	for _, url := range []string{"http://d", "http://d", "http://unknown"} {
		o.in.Router.Workers = append(o.in.Router.Workers, Listed{Worker: Worker{URL: url, Role: engine.Decode}})
	}
	want := []engine.RouterModel{{Decode: 1}, {Model: "m", Decode: 1, Engines: []string{"d"}}}
	if got := o.step(0).Models; fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestANewFeedWantsItsOwnModelInARouterThatOthersHaveFilled(t *testing.T) {
	o := newObserved(t)
	o.in.Router.MixesModels = true
	o.start("a", "p", "d", "p-other", "d-other")
	for _, e := range o.in.Table.Engines[2:] {
		e.Model.Name = "other"
		o.in.Router.Workers = append(o.in.Router.Workers, Listed{Worker: Worker{URL: e.Endpoint, Role: e.Role}, Healthy: true})
	}
	o.in.Filter.Labels = map[string]string{"team": "ours"}
	for _, e := range o.in.Table.Engines[:2] {
		e.Labels = o.in.Filter.Labels
	}
	if r := o.settle(); r.WantedModel != "m" || len(r.Models) != 1 || r.Models[0].Model != "other" {
		t.Errorf("the report is %+v", r)
	}
}

func TestAFailedEngineKeepsItsTimeWhileItIsTriedWithOthers(t *testing.T) {
	o := newObserved(t)
	o.start("a", "p")
	leftOut := func(e Exclusion) []engine.FeedEngine {
		o.in.Now = o.in.Now.Add(time.Second)
		return o.observer.step(o.in, Decision{Report: Report{LeftOut: []Exclusion{e}}}, Memory{}, nil).Engines
	}
	failed := leftOut(Exclusion{Engine: "p", Kind: Failed, Against: "d", Leg: engine.Decode, Reason: "no answer"})
	again := leftOut(Exclusion{Engine: "p", Kind: Failed, Against: "d2", Leg: engine.Prefill})
	if again[0].Since != failed[0].Since || failed[0].Why() != "the decode leg of a real request with d failed: no answer" {
		t.Errorf("it went from %+v to %+v", failed, again)
	}
}

func TestTheReportOfAnyFleetFits(t *testing.T) {
	o := newObserved(t)
	for n := range 600 {
		o.start("a", fmt.Sprintf("%c%0127d", "pd"[n%2], n))
	}
	for n := range 100 {
		o.start(strings.Repeat("é", 128), fmt.Sprintf("p-held-%d", n))
	}
	o.settle()
	problems := make([]error, 50)
	for i := range problems {
		problems[i] = fmt.Errorf("%d %s", i, strings.Repeat("\xff\x00é", 500))
	}
	if r := o.step(0, problems...); r.Models[0].Prefill != 300 || r.Omitted != 100-engine.MaxFeedFaults {
		t.Errorf("%d prefills, and %d omitted", r.Models[0].Prefill, r.Omitted)
	}
}

func TestAReportThatFlapsIsSeldomWritten(t *testing.T) {
	const ttl, looks = 10 * time.Second, 3600
	refused := func(reason string) *engine.FeedReport {
		return &engine.FeedReport{Engines: []engine.FeedEngine{{Name: "p", Status: engine.FeedRefused, Reason: reason}}}
	}
	for name, tc := range map[string]struct {
		at          func(second int) *engine.FeedReport
		least, most int
	}{
		"no change":   {func(int) *engine.FeedReport { return refused("") }, 0, 0},
		"the wording": {func(s int) *engine.FeedReport { return refused(fmt.Sprint("from port ", s)) }, 59, 60},
		"a blip": {func(s int) *engine.FeedReport {
			return map[bool]*engine.FeedReport{true: {}, false: refused("")}[s%5 == 1]
		}, 0, 0},
		"the substance": {func(s int) *engine.FeedReport { return &engine.FeedReport{Omitted: s} }, 360, 360 + changeBurst},
	} {
		p, start, writes := newPacer(ttl), time.Now(), 0
		p.noteSent(refused(""), start)
		for second := 1; second <= looks; second++ {
			if report, now := tc.at(second), start.Add(time.Duration(second)*time.Second); p.due(report, now) {
				p.noteSent(report, now)
				writes++
			}
		}
		if writes < tc.least || writes > tc.most {
			t.Errorf("%s: %d writes in an hour, want %d to %d", name, writes, tc.least, tc.most)
		}
	}
}
