package admission

import (
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

// Memory is what the requests in flight may hold together.
type Memory struct {
	limit int64

	mu   sync.Mutex
	used int64
	held tally
	// sharers counts the claims on each shared buffer, by its first byte.
	sharers map[*byte]int
}

// NewMemory returns a budget of limit bytes.
func NewMemory(limit int64) *Memory {
	return &Memory{limit: limit, held: tally{}, sharers: map[*byte]int{}}
}

// Used returns what all claims hold.
func (m *Memory) Used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.used
}

// Claim returns an empty claim, for one request.
func (m *Memory) Claim(namespace string) Claim { return Claim{memory: m, namespace: namespace} }

// Claim is the memory of one request, until Release. Its refusals are CodeRateLimited
// if other requests hold too much, and CodeTooLarge if this one can never fit.
type Claim struct {
	memory    *Memory
	namespace string
	own       int64
	shared    []byte
}

// Add claims more.
func (c *Claim) Add(bytes int64) error { return c.Set(c.own + bytes) }

// AddEstimate claims more for work of which only an upper bound is known.
// As the bound may be far too high, it is never refused as too large.
func (c *Claim) AddEstimate(bytes int64) error { return c.Add(min(bytes, c.memory.limit/4)) }

// Set changes the claim to a size. Shrinking never fails.
func (c *Claim) Set(bytes int64) error {
	if bytes == c.own {
		return nil
	}
	c.memory.mu.Lock()
	defer c.memory.mu.Unlock()
	if err := c.take(bytes - c.own); err != nil {
		return err
	}
	c.own = bytes
	return nil
}

// Share claims one buffer that other requests of the namespace may be sending too. It counts once.
func (c *Claim) Share(buffer []byte) error {
	m := c.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sharers[&buffer[0]] == 0 {
		if err := c.take(int64(len(buffer))); err != nil {
			return err
		}
	}
	m.sharers[&buffer[0]]++
	c.shared = buffer
	return nil
}

// Release gives everything back. The claim may then be used again.
func (c *Claim) Release() {
	if c.own == 0 && c.shared == nil {
		return
	}
	m := c.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	freed := c.own
	if c.shared != nil {
		m.sharers[&c.shared[0]]--
		if m.sharers[&c.shared[0]] == 0 {
			delete(m.sharers, &c.shared[0])
			freed += int64(len(c.shared))
		}
	}
	_ = c.take(-freed)
	c.own, c.shared = 0, nil
}

// take needs the lock. A request that is alone may have the whole limit.
func (c *Claim) take(more int64) error {
	m := c.memory
	switch {
	case more <= 0:
	case c.own+more > m.limit:
		return engine.OverLimit(engine.CodeTooLarge, engine.LimitInFlightBytes, "this request needs over %d bytes of memory, "+
			"the limit for all requests: send or ask for fewer ranks at once, or raise the limit", m.limit)
	case m.used > c.own && !Fits(m.held[c.namespace], more, m.limit-m.used):
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitInFlightBytes,
			"this namespace's requests in flight hold %d bytes, and %d more is over its share of the limit of %d: try again, "+
				"or raise the limit", m.held[c.namespace], more, m.limit)
	}
	m.used += more
	m.held.add(c.namespace, more)
	return nil
}
