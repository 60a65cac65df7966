package operate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Selection picks engines by name, or by all of the other fields that are given.
type Selection struct {
	Names []string
	// Host is that of a worker, the endpoint or the bootstrap server.
	Host            string
	Labels          map[string]string
	Model, Revision string
}

// HasSelector reports whether anything but names is given.
func (sel Selection) HasSelector() bool {
	return sel.Host+sel.Model+sel.Revision != "" || len(sel.Labels) > 0
}

// ParseLabels reads "key=value" flags.
func ParseLabels(flags []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, flag := range flags {
		key, value, ok := strings.Cut(flag, "=")
		if !ok || key == "" {
			return nil, fmt.Errorf("the label %q is not key=value", flag)
		}
		if earlier, twice := labels[key]; twice && earlier != value {
			return nil, fmt.Errorf("the label %q is given as both %q and %q, and an engine must match every label", key, earlier, value)
		}
		labels[key] = value
	}
	return labels, nil
}

// From returns the selected engines. One unknown name is engine.CodeNotFound, so
// that a typing error changes nothing.
func (sel Selection) From(fleet []engine.Summary) ([]engine.Summary, error) {
	for _, name := range sel.Names {
		if !slices.ContainsFunc(fleet, func(s engine.Summary) bool { return s.Name == name }) {
			return nil, engine.Errorf(engine.CodeNotFound, "there is no engine %q", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(fleet), func(s engine.Summary) bool { return !sel.matches(&s) }), nil
}

func (sel Selection) matches(s *engine.Summary) bool {
	if len(sel.Names) > 0 {
		return slices.Contains(sel.Names, s.Name)
	}
	for key, want := range sel.Labels {
		if value, ok := s.Labels[key]; !ok || value != want {
			return false
		}
	}
	return sel.HasSelector() && (sel.Model == "" || sel.Model == s.Model.Name) && (sel.Revision == "" || sel.Revision == s.Model.Revision) &&
		(sel.Host == "" || slices.Contains(s.AllHosts(), engine.CanonicalHost(sel.Host)))
}

// Side is the prefill or the decode side of one model and revision.
type Side struct {
	Model, Revision string
	Role            engine.Role
}

// Gap is a side whose ready engines are all leaving.
type Gap struct {
	Side
	Leaving []string
}

// Gaps returns the sides that are ready now, and would be empty without the leaving engines.
func Gaps(fleet, leaving []engine.Summary) []Gap {
	var gaps []Gap
	gone := map[string]bool{}
	for _, s := range leaving {
		gone[s.Name] = true
		for _, side := range readySides(&s) {
			if at := slices.IndexFunc(gaps, func(g Gap) bool { return g.Side == side }); at >= 0 {
				gaps[at].Leaving = append(gaps[at].Leaving, s.Name)
			} else {
				gaps = append(gaps, Gap{side, []string{s.Name}})
			}
		}
	}
	return slices.DeleteFunc(gaps, func(g Gap) bool {
		return slices.ContainsFunc(fleet, func(s engine.Summary) bool { return !gone[s.Name] && slices.Contains(readySides(&s), g.Side) })
	})
}

func readySides(s *engine.Summary) []Side {
	var sides []Side
	if s.State == engine.Ready && s.Role.Produces() {
		sides = append(sides, Side{s.Model.Name, s.Model.Revision, engine.Prefill})
	}
	if s.State == engine.Ready && s.Role.Consumes() {
		sides = append(sides, Side{s.Model.Name, s.Model.Revision, engine.Decode})
	}
	return sides
}
