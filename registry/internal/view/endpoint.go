package view

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// endpoint has the DP offset, since the DP engines of one server share its URL.
type endpoint struct {
	url      string
	dpOffset int
}

func endpointOf(s *engine.Spec) endpoint {
	return endpoint{engine.CanonicalEndpoint(s.Endpoint), s.Parallel.DPOffset}
}

// EndpointOwner returns the entry that owns a spec's endpoint, or nil.
func (n *Namespace) EndpointOwner(spec *engine.Spec) *Entry {
	claims := n.endpoints[endpointOf(spec)]
	if len(claims) == 0 {
		return nil
	}
	return claims[len(claims)-1]
}

// LaterClaims returns the entries that keep e from its endpoint, the earliest boot first.
func (e *Entry) LaterClaims() []*Entry {
	if e.record == nil || !e.record.ClaimsEndpoint() {
		return nil
	}
	claims := e.Space.endpoints[endpointOf(&e.record.Spec)]
	return claims[slices.Index(claims, e)+1:]
}

// endpointHolder names the entry that has taken e's endpoint, if one has.
func (n *Namespace) endpointHolder(e *Entry) string {
	if owner := n.EndpointOwner(&e.record.Spec); e.record.ClaimsEndpoint() && owner != e {
		return owner.Name
	}
	return ""
}

// setRecord returns the live entries whose endpoint may have changed hands by it.
func (n *Namespace) setRecord(e *Entry, record *store.Record) (affected []*Entry) {
	if old := e.record; old != nil && old.ClaimsEndpoint() {
		removeFrom(n.endpoints, endpointOf(&old.Spec), e)
		affected = append(affected, n.endpoints[endpointOf(&old.Spec)]...)
	}
	e.record = record
	if record != nil && record.ClaimsEndpoint() {
		key := endpointOf(&record.Spec)
		affected = append(affected, n.endpoints[key]...)
		place, _ := slices.BinarySearchFunc(n.endpoints[key], e, func(a, b *Entry) int {
			return cmp.Or(cmp.Compare(a.record.Boot.Generation, b.record.Boot.Generation), cmp.Compare(a.Name, b.Name))
		})
		n.endpoints[key] = slices.Insert(n.endpoints[key], place, e)
	}
	return slices.DeleteFunc(affected, func(other *Entry) bool { return len(other.leases) == 0 })
}
