package feed

import (
	"slices"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/internal/testkit/fleettest"
)

func routedBy(table []engine.Summary) *bench {
	b := newBench(Traits{Atomic: true})
	b.setTable(table...)
	b.step()
	return b
}

// The feed restarts after a case's first step, so its table is empty and only the router
// remembers that step. Until the registry settles, it must route as the unbroken table would.
func TestAdoptedWorkersFollowTheWatchVectors(t *testing.T) {
	checked := 0
	for name, steps := range fleettest.Cases(t, "../../testdata/watch.json") {
		restartsUnsettled := steps[1].Event.Engine.Name == "" && !steps[1].Event.Settled
		if !restartsUnsettled || len(steps[0].Table) != 1 {
			continue
		}
		b, table := routedBy(steps[0].Table), fleet.New()
		b.memory = Memory{}
		for i, step := range steps[1:] {
			table.Apply(step.Event)
			if table.Settled {
				break
			}
			reported := slices.DeleteFunc(append([]engine.Summary{step.Event.Engine}, step.Event.Engines...),
				func(s engine.Summary) bool { return s.State != engine.Down })
			for _, s := range table.Live {
				reported = append(reported, *s)
			}
			b.setTable(reported...)
			b.Table.Settled = false
			b.step()
			got, want := b.router(), routedBy(step.Table).router()
			if !slices.EqualFunc(got, want, func(a, b Worker) bool { return a.Boots.same(b.Boots) }) {
				t.Errorf("%s, step %d: the router has %q, want %q", name, i+1, bootsOf(got), bootsOf(want))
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
	first, second := dpEngine("a", 0, 5), dpEngine("b", 1, 5)
	for name, test := range map[string]struct {
		reported []engine.Summary
		want     string
	}{
		"one is back":           {[]engine.Summary{first}, "a/a5/5,b/b5/5"},
		"both are back":         {[]engine.Summary{first, second}, "a/a5/5,b/b5/5"},
		"one crashed":           {[]engine.Summary{dpEngine("b", 1, 5, in(engine.Down, engine.ReasonCrashed))}, ""},
		"a later name is there": {[]engine.Summary{dpEngine("z", 0, 6)}, "z/z6/6"},
	} {
		b := routedBy([]engine.Summary{first, second})
		b.setTable(test.reported...)
		b.memory, b.Table.Settled = Memory{}, false
		b.step()
		if got := bootsOf(b.router()); got != test.want {
			t.Errorf("%s: the router has %q, want %q", name, got, test.want)
		}
	}
}

func TestAnAdoptedDecoderIsNotLeftWithThePrefillsOfAnotherPool(t *testing.T) {
	b := newBench(Traits{ObeysLabels: true, PairsLoneDecoders: true, Atomic: true})
	b.Pairing, b.Dials = Label, true
	b.setFleet("pA1 dA1 pB1 dB1")
	b.step()
	b.memory, b.Table = Memory{}, Table{}
	b.expect(t, "dA1 dB1 pA1 pB1")
	b.failProbes("pA1", syscall.ECONNREFUSED)
	b.expect(t, "dB1 pB1")
	b.failProbes("pA1", nil)
	b.expect(t, "dA1 dB1 pA1 pB1")
}

func TestANewcomerWaitsUntilTheSpecsOfAdoptedWorkersAreKnown(t *testing.T) {
	b := newBench(Traits{Atomic: true})
	b.setFleet("pA1 dA1")
	b.step()
	b.memory = Memory{}
	b.setFleet("pB1")
	b.Dials, b.Table.Settled = true, false
	b.expect(t, "dA1 pA1")
	// If even a settled registry does not know them, nothing speaks against the newcomer.
	b.Table.Settled = true
	b.expect(t, "dA1 pA1 pB1")
}
