package registry

import (
	"sync/atomic"

	"github.com/kvregistry/kvregistry/engine"
)

// Reserve claims more of MaxInFlightBytes, until Unreserve, for a request that
// already holds some. It returns CodeRateLimited if others hold too much, or
// CodeTooLarge if the request can never fit.
func (r *Registry) Reserve(held, more int64) error { return r.memory.reserve(held, more) }

// Unreserve gives back what Reserve claimed.
func (r *Registry) Unreserve(bytes int64) { r.memory.used.Add(-bytes) }

// memoryBudget is the memory that requests in flight may hold together.
type memoryBudget struct {
	limit int64
	used  atomic.Int64
}

func (m *memoryBudget) reserve(held, more int64) error {
	if held+more > m.limit {
		return engine.Errorf(engine.CodeTooLarge, "this request needs over %d bytes of memory, the limit for all requests (--max-in-flight-bytes): send or ask for fewer ranks at once", m.limit)
	}
	for {
		used := m.used.Load()
		if used+more > m.limit {
			return engine.Errorf(engine.CodeRateLimited, "requests in flight hold the limit of %d bytes (--max-in-flight-bytes): try again", m.limit)
		}
		if m.used.CompareAndSwap(used, used+more) {
			return nil
		}
	}
}
