package registry

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Filter selects engines. Zero fields select all.
type Filter struct {
	// Role also selects the engines whose role is both.
	Role            engine.Role
	Model, Revision string
	// Labels must all be present.
	Labels [][2]string

	// The fields below can change within a boot, so a watch does not take them.

	// States, when empty, means every state but down.
	States   []engine.State
	EngineID string
	Host     string
	// Address is an endpoint's, a bootstrap server's or a worker's.
	Address engine.HostPort
	// PairsWith names an engine, and selects the ready ones that can pair with it.
	PairsWith string
	// BootID selects the engines whose current boot has that id, in canonical form.
	BootID string
}

// Indexed reports whether the filter finds its engines without going through the namespace.
func (f *Filter) Indexed() bool { return f.BootID+f.EngineID+f.Host+f.Address.Host != "" }

// candidates returns the engines that may fit.
func (f *Filter) candidates(s *view.EtcdState, namespace string) (boots []*view.Boot) {
	var entries []*view.Entry
	switch n := s.Namespaces[namespace]; {
	case n == nil || !f.Indexed():
		return s.AllBoots(namespace)
	case f.BootID != "":
		entries = n.WithBootID(f.BootID)
	case f.EngineID != "":
		entries = n.WithEngineID(f.EngineID)
	default:
		entries = n.WithHost(engine.CanonicalHost(cmp.Or(f.Address.Host, f.Host)))
	}
	for _, e := range entries {
		boots = append(boots, e.Boot)
	}
	return boots
}

func (f *Filter) fitsSpec(s *engine.Spec) bool {
	if f.Role != "" && s.Role != f.Role && s.Role != engine.Both || f.Model != "" && s.Model.Name != f.Model {
		return false
	}
	if f.Revision != "" && s.Model.Revision != f.Revision {
		return false
	}
	for _, label := range f.Labels {
		if value, ok := s.Labels[label[0]]; !ok || value != label[1] {
			return false
		}
	}
	return true
}

func (f *Filter) fits(b *view.Boot) bool {
	s := &b.Summary
	switch {
	case len(f.States) == 0 && s.State == engine.Down,
		len(f.States) > 0 && !slices.Contains(f.States, s.State),
		!f.fitsSpec(&s.Spec),
		f.EngineID != "" && !view.HasSorted(b.EngineIDs, f.EngineID),
		f.Host != "" && !view.HasSorted(b.AllHosts, engine.CanonicalHost(f.Host)),
		f.Address.Host != "" && !listensOn(b, engine.CanonicalHost(f.Address.Host), f.Address.Port):
		return false
	}
	return true
}
