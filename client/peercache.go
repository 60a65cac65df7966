package client

import (
	"cmp"
	"container/list"
	"context"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

// PeerCacheOptions configure a PeerCache.
type PeerCacheOptions struct {
	// MaxEntries bounds the answers that are kept. The default is 16,384.
	MaxEntries int
	// MaxBytes bounds their encoded size. The default is 1 GiB. Peers that are
	// held are never evicted, so they can take the cache over either bound.
	MaxBytes int64
	// OnDrop is called once for each boot and version that leaves the cache, after
	// its last holder has let go. Calls run one at a time on goroutines of the
	// cache. They must not close it, or look up the peer that they drop.
	OnDrop func(Drop)
	// Table configures the cache's table, for a caller that shares it. Its Filter and Engines do not count.
	// The default is a lean table.
	Table *TableOptions
}

// PeerCacheStats are a PeerCache's counters.
type PeerCacheStats struct {
	Entries      int
	Bytes        int64
	Hits, Misses int64
	// Watch says whether the watch that invalidates the cache is working.
	Watch TableStatus
}

// PeerCache keeps the answers to lookups and handshakes for the boots and versions that its
// table shows. A hit needs neither the network nor an allocation, so it works while the
// registry is away. It is safe for concurrent use.
type PeerCache struct {
	client  *Client
	options PeerCacheOptions
	table   *Table
	batcher batcher
	running sync.WaitGroup
	// dropping makes the callbacks run one at a time.
	dropping sync.Mutex

	mu      sync.Mutex
	closed  bool
	stats   PeerCacheStats
	answers map[peerKey]*Peer
	// current has each name's boot that is not retired, and recency has the
	// same, most recently used first.
	current map[string]*cachedBoot
	recency list.List
	// undropped also has the retired ones, until their callback has run.
	undropped map[bootVersion]*cachedBoot
	// askers counts the handshakes that are cached on behalf of each engine.
	askers  map[string]int
	fetches map[fetchKey]*fetch
}

// peerKey is a query without its conditions. One of the two is zero.
type peerKey struct {
	lookup    LookupQuery
	handshake HandshakeQuery
}

func (k *peerKey) asker() string {
	if k.handshake.ForProducer {
		return k.handshake.Producer
	}
	return k.handshake.Consumer
}

// peer is empty if an engine id stands for the name.
func (k *peerKey) peer() string {
	if k.handshake.ForProducer {
		return k.handshake.Consumer
	}
	return cmp.Or(k.lookup.Name, k.handshake.Producer)
}

// NewPeerCache starts a watch, which follows only the engines that the cache
// has answers from or for, and returns at once. Close the cache when done.
func (c *Client) NewPeerCache(o PeerCacheOptions) *PeerCache {
	o.MaxEntries, o.MaxBytes = cmp.Or(o.MaxEntries, 16384), cmp.Or(o.MaxBytes, 1<<30)
	// A fetch has to be at least as new as the watch.
	fresh := *c
	fresh.cached = false
	p := &PeerCache{
		client: &fresh, options: o, batcher: batcher{client: &fresh},
		answers: map[peerKey]*Peer{}, current: map[string]*cachedBoot{}, undropped: map[bootVersion]*cachedBoot{},
		askers: map[string]int{}, fetches: map[fetchKey]*fetch{},
	}
	given := *cmp.Or(o.Table, &TableOptions{Lean: true})
	p.mu.Lock() // The first change may come before NewTable returns.
	defer p.mu.Unlock()
	p.table = c.NewTable(TableOptions{Engines: []string{}, Lean: given.Lean, OnStatus: given.OnStatus, OnChange: func(s engine.Summary) {
		p.invalidate(s.Name)
		if given.OnChange != nil {
			given.OnChange(s)
		}
	}})
	return p
}

// Table returns the table that the cache goes by. Closing the cache closes it.
func (p *PeerCache) Table() *Table { return p.table }

// Lookup holds and returns an engine's workers. Its errors are Client.Lookup's.
func (p *PeerCache) Lookup(ctx context.Context, q LookupQuery) (*Peer, error) {
	key := peerKey{lookup: q}
	key.lookup.Conditions = Conditions{}
	return p.hold(ctx, fetchKey{key, q.Conditions})
}

// Handshake holds and returns one worker's peers. Its errors are Client.Handshake's.
func (p *PeerCache) Handshake(ctx context.Context, q HandshakeQuery) (*Peer, error) {
	key := peerKey{handshake: q}
	key.handshake.Conditions = Conditions{}
	return p.hold(ctx, fetchKey{key, q.Conditions})
}

func (p *PeerCache) hold(ctx context.Context, key fetchKey) (*Peer, error) {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return nil, ErrClosed
	}
	// A query for another boot or version than the cached one goes to the registry:
	// the caller may have learned of a restart before the watch did.
	if peer := p.answers[key.peerKey]; peer != nil && key.allows(&peer.Engine) {
		p.stats.Hits++
		peer.boot.holders++
		p.recency.MoveToFront(peer.boot.recency)
		p.mu.Unlock()
		return peer, nil
	}
	p.stats.Misses++
	f := p.join(key)
	p.mu.Unlock()
	return p.await(ctx, f)
}

