// Package fleettest reads the watch vectors that testdata/README.md describes.
package fleettest

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// Step is an event, the changes that it must announce, and the table after it.
type Step struct {
	Event          fleet.Event
	Changes, Table []engine.Summary
}

// Cases returns the steps of each case in the file, by the case's name.
func Cases(t testing.TB, path string) map[string][]Step {
	t.Helper()
	var file struct {
		Spec      engine.Spec
		Summaries map[string]engine.Summary
		Cases     map[string][]struct {
			Event                   string
			Settled                 bool
			Engines, Changes, Table []string
		}
	}
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &file)
	}
	if err != nil || len(file.Cases) == 0 {
		t.Fatalf("%s has no cases: %v", path, err)
	}
	summaries := func(labels []string) (list []engine.Summary) {
		for _, label := range labels {
			s, ok := file.Summaries[label]
			if !ok {
				t.Fatalf("%s has no summary %q", path, label)
			}
			s.Spec = file.Spec
			list = append(list, s)
		}
		return list
	}
	cases := map[string][]Step{}
	for name, steps := range file.Cases {
		for _, step := range steps {
			event := fleet.Event{Type: step.Event, Settled: step.Settled, Engines: summaries(step.Engines)}
			if step.Event == engine.EventEngine || step.Event == engine.EventDown {
				event.Engine, event.Engines = event.Engines[0], nil
			}
			cases[name] = append(cases[name], Step{event, summaries(step.Changes), summaries(step.Table)})
		}
	}
	return cases
}
