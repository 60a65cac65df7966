package fleet_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/internal/testkit/fleettest"
)

func TestWatchVectors(t *testing.T) {
	for name, steps := range fleettest.Cases(t, "../../testdata/watch.json") {
		t.Run(name, func(t *testing.T) {
			f := fleet.New()
			for i, want := range steps {
				got := fleettest.Step{Event: want.Event, Changes: f.Apply(want.Event)}
				slices.SortStableFunc(got.Changes, func(a, b engine.Summary) int { return strings.Compare(a.Name, b.Name) })
				for _, name := range slices.Sorted(maps.Keys(f.Live)) {
					got.Table = append(got.Table, *f.Live[name])
				}
				if diff := cmp.Diff(want, got); diff != "" {
					t.Fatalf("step %d (-want +got):\n%s", i, diff)
				}
			}
		})
	}
}