// Stats returns the cache's counters.
func (p *PeerCache) Stats() PeerCacheStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.stats
	stats.Watch = p.table.Status()
	return stats
}

// Close drops every peer and waits for the callbacks. A peer that is still held
// is dropped when it is released.
func (p *PeerCache) Close() {
	p.table.Close()
	p.mu.Lock()
	for _, b := range p.current {
		p.retire(b, DropClosed)
	}
	p.closed = true
	p.mu.Unlock()
	p.running.Wait()
}

// invalidate takes out what the table no longer shows of a name.
func (p *PeerCache) invalidate(name string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	shown := p.table.known(name)
	if b := p.current[name]; b != nil && !canLookUp(shown, b.summary) {
		p.retire(b, b.dropReason(shown))
	}
	if p.askers[name] == 0 {
		return
	}
	// The asker's next boot may have another layout. Its peers stay, as the connections to them are still good.
	boot := p.liveBoot(name)
	for key, peer := range p.answers {
		if key.asker() == name && peer.askerBoot != boot {
			p.forget(peer)
		}
	}
}

// The methods below need p.mu.

// store caches an answer for the boot and version that the table shows.
func (p *PeerCache) store(key peerKey, answer fetched) *Peer {
	s := &answer.Engine
	b := p.current[s.Name]
	if b != nil && !canLookUp(s, b.summary) { // The table is one call of invalidate ahead.
		p.retire(b, b.dropReason(s))
		b = nil
	}
	if b == nil {
		b = p.install(s)
	}
	p.recency.MoveToFront(b.recency)
	if old := p.answers[key]; old != nil {
		if old.boot == b && old.askerBoot == answer.askerBoot {
			return old
		}
		p.forget(old)
	}
	peer := &Peer{
		Engine: *s, Workers: answer.Workers, cache: p, boot: b, key: key, bytes: answer.bytes, done: b.retired, askerBoot: answer.askerBoot,
	}
	for i := range peer.Workers {
		b.workers[peer.Workers[i].Rank] = &peer.Workers[i].Worker
	}
	b.summary, b.answers[peer], p.answers[key] = s, true, peer
	p.stats.Entries++
	p.stats.Bytes += peer.bytes
	if asker := key.asker(); asker != "" {
		p.askers[asker]++
		peer.unfollow = p.table.Follow(Neighbours{}, asker)
	}
	return peer
}

// install makes s the name's current boot. A boot that returns while it is
// still held keeps its holders, and is not dropped.
func (p *PeerCache) install(s *engine.Summary) *cachedBoot {
	b := p.undropped[bootVersionOf(s)]
	if b == nil {
		b = &cachedBoot{workers: map[engine.Rank]*engine.Worker{}, answers: map[*Peer]bool{}}
		p.undropped[bootVersionOf(s)] = b
	}
	b.summary, b.recency, b.retired, b.unfollow = s, p.recency.PushFront(b), make(chan struct{}), p.table.Follow(Neighbours{}, s.Name)
	p.current[s.Name] = b
	return b
}

func (p *PeerCache) release(b *cachedBoot) {
	if b.holders == 0 {
		p.client.log.Error("a peer was released more often than it was held", "engine", b.summary.Name)
		return
	}
	b.holders--
	if b.holders > 0 {
		return
	}
	if b.recency == nil {
		p.drop(b)
	} else {
		p.evictOverflow()
	}
}

func (p *PeerCache) evictOverflow() {
	for e := p.recency.Back(); e != nil && (p.stats.Entries > p.options.MaxEntries || p.stats.Bytes > p.options.MaxBytes); {
		b := e.Value.(*cachedBoot)
		e = e.Prev()
		if b.holders == 0 {
			p.retire(b, DropCacheFull)
		}
	}
}

// forget stops handing one answer out.
func (p *PeerCache) forget(peer *Peer) {
	delete(p.answers, peer.key)
	delete(peer.boot.answers, peer)
	p.stats.Entries--
	p.stats.Bytes -= peer.bytes
	if asker := peer.key.asker(); asker != "" {
		addCount(p.askers, asker, -1)
		peer.unfollow()
	}
}

// retire stops handing b out.
func (p *PeerCache) retire(b *cachedBoot, reason string) {
	for peer := range b.answers {
		p.forget(peer)
	}
	close(b.retired)
	b.unfollow()
	p.recency.Remove(b.recency)
	delete(p.current, b.summary.Name)
	b.recency, b.reason = nil, reason
	if b.holders == 0 {
		p.drop(b)
	}
}

func (p *PeerCache) drop(b *cachedBoot) {
	if p.options.OnDrop == nil {
		delete(p.undropped, bootVersionOf(b.summary))
		return
	}
	b.dropped = make(chan struct{})
	callback := func() {
		p.dropping.Lock()
		p.options.OnDrop(b.asDrop())
		p.dropping.Unlock()
		p.mu.Lock()
		delete(p.undropped, bootVersionOf(b.summary))
		p.mu.Unlock()
		close(b.dropped)
	}
	if p.closed { // Close may already have waited on p.running, so nothing may join it.
		go callback()
		return
	}
	p.running.Go(callback)
}
