package fleet

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/kvregistry/kvregistry/engine"
)

// boot reads "A ready" or "A down expired" as a boot of the engine "p". A later
// letter is a higher generation.
func boot(text string) engine.Summary {
	words := append(strings.Fields(text), "", "")
	return engine.Summary{Name: "p", BootID: words[0], Generation: int64(words[0][0]), State: engine.State(words[1]), Reason: words[2], SupersededBy: words[3]}
}

func snapshot(settled bool, boots ...string) Event {
	e := Event{Type: engine.EventSnapshot, Settled: settled}
	for _, text := range boots {
		e.Engines = append(e.Engines, boot(text))
	}
	return e
}

func change(text string) Event {
	if s := boot(text); s.State == engine.Down {
		return Event{Type: engine.EventDown, Engine: s}
	}
	return Event{Type: engine.EventEngine, Engine: boot(text)}
}

func bookmark(settled bool) Event { return Event{Type: engine.EventBookmark, Settled: settled} }

// The model is a registry that may jump to any state at a snapshot, as after a
// restore, and otherwise reports each change.
func TestASettledTableEqualsTheRegistry(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		boots := rapid.Custom(func(t *rapid.T) string {
			return rapid.SampledFrom([]string{"A ", "B ", "C "}).Draw(t, "boot") +
				rapid.SampledFrom([]string{"ready", "draining", "incomplete", "down expired", "down crashed"}).Draw(t, "state")
		})
		f := New()
		var reported, announced *engine.Summary
		apply := func(e Event) {
			for _, s := range f.Apply(e) {
				if announced != nil && announced.BootID != s.BootID || announced == nil && s.State == engine.Down {
					t.Fatalf("announced %+v while the user has %+v", s, announced)
				}
				announced = &s
				if s.State == engine.Down {
					announced = nil
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"snapshot": func(t *rapid.T) {
				e := snapshot(rapid.Bool().Draw(t, "settled"), rapid.SliceOfN(boots, 0, 1).Draw(t, "boots")...)
				reported = nil
				if len(e.Engines) > 0 {
					reported = &e.Engines[0]
				}
				apply(e)
			},
			"bookmark": func(t *rapid.T) { apply(bookmark(rapid.Bool().Draw(t, "settled"))) },
			"change": func(t *rapid.T) {
				e := change(boots.Draw(t, "change"))
				if e.Type == engine.EventDown && (reported == nil || reported.BootID != e.Engine.BootID) {
					t.Skip("only the current boot can go down")
				}
				if reported != nil && reported.BootID != e.Engine.BootID {
					apply(change(reported.BootID + " down superseded " + e.Engine.BootID))
				}
				reported = &e.Engine
				apply(e)
			},
			"": func(t *rapid.T) {
				if diff := cmp.Diff(announced, f.Live["p"]); diff != "" {
					t.Fatalf("the callbacks and the table differ (-announced +table):\n%s", diff)
				}
				want := reported
				if reported != nil && reported.State == engine.Down {
					want = nil
				}
				if diff := cmp.Diff(want, announced); f.Settled && diff != "" {
					t.Fatalf("settled (-registry +table):\n%s", diff)
				}
			},
		})
	})
}
