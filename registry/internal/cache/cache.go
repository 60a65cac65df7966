// Package cache is the LRU of encoded worker lists. A key names one boot at one
// version, so an entry can be useless but never wrong.
package cache

import (
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// entryOverhead is what an entry costs beyond its bytes: key, list and maps.
const entryOverhead = 512

// Cache is bounded by entries and by bytes.
type Cache struct {
	mu     sync.Mutex
	lru    *simplelru.LRU[Key, *EncodedWorkers]
	reads  map[Key]*InflightRead
	status engine.CacheStatus
}

// Group stands for one boot at one version, whose entries are dropped together.
// The cache's lock guards it.
type Group struct {
	keys    map[Key]struct{}
	dropped bool
}

// Key names one selection of a boot's workers.
type Key struct {
	Group *Group
	// Rank is a lookup's filter; or the asker's rank with the peer's DP rank.
	Rank engine.Rank
	// Side and Asker, the digest of the asker's spec, are set for a handshake.
	Side  plan.Side
	Asker store.Digest
	// Suffix follows the workers in the entry.
	Suffix string
}

// EncodedWorkers is a JSON array of workers, and then its key's Suffix.
type EncodedWorkers struct {
	JSON   []byte
	Digest string
}

func (w *EncodedWorkers) cost() int64 { return int64(cap(w.JSON)) + entryOverhead }

// InflightRead is one read of etcd, shared by concurrent misses. Workers or Err
// is set when Done is closed.
type InflightRead struct {
	Done    chan struct{}
	Workers *EncodedWorkers
	Err     error
}

// New returns an empty cache.
func New(entries int, bytes int64) *Cache {
	c := &Cache{reads: map[Key]*InflightRead{}, status: engine.CacheStatus{MaxEntries: max(entries, 1), MaxBytes: bytes}}
	c.lru, _ = simplelru.NewLRU(c.status.MaxEntries, func(key Key, w *EncodedWorkers) { // The size is positive.
		c.status.Bytes -= w.cost()
		delete(key.Group.keys, key)
		if len(key.Group.keys) == 0 {
			key.Group.keys = nil // Every engine ever asked for would keep an empty map.
		}
	})
	return c
}

// Get returns a key's entry, or nil.
func (c *Cache) Get(key Key) *EncodedWorkers {
	c.mu.Lock()
	defer c.mu.Unlock()
	w, found := c.lru.Get(key)
	if found {
		c.status.Hits++
	} else {
		c.status.Misses++
	}
	return w
}

// Load runs read in the background and keeps its result, unless the key is being
// read or has been since the caller's miss. The read outlives its first caller,
// since others may be waiting for it.
func (c *Cache) Load(key Key, read func() (*EncodedWorkers, error)) *InflightRead {
	c.mu.Lock()
	defer c.mu.Unlock()
	if running := c.reads[key]; running != nil {
		return running
	}
	r := &InflightRead{Done: make(chan struct{})}
	if w, found := c.lru.Peek(key); found {
		r.Workers = w
		close(r.Done)
		return r
	}
	c.reads[key] = r
	go func() {
		r.Workers, r.Err = read()
		c.finish(key, r)
	}()
	return r
}

func (c *Cache) finish(key Key, r *InflightRead) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.reads, key)
	close(r.Done)
	if r.Err != nil || key.Group.dropped || r.Workers.cost() > c.status.MaxBytes {
		return
	}
	if key.Group.keys == nil {
		key.Group.keys = map[Key]struct{}{}
	}
	key.Group.keys[key] = struct{}{}
	c.status.Bytes += r.Workers.cost()
	c.lru.Add(key, r.Workers)
	for c.status.Bytes > c.status.MaxBytes {
		c.lru.RemoveOldest()
	}
}

// Drop removes a group's entries, and keeps out those still being read.
func (c *Cache) Drop(g *Group) {
	c.mu.Lock()
	defer c.mu.Unlock()
	g.dropped = true
	for key := range g.keys {
		c.lru.Remove(key)
	}
}

// Status returns the cache's size and counts.
func (c *Cache) Status() engine.CacheStatus {
	c.mu.Lock()
	defer c.mu.Unlock()
	status := c.status
	status.Entries = c.lru.Len()
	return status
}
