package registry

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// entryOverhead is what an entry costs beyond its bytes: key, list and maps.
const entryOverhead = 512

// cache is the LRU of encoded worker lists. A key names one boot at one
// version, so an entry can be useless but never wrong.
type cache struct {
	mu           sync.Mutex
	lru          *simplelru.LRU[cacheKey, *page]
	fills        map[cacheKey]*fill
	bytes        int64
	maxEntries   int
	maxBytes     int64
	hits, misses int64
}

// shelf stands for one boot at one version. The cache's lock guards it.
type shelf struct {
	keys    map[cacheKey]struct{}
	dropped bool
}

type cacheKey struct {
	shelf *shelf
	// rank is a lookup's filter; or the asker's rank with the peer's DP rank.
	rank engine.Rank
	// side and asker are set for a handshake.
	side  plan.Side
	asker digest
}

// page is the part of a reply that follows the summary.
type page struct {
	json []byte
	tag  string
}

// fill is one read of etcd, shared by concurrent misses.
type fill struct {
	done chan struct{}
	page *page
	err  error
}

func (p *page) cost() int64 { return int64(cap(p.json)) + entryOverhead }

func newCache(entries int, bytes int64) *cache {
	c := &cache{fills: map[cacheKey]*fill{}, maxEntries: max(entries, 1), maxBytes: bytes}
	c.lru, _ = simplelru.NewLRU(c.maxEntries, func(key cacheKey, p *page) { // The size is positive.
		c.bytes -= p.cost()
		if delete(key.shelf.keys, key); len(key.shelf.keys) == 0 {
			key.shelf.keys = nil // Every engine ever asked for would keep an empty map.
		}
	})
	return c
}

// get returns the page, or else the fill to wait for. If first, the caller must finish it.
func (c *cache) get(key cacheKey, mayFill bool) (p *page, f *fill, first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p, ok := c.lru.Get(key); ok {
		c.hits++
		return p, nil, false
	}
	c.misses++
	if f = c.fills[key]; f == nil && mayFill {
		f, first = &fill{done: make(chan struct{})}, true
		c.fills[key] = f
	}
	return nil, f, first
}

func (c *cache) finish(key cacheKey, f *fill) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.fills, key)
	close(f.done)
	if f.err != nil || key.shelf.dropped || f.page.cost() > c.maxBytes {
		return
	}
	if key.shelf.keys == nil {
		key.shelf.keys = map[cacheKey]struct{}{}
	}
	key.shelf.keys[key] = struct{}{}
	c.bytes += f.page.cost()
	for c.lru.Add(key, f.page); c.bytes > c.maxBytes; {
		c.lru.RemoveOldest()
	}
}

// drop removes a shelf's entries, and keeps out those still being read.
func (c *cache) drop(s *shelf) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.dropped = true
	for key := range s.keys {
		c.lru.Remove(key)
	}
}

func (c *cache) status() engine.CacheStatus {
	c.mu.Lock()
	defer c.mu.Unlock()
	return engine.CacheStatus{Entries: c.lru.Len(), Bytes: c.bytes, MaxEntries: c.maxEntries, MaxBytes: c.maxBytes, Hits: c.hits, Misses: c.misses}
}
