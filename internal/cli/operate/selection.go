package operate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// Selection picks engines by name, or by all of the other fields that are given.
type Selection struct {
	Names []string
	// Host is any of a summary's AllHosts.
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
func (sel Selection) From(all []engine.Summary) ([]engine.Summary, error) {
	for _, name := range sel.Names {
		if !slices.ContainsFunc(all, func(s engine.Summary) bool { return s.Name == name }) {
			return nil, engine.Errorf(engine.CodeNotFound, "there is no engine %q", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(s engine.Summary) bool { return !sel.matches(&s) }), nil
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

// Gaps returns the sides that could not serve without the leaving engines.
func Gaps(all, leaving []engine.Summary) []fleet.Gap {
	names := make([]string, len(leaving))
	for i := range leaving {
		names[i] = leaving[i].Name
	}
	return fleet.Gaps(pointers(all), names)
}

func pointers(engines []engine.Summary) []*engine.Summary {
	summaries := make([]*engine.Summary, len(engines))
	for i := range engines {
		summaries[i] = &engines[i]
	}
	return summaries
}
