package routers

import (
	"maps"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/internal/testkit/fleettest"
)

// The feed restarts after a case's first step, so its table is empty and only the router
// remembers that step. Until the registry settles, it must route as the unbroken table would.
func TestAdoptedWorkersFollowTheWatchVectors(t *testing.T) {
	routed := func(table []engine.Summary) map[string]Target { return new(grouping).ready(table) }
	checked := 0
	for name, steps := range fleettest.Cases(t, "../../testdata/watch.json") {
		restartsUnsettled := steps[1].Event.Engine.Name == "" && !steps[1].Event.Settled
		if !restartsUnsettled || len(steps[0].Table) != 1 {
			continue
		}
		adopted := adopt(slices.Collect(maps.Values(routed(steps[0].Table))))
		table := fleet.New()
		for i, step := range steps[1:] {
			table.Apply(step.Event)
			if table.Settled {
				break
			}
			var live []engine.Summary
			for _, s := range table.Live {
				live = append(live, *s)
			}
			down := slices.DeleteFunc(append([]engine.Summary{step.Event.Engine}, step.Event.Engines...),
				func(s engine.Summary) bool { return s.State != engine.Down })
			got := routed(live)
			adopted.prune(got, append(down, live...))
			maps.Copy(got, adopted)
			if diff := cmp.Diff(routed(step.Table), got, cmp.Comparer(Boots.same)); diff != "" {
				t.Errorf("%s, step %d (-want +got):\n%s", name, i+1, diff)
			}
			checked++
		}
	}
	if checked == 0 {
		t.Error("no case applies to a feed")
	}
}

// The vectors have one engine for each endpoint. This worker has two.
func TestAnAdoptedWorkerOfSeveralEngines(t *testing.T) {
	for name, test := range map[string]struct {
		reported []engine.Summary
		kept     bool
	}{
		"one is back":                 {[]engine.Summary{member("a", 0, 5)}, true},
		"both are back, in the table": {[]engine.Summary{member("a", 0, 5), member("b", 1, 5)}, false},
		"one crashed":                 {[]engine.Summary{member("b", 1, 5, in(engine.Down, engine.ReasonCrashed))}, false},
		"a later name is there":       {[]engine.Summary{member("z", 0, 6)}, false},
	} {
		adopted := adopt([]Target{{URL: sharedURL, Boots: parseBoots("a/b5/5,b/b5/5")}})
		adopted.prune(new(grouping).ready(test.reported), test.reported)
		if (len(adopted) == 1) != test.kept {
			t.Errorf("%s: %v is left, want kept = %v", name, adopted, test.kept)
		}
	}
}
