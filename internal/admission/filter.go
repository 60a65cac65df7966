// Package admission decides what a replica takes on, so that no tenant can use up what the others need, and
// so that an overloaded replica keeps its leases. A request passes the Filter, and then holds a Ticket for its
// part of the replica's Capacity. Each refusal is an *engine.Error, which names the Limit that caused it.
package admission

import (
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/kvregistry/kvregistry/engine"
)

// Class says how much a request matters. Under pressure the classes up to Write are shed, in this order.
type Class int

const (
	// Bulk reads go through a namespace.
	Bulk Class = iota
	// Lookup reads are about a few engines.
	Lookup
	// Write is a write that can wait, such as a registration. It also counts towards the write rate.
	Write
	// Diagnostic reads say what is wrong, so they are limited but never shed.
	Diagnostic
	// Exempt requests keep dead or drained engines out of traffic, and live ones in it. Nothing refuses them.
	Exempt
)

func (c Class) String() string {
	return [...]string{"bulk", "lookup", "write", "diagnostic", "exempt"}[c]
}

// Request is what is known of a request before its body is read.
type Request struct {
	Class Class
	// Tenant is whose share it uses.
	Tenant string
	// Connection is nil if the server is not the registry's own.
	Connection *Connection
}

// Filter is the one door to a replica's handlers.
type Filter struct {
	capacity  *Capacity
	writeRate int
	buckets   *lru.Cache[string, *rate.Limiter]
}

// NewFilter allows each tenant writeRate writes a second, and twice as many at once.
func NewFilter(capacity *Capacity, writeRate int) *Filter {
	buckets, _ := lru.New[string, *rate.Limiter](4096) // The size is positive.
	return &Filter{capacity: capacity, writeRate: writeRate, buckets: buckets}
}

// Admit never waits. It returns an empty ticket, or CodeRateLimited.
func (f *Filter) Admit(r Request) (Ticket, error) {
	err := r.Connection.admit(r.Tenant, r.Class == Exempt)
	if err == nil && r.Class <= Write {
		err = f.capacity.shedder.admit(r.Class, r.Tenant)
	}
	if err == nil && r.Class == Write {
		err = f.countWrite(r.Tenant)
	}
	return f.capacity.Ticket(r.Tenant), err
}

func (f *Filter) countWrite(tenant string) error {
	bucket, ok := f.buckets.Get(tenant)
	if !ok {
		bucket = rate.NewLimiter(rate.Limit(f.writeRate), 2*f.writeRate)
		if earlier, raced, _ := f.buckets.PeekOrAdd(tenant, bucket); raced {
			bucket = earlier
		}
	}
	if !bucket.Allow() {
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitWriteRate,
			"namespace %s is over its limit of %d writes a second: try again, or raise the limit", tenant, f.writeRate)
	}
	return nil
}
