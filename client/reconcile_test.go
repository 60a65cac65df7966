package client

import (
	"fmt"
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

func TestWhatATableBelieves(t *testing.T) {
	unsettled := bookmark(false)
	// Each case starts with boot B ready. now is what its events report, and
	// later what is reported once the registry settles.
	for name, c := range map[string]struct {
		events     []Event
		now, later []string
	}{
		"unchanged in a snapshot":      {[]Event{snapshot(true, "B ready")}, nil, nil},
		"changed in a snapshot":        {[]Event{snapshot(true, "B draining")}, []string{"B draining"}, nil},
		"replaced in a snapshot":       {[]Event{snapshot(true, "C ready")}, []string{"B down superseded C", "C ready"}, nil},
		"replaced by one that is down": {[]Event{snapshot(true, "C down stopped")}, []string{"B down superseded C"}, nil},
		"absent when settled":          {[]Event{snapshot(true)}, []string{"B down expired"}, nil},
		"older when settled":           {[]Event{snapshot(true, "A ready")}, []string{"B down superseded A", "A ready"}, nil},
		"expired, then evicted":        {[]Event{change("B down expired"), change("B down evicted")}, []string{"B down expired"}, nil},
		"expired, then back":           {[]Event{change("B down expired"), change("B ready")}, []string{"B down expired", "B ready"}, nil},
		"late end of an earlier boot":  {[]Event{change("A down crashed")}, nil, nil},

		"absent when unsettled":     {[]Event{snapshot(false)}, nil, []string{"B down expired"}},
		"expired when unsettled":    {[]Event{unsettled, change("B down expired")}, nil, []string{"B down expired"}},
		"incomplete when unsettled": {[]Event{unsettled, change("B incomplete")}, nil, []string{"B incomplete"}},
		"older when unsettled":      {[]Event{snapshot(false, "A ready")}, nil, []string{"B down superseded A", "A ready"}},
		"back before it settles":    {[]Event{snapshot(false), change("B incomplete"), change("B ready")}, nil, nil},
		"back in a later snapshot":  {[]Event{snapshot(false), snapshot(false, "B ready")}, nil, nil},
		"wins after a restore":      {[]Event{snapshot(false, "A ready"), change("A down superseded B"), change("B ready")}, nil, nil},
		"drained when unsettled":    {[]Event{unsettled, change("B draining")}, []string{"B draining"}, nil},
		"crashed when unsettled":    {[]Event{unsettled, change("B down crashed")}, []string{"B down crashed"}, nil},
		"newer when unsettled":      {[]Event{snapshot(false, "C incomplete")}, []string{"B down superseded C", "C incomplete"}, nil},
		"newer and expired":         {[]Event{snapshot(false, "C down expired")}, []string{"B down superseded C"}, nil},

		"a stale replica revives nothing": {
			[]Event{change("B down crashed"), snapshot(false, "B ready"), snapshot(false, "A ready"), snapshot(false, "B down crashed")},
			[]string{"B down crashed"}, nil,
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFleet()
			f.apply(snapshot(true, "B ready"))
			reported := func(events ...Event) (lines []string) {
				for _, e := range events {
					for _, s := range f.apply(e) {
						lines = append(lines, strings.TrimSpace(fmt.Sprintf("%s %s %s %s", s.BootID, s.State, s.Reason, s.SupersededBy)))
					}
				}
				return lines
			}
			if diff := cmp.Diff(c.now, reported(c.events...)); diff != "" {
				t.Errorf("at once (-want +got):\n%s", diff)
			}
			if diff := cmp.Diff(c.later, reported(bookmark(true))); diff != "" {
				t.Errorf("once settled (-want +got):\n%s", diff)
			}
		})
	}
}

// The model is a registry that may jump to any state at a snapshot, as after a
// restore, and otherwise reports each change.
func TestASettledTableIsTheRegistrysWord(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		boots := rapid.Custom(func(t *rapid.T) string {
			return rapid.SampledFrom([]string{"A ", "B ", "C "}).Draw(t, "boot") +
				rapid.SampledFrom([]string{"ready", "draining", "incomplete", "down expired", "down crashed"}).Draw(t, "state")
		})
		f := newFleet()
		var word, told *engine.Summary
		apply := func(e Event) {
			for _, s := range f.apply(e) {
				if told != nil && told.BootID != s.BootID || told == nil && s.State == engine.Down {
					t.Fatalf("told %+v while the user has %+v", s, told)
				}
				if told = &s; s.State == engine.Down {
					told = nil
				}
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"snapshot": func(t *rapid.T) {
				e := snapshot(rapid.Bool().Draw(t, "settled"), rapid.SliceOfN(boots, 0, 1).Draw(t, "boots")...)
				if word = nil; len(e.Engines) > 0 {
					word = &e.Engines[0]
				}
				apply(e)
			},
			"bookmark": func(t *rapid.T) { apply(bookmark(rapid.Bool().Draw(t, "settled"))) },
			"change": func(t *rapid.T) {
				e := change(boots.Draw(t, "change"))
				if e.Type == engine.EventDown && (word == nil || word.BootID != e.Engine.BootID) {
					t.Skip("only the current boot can go down")
				}
				if word != nil && word.BootID != e.Engine.BootID {
					apply(change(word.BootID + " down superseded " + e.Engine.BootID))
				}
				word = &e.Engine
				apply(e)
			},
			"": func(t *rapid.T) {
				if diff := cmp.Diff(told, f.live["p"]); diff != "" {
					t.Fatalf("the callbacks and the table differ (-told +table):\n%s", diff)
				}
				want := word
				if word != nil && word.State == engine.Down {
					want = nil
				}
				if diff := cmp.Diff(want, told); f.settled && diff != "" {
					t.Fatalf("settled (-registry +table):\n%s", diff)
				}
			},
		})
	})
}
