package feed

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

const sharedURL = "http://192.0.2.10:8100"

// dpEngine is the boot "<name><generation>" of a ready engine at sharedURL.
func dpEngine(name string, offset int, generation int64, changes ...func(*engine.Summary)) engine.Summary {
	s := engine.Summary{Name: name, BootID: fmt.Sprint(name, generation), Generation: generation, State: engine.Ready}
	s.Role, s.Endpoint, s.Parallel = engine.Prefill, sharedURL, engine.Parallel{DP: 1, DPOffset: offset}
	for _, change := range changes {
		change(&s)
	}
	return s
}

func in(state engine.State, reason string) func(*engine.Summary) {
	return func(s *engine.Summary) { s.State, s.Reason = state, reason }
}

func at(url string) func(*engine.Summary) { return func(s *engine.Summary) { s.Endpoint = url } }

func bootsOf(workers []Worker) string {
	var parts []string
	for _, w := range workers {
		parts = append(parts, w.Boots.String())
	}
	return strings.Join(parts, " ")
}

func TestEnginesThatShareAnEndpointAreOneWorker(t *testing.T) {
	type fleet = []engine.Summary
	twoRanks := func(s *engine.Summary) { s.Parallel.DP = 2 }
	elsewhere := dpEngine("b", 1, 1, at(sharedURL+"1"))
	provisional := func(s *engine.Summary) { s.Provisional = true }
	taken, starting := in(engine.Unready, engine.ReasonEndpointTaken), in(engine.Incomplete, engine.ReasonStarting)
	a, b, c := dpEngine("a", 0, 1), dpEngine("b", 1, 1), dpEngine("c", 2, 1)
	for name, test := range map[string]struct {
		history []fleet
		want    string
	}{
		"all are ready":                  {[]fleet{{c, a, b}}, "a/a1/1,b/b1/1,c/c1/1"},
		"one drains":                     {[]fleet{{a, dpEngine("b", 1, 1, in(engine.Draining, ""))}}, ""},
		"one is incomplete":              {[]fleet{{a, dpEngine("b", 1, 1, in(engine.Incomplete, ""))}}, ""},
		"the middle one has not come":    {[]fleet{{a, c}}, ""},
		"the last one died":              {[]fleet{{a, b}, {a}, {a}}, ""},
		"the first one died":             {[]fleet{{a, b}, {b}}, ""},
		"the dead one is back":           {[]fleet{{a, b}, {a}, {a, dpEngine("b", 1, 2)}}, "a/a1/1,b/b2/2"},
		"restarted with fewer":           {[]fleet{{a, b}, {}, {dpEngine("a", 0, 2)}}, "a/a2/2"},
		"a server of one rank":           {[]fleet{{c}}, "c/c1/1"},
		"engines of two ranks":           {[]fleet{{dpEngine("a", 0, 1, twoRanks), c}}, "a/a1/1,c/c1/1"},
		"the endpoint is spelled twice":  {[]fleet{{a, dpEngine("b", 1, 1, at(sharedURL+"/"))}}, "a/a1/1,b/b1/1"},
		"another name took the endpoint": {[]fleet{{dpEngine("old", 0, 1, taken), dpEngine("new", 0, 2)}}, "new/new2/2"},
		"another name is starting there": {[]fleet{{a, dpEngine("new", 0, 2, starting, provisional)}}, "a/a1/1"},
		"other endpoints are apart":      {[]fleet{{a, elsewhere, dpEngine("c", 0, 1, at(""))}}, "a/a1/1 b/b1/1"},
	} {
		f := newBench(Traits{Atomic: true})
		for _, live := range test.history {
			f.setTable(live...)
			f.step()
		}
		got := bootsOf(f.router())
		if got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestTheBootsOfAnyWidthFitInALabel(t *testing.T) {
	for _, width := range []int{1, namedBoots + 1, namedBoots + 2, 64, 4096} {
		var boots Boots
		for i := range width {
			boots = append(boots, Boot{fmt.Sprintf("%0128d", i), uuid.NewString(), math.MaxInt64 - int64(width-i)})
		}
		label := boots.String()
		recalled := parseBoots(label)
		if len(label) > MaxLabelBytes || !recalled.same(boots) || recalled.String() != label || recalled.newest() != boots.newest() {
			t.Errorf("%d boots came back from %d bytes as %v", width, len(label), recalled)
		}
		boots[width-1].ID = uuid.NewString()
		if recalled.same(boots) {
			t.Errorf("a restart of the last of %d engines does not show", width)
		}
	}
}
