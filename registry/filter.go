package registry

import (
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// Filter selects engines. Zero fields select all.
type Filter struct {
	// Role also selects the engines whose role is both.
	Role  engine.Role
	Model string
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
}

func (f *Filter) fitsSpec(s *engine.Spec) bool {
	if f.Role != "" && s.Role != f.Role && s.Role != engine.Both || f.Model != "" && s.Model.Name != f.Model {
		return false
	}
	for _, label := range f.Labels {
		if value, ok := s.Labels[label[0]]; !ok || value != label[1] {
			return false
		}
	}
	return true
}

func (f *Filter) fits(b *Boot) bool {
	s := &b.Summary
	switch {
	case len(f.States) == 0 && s.State == engine.Down,
		len(f.States) > 0 && !slices.Contains(f.States, s.State),
		!f.fitsSpec(&s.Spec),
		f.EngineID != "" && !hasSorted(b.engineIDs, f.EngineID),
		f.Host != "" && !b.runsOn(engine.CanonicalHost(f.Host)),
		f.Address.Host != "" && !b.listensOn(engine.CanonicalHost(f.Address.Host), f.Address.Port):
		return false
	}
	return true
}

// servers are the addresses in the spec.
func (b *Boot) servers() (all []engine.HostPort) {
	if addr, ok := b.Summary.EndpointAddress(); ok {
		all = append(all, addr)
	}
	if b.Summary.Bootstrap != nil {
		all = append(all, *b.Summary.Bootstrap)
	}
	return all
}

func (b *Boot) runsOn(host string) bool {
	return slices.ContainsFunc(b.Summary.Hosts, func(h string) bool { return engine.CanonicalHost(h) == host }) ||
		slices.ContainsFunc(b.servers(), func(a engine.HostPort) bool { return engine.CanonicalHost(a.Host) == host })
}

func (b *Boot) listensOn(host string, port int) bool {
	has := func(h string, ports map[string]int) bool {
		return slices.Contains(slices.Collect(maps.Values(ports)), port) && engine.CanonicalHost(h) == host
	}
	return slices.ContainsFunc(b.servers(), func(a engine.HostPort) bool { return a.Port == port && engine.CanonicalHost(a.Host) == host }) ||
		slices.ContainsFunc(b.members, func(m *member) bool { return has(m.Host, m.Ports) }) ||
		slices.ContainsFunc(b.record.Replicas, func(r engine.Replica) bool { return has(r.Host, r.Ports) })
}
