package admission

import (
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

// socketBytes is how much of a reply the kernel takes at once, whatever the client does.
const socketBytes = 16 << 10

// memory is what the requests in flight may hold together.
type memory struct {
	limit int64

	mu   sync.Mutex
	used int64
	held tally
	// sharers counts the claims on each buffer, by its first byte.
	sharers map[*byte]int
}

func newMemory(limit int64) *memory {
	return &memory{limit: limit, held: tally{}, sharers: map[*byte]int{}}
}

func (m *memory) inUse() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.used
}

// claim is the memory of one ticket.
type claim struct {
	memory *memory
	tenant string
	own    int64
	shared [][]byte
}

// set never fails to shrink the claim.
func (c *claim) set(bytes int64) error {
	if bytes == c.own {
		return nil
	}
	c.memory.mu.Lock()
	defer c.memory.mu.Unlock()
	if err := c.take(bytes-c.own, c.own); err != nil {
		return err
	}
	c.own = bytes
	return nil
}

// hold changes the claim to some buffers. A large one counts once, however many of the tenant's replies have it.
func (c *claim) hold(buffers [][]byte) error {
	c.release()
	var small, alone int64
	for _, buffer := range buffers {
		if len(buffer) <= socketBytes {
			small += int64(len(buffer))
			continue
		}
		if err := c.share(buffer, alone); err != nil {
			return err
		}
		alone += int64(len(buffer))
	}
	if small <= socketBytes {
		return nil
	}
	return c.set(small)
}

func (c *claim) share(buffer []byte, had int64) error {
	m := c.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.sharers[&buffer[0]] == 0 {
		if err := c.take(int64(len(buffer)), had); err != nil {
			return err
		}
	}
	m.sharers[&buffer[0]]++
	c.shared = append(c.shared, buffer)
	return nil
}

func (c *claim) release() {
	if c.own == 0 && c.shared == nil {
		return
	}
	m := c.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	freed := c.own
	for _, buffer := range c.shared {
		m.sharers[&buffer[0]]--
		if m.sharers[&buffer[0]] == 0 {
			delete(m.sharers, &buffer[0])
			freed += int64(len(buffer))
		}
	}
	_ = c.take(-freed, 0)
	c.own, c.shared = 0, nil
}

// take adds to what the claim had, and needs the lock. A request that is alone may have the whole limit.
func (c *claim) take(more, had int64) error {
	m := c.memory
	switch {
	case more <= 0:
	case had+more > m.limit:
		return engine.OverLimit(engine.CodeTooLarge, engine.LimitInFlightBytes, "this request needs over %d bytes of memory, "+
			"the limit for all requests: send or ask for fewer ranks at once, or raise the limit", m.limit)
	case m.used > had && !Fits(m.held[c.tenant], more, m.limit-m.used):
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitInFlightBytes,
			"this namespace's requests in flight hold %d bytes, and %d more is over its share of the limit of %d: try again, "+
				"or raise the limit", m.held[c.tenant], more, m.limit)
	}
	m.used += more
	m.held.add(c.tenant, more)
	return nil
}
