package routers

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

const sharedURL = "http://192.0.2.10:8100"

// member is the boot "b<generation>" of a ready engine at sharedURL.
func member(name string, offset int, generation int64, changes ...func(*engine.Summary)) engine.Summary {
	s := engine.Summary{Name: name, BootID: fmt.Sprint("b", generation), Generation: generation, State: engine.Ready}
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

func describe(targets map[string]Target) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(targets)) {
		parts = append(parts, targets[key].Boots.String())
	}
	return strings.Join(parts, " ")
}

func TestEnginesThatShareAnEndpointAreOneWorker(t *testing.T) {
	type fleet = []engine.Summary
	a, b, c := member("a", 0, 1), member("b", 1, 1), member("c", 2, 1)
	for name, test := range map[string]struct {
		history []fleet
		want    string
	}{
		"all are ready":                  {[]fleet{{c, a, b}}, "a/b1/1,b/b1/1,c/b1/1"},
		"one drains":                     {[]fleet{{a, member("b", 1, 1, in(engine.Draining, ""))}}, ""},
		"one is incomplete":              {[]fleet{{a, member("b", 1, 1, in(engine.Incomplete, ""))}}, ""},
		"the middle one has not come":    {[]fleet{{a, c}}, ""},
		"the last one died":              {[]fleet{{a, b}, {a}, {a}}, ""},
		"the first one died":             {[]fleet{{a, b}, {b}}, ""},
		"the dead one is back":           {[]fleet{{a, b}, {a}, {a, member("b", 1, 2)}}, "a/b1/1,b/b2/2"},
		"restarted with fewer":           {[]fleet{{a, b}, {}, {member("a", 0, 2)}}, "a/b2/2"},
		"a server of one rank":           {[]fleet{{c}}, "c/b1/1"},
		"engines of two ranks":           {[]fleet{{member("a", 0, 1, func(s *engine.Summary) { s.Parallel.DP = 2 }), c}}, "a/b1/1,c/b1/1"},
		"the endpoint is spelled twice":  {[]fleet{{member("a", 0, 1, at("http://Node-1")), member("b", 1, 1, at("http://node-1:80/"))}}, "a/b1/1,b/b1/1"},
		"another name took the endpoint": {[]fleet{{member("old", 0, 1, in(engine.Unready, engine.ReasonEndpointTaken)), member("new", 0, 2)}}, "new/b2/2"},
		"another name is starting there": {[]fleet{{a, member("new", 0, 2, in(engine.Incomplete, engine.ReasonStarting), func(s *engine.Summary) { s.Provisional = true })}}, "a/b1/1"},
		"other endpoints are apart":      {[]fleet{{a, member("b", 1, 1, at("http://192.0.2.11:8100")), member("c", 0, 1, at(""))}}, "a/b1/1 b/b1/1"},
	} {
		var (
			g   grouping
			got string
		)
		for _, live := range test.history {
			got = describe(g.ready(live))
		}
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
		if len(label) > maxLabelBytes || !recalled.same(boots) || recalled.String() != label || recalled.newest() != boots.newest() {
			t.Errorf("%d boots came back from %d bytes as %v", width, len(label), recalled)
		}
		boots[width-1].ID = uuid.NewString()
		if recalled.same(boots) {
			t.Errorf("a restart of the last of %d engines does not show", width)
		}
	}
}
