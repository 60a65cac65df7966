package fleet_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

func TestOnlyOneCheckpointUnderTwoNamesIsMisnamed(t *testing.T) {
	// An engine is NAME MODEL PATH WEIGHTS and how it ended, with - for a value that is not given. Its name starts with its role.
	for name, test := range map[string]struct{ engines, want string }{
		"the flag on the decode":        {"p /m /m -, d chat /m -", "d>p p>d"},
		"the flag on the prefill":       {"p chat /m -, d /m /m -", "d>p p>d"},
		"two names":                     {"p a /m w:1, d b /m -", "d>p p>d"},
		"one side gives no path":        {"p org/m - -, d chat org/m -", "d>p p>d"},
		"a final slash":                 {"p /m/ /m/ -, d /m /m -", "d>p p>d"},
		"equal weights under two paths": {"p /a /a w:1, d /b /b w:1", "d>p p>d"},
		"one of several decodes":        {"p /m /m -, d /m /m -, d2 chat /m -", "d2>p"},
		"a prefill that was stopped":    {"p /m /m -, d chat /m -, p2 chat /m - stopped", "d>p p>d"},
		"other weights under one path":  {"p a /m w:1, d b /m w:2", ""},
		"two models":                    {"p a - -, d b - -", ""},
		"one role":                      {"p a /m -, p2 b /m -", ""},
		"two whole deployments":         {"p a /m -, d a /m -, p2 b /m -, d2 b /m -", ""},
		"one of which has crashed":      {"p a /m -, d a /m -, p2 b /m - crashed, d2 b /m -", ""},
		"an engine of both roles":       {"b a /m -, d a /m -, p2 b /m -, d2 b /m -", ""},
	} {
		var engines []*engine.Summary
		for text := range strings.SplitSeq(test.engines, ", ") {
			words := strings.Fields(text)
			s := &engine.Summary{Name: words[0], State: engine.Ready}
			s.Role = map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode, 'b': engine.Both}[text[0]]
			s.Model.Name, s.KV.ModelPath, s.Model.Weights = words[1], strings.Trim(words[2], "-"), strings.Trim(words[3], "-")
			if len(words) > 4 {
				s.State, s.Reason = engine.Down, words[4]
			}
			engines = append(engines, s)
		}
		var got []string
		for m := range maps.Values(fleet.FindMisnamed(engines)) {
			got = append(got, m.Engine.Name+">"+m.Other.Name)
		}
		slices.Sort(got)
		if strings.Join(got, " ") != test.want {
			t.Errorf("%s: got %v, want %q", name, got, test.want)
		}
	}
}
