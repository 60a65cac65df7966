package registry

import (
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Claim returns an empty claim on a namespace's share of MaxInFlightBytes.
func (r *Registry) Claim(namespace string) admission.Claim { return r.memory.Claim(namespace) }

// Size returns how many engines and cordons a namespace has, so that memory can be claimed before they are read.
func (r *Registry) Size(namespace string) (engines, cordons int) {
	r.view.Read(func(s *view.EtcdState) {
		if n := s.Namespaces[namespace]; n != nil {
			engines = n.Len()
		}
		cordons = len(s.Cordons[namespace])
	})
	return engines, cordons
}
