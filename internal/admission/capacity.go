package admission

import (
	"context"
	"runtime"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// queueTimeout is how long work that may be refused waits for its slots.
	queueTimeout = 10 * time.Second
	// tenantsAtOnce is how many busy tenants it takes to fill a pool of writes.
	tenantsAtOnce = 8
	// perFlow lets an engine's next writes get ready while one commits. The rest wait without a slot.
	perFlow = 4
	// etcdReads keeps a fleet's cold start from queueing its misses at etcd, in front of the barrier and the renewals.
	etcdReads = 128
)

// Pool is a kind of work of which only so much goes on at once.
type Pool int

const (
	// NoPool is for work that is quick, or that only waits.
	NoPool Pool = iota
	// Cores build large replies.
	Cores
	// Writes keep a storm of registrations from filling etcd's queues.
	Writes
	// UrgentWrites are releases, drains and evictions, which wait for as long as their context lets them.
	UrgentWrites
	// EtcdReads fetch the worker data that the cache lacks.
	EtcdReads
	pools
)

// Cost is what some work needs of the replica.
type Cost struct {
	// Bytes is an upper bound of its memory. As that may be far too high, it is never refused as too large.
	Bytes int
	Pool  Pool
	// Slots of the pool are at least one, and at most what a tenant may hold.
	Slots int
	// Flow, if set, names work that is done one after another anyway, and so gets few of its tenant's slots.
	Flow string
}

// Capacity is a replica's memory for requests, its slots and its CPU.
type Capacity struct {
	memory  *memory
	queues  [pools]*queue
	flows   *KeyedSemaphore[flow]
	shedder *shedder
}

type flow struct {
	pool         Pool
	tenant, name string
}

// NewCapacity takes the bytes of all requests in flight, and the slots of each pool of writes.
func NewCapacity(bytes int64, writes int) *Capacity {
	cores := runtime.GOMAXPROCS(0)
	return &Capacity{memory: newMemory(bytes), flows: NewKeyedSemaphore[flow](perFlow), shedder: newShedder(), queues: [pools]*queue{
		Cores:        newQueue(cores+1, cores/2),
		Writes:       newQueue(writes, writes/tenantsAtOnce),
		UrgentWrites: newQueue(writes, writes/tenantsAtOnce),
		EtcdReads:    newQueue(etcdReads, etcdReads/4),
	}}
}

// Run measures the pressure on the CPU until ctx ends. Without it nothing is shed.
func (c *Capacity) Run(ctx context.Context) error { return probeDelay(ctx, c.shedder.observe) }

// Shed returns what was shed of each class.
func (c *Capacity) Shed() [Write + 1]ShedCount { return c.shedder.totals() }

// BytesInFlight returns the memory of all tickets.
func (c *Capacity) BytesInFlight() int64 { return c.memory.inUse() }

// Load returns a pool's slots in use, and the callers that wait.
func (c *Capacity) Load(p Pool) (used, waiting int) { return c.queues[p].load() }

// Ticket returns an empty ticket, for work that belongs to no one request or whose cost shows only later.
func (c *Capacity) Ticket(tenant string) Ticket {
	return Ticket{capacity: c, claim: claim{memory: c.memory, tenant: tenant}}
}

// Ticket is what one piece of work holds, until Done. Its refusals are CodeRateLimited
// if other work holds too much, and CodeTooLarge if this can never fit.
type Ticket struct {
	capacity *Capacity
	claim    claim
	// leave is set while it has slots.
	leave func()
}

// Start waits for the cost's slots, and then claims its memory.
func (t *Ticket) Start(ctx context.Context, cost Cost) error {
	if cost.Pool != NoPool {
		if err := t.wait(ctx, cost); err != nil {
			return err
		}
	}
	return t.Grow(int(min(int64(cost.Bytes), t.capacity.memory.limit/4)))
}

func (t *Ticket) wait(ctx context.Context, cost Cost) (err error) {
	c, tenant, waiting := t.capacity, t.claim.tenant, ctx
	if cost.Pool == Cores || cost.Pool == Writes {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, queueTimeout)
		defer cancel()
	}
	leaveFlow := func() {}
	if cost.Flow != "" {
		leaveFlow, err = c.flows.Acquire(waiting, flow{cost.Pool, tenant, cost.Flow})
		if err != nil {
			return refusalUnlessGone(ctx, engine.Errorf(engine.CodeRateLimited,
				"more processes of this engine are writing than etcd can take in %v: try again", queueTimeout))
		}
	}
	leavePool, err := c.queues[cost.Pool].enter(waiting, tenant, max(cost.Slots, 1))
	if err != nil {
		leaveFlow()
		return refusalUnlessGone(ctx, queuedTooLong(cost.Pool, tenant))
	}
	began := time.Now()
	t.leave = func() {
		leaveFlow()
		if cost.Pool == Cores {
			time.AfterFunc(time.Since(began), leavePool) // Hold the core for as long again, to pay for GC.
		} else {
			leavePool()
		}
	}
	return nil
}

func queuedTooLong(p Pool, tenant string) error {
	if p == Cores {
		return engine.Errorf(engine.CodeRateLimited,
			"%s asks for more large replies than its share of the cores can build in %v: try again", tenant, queueTimeout)
	}
	return engine.OverLimit(engine.CodeRateLimited, engine.LimitWrites, "namespace %s has more writes queued on this replica "+
		"than its share of the slots can take in %v: try again, or raise the limit", tenant, queueTimeout)
}

func refusalUnlessGone(ctx context.Context, refusal error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return refusal
}

// Grow claims more memory.
func (t *Ticket) Grow(bytes int) error { return t.claim.set(t.claim.own + int64(bytes)) }

// Yield gives back the slots, before work that may block.
func (t *Ticket) Yield() {
	if t.leave != nil {
		t.leave()
		t.leave = nil
	}
}

// Send yields, and changes the memory to that of a reply, which a slow client may hold for long.
func (t *Ticket) Send(pieces [][]byte) error {
	t.Yield()
	return t.claim.hold(pieces)
}

// Done gives everything back. The ticket may then be used again.
func (t *Ticket) Done() {
	t.Yield()
	t.claim.release()
}
