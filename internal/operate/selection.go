package operate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Selection picks engines by name, or by host and labels.
type Selection struct {
	Names []string
	// Host is that of a worker, the endpoint or the bootstrap server.
	Host   string
	Labels map[string]string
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
	if sel.Host == "" {
		return len(sel.Labels) > 0
	}
	hosts := slices.Clone(s.Hosts)
	if address, ok := s.EndpointAddress(); ok {
		hosts = append(hosts, address.Host)
	}
	if s.Bootstrap != nil {
		hosts = append(hosts, s.Bootstrap.Host)
	}
	return slices.ContainsFunc(hosts, func(h string) bool { return engine.CanonicalHost(h) == engine.CanonicalHost(sel.Host) })
}

// Gap is a model and revision that would have no ready engine on one side.
type Gap struct {
	Model, Revision string
	// Role is engine.Prefill or engine.Decode.
	Role engine.Role
}

// Gaps returns the sides that are ready now, and would be empty without the leaving engines.
func Gaps(fleet, leaving []engine.Summary) []Gap {
	var gaps []Gap
	gone := map[string]bool{}
	for _, s := range leaving {
		gone[s.Name] = true
		for _, side := range readySides(&s) {
			if !slices.Contains(gaps, side) {
				gaps = append(gaps, side)
			}
		}
	}
	for _, s := range fleet {
		if !gone[s.Name] {
			staying := readySides(&s)
			gaps = slices.DeleteFunc(gaps, func(g Gap) bool { return slices.Contains(staying, g) })
		}
	}
	return gaps
}

func readySides(s *engine.Summary) []Gap {
	var sides []Gap
	if s.State == engine.Ready && s.Role.Produces() {
		sides = append(sides, Gap{s.Model.Name, s.Model.Revision, engine.Prefill})
	}
	if s.State == engine.Ready && s.Role.Consumes() {
		sides = append(sides, Gap{s.Model.Name, s.Model.Revision, engine.Decode})
	}
	return sides
}
