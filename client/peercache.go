package client

import (
	"cmp"
	"container/list"
	"context"
	"slices"
	"strings"
	"sync"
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
}

// PeerCacheStats are a PeerCache's counters.
type PeerCacheStats struct {
	Entries      int
	Bytes        int64
	Hits, Misses int64
	// Watch says whether the watch that invalidates the cache is working.
	Watch TableStatus
}

// PeerCache keeps the answers to lookups and handshakes until the watch reports
// that they are out of date. A hit needs neither the network nor an allocation, so it works
// while the registry is away. It is safe for concurrent use.
type PeerCache struct {
	client  *Client
	options PeerCacheOptions
	table   *Table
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
	// askers are the engines on whose behalf a handshake is cached.
	askers       map[string]bool
	fetches      map[fetchKey]*fetch
	subscription subscription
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

// NewPeerCache starts a watch, which follows only the engines that the cache
// has answers from or for, and returns at once. Close the cache when done.
func (c *Client) NewPeerCache(o PeerCacheOptions) *PeerCache {
	o.MaxEntries, o.MaxBytes = cmp.Or(o.MaxEntries, 16384), cmp.Or(o.MaxBytes, 1<<30)
	// A fetch has to be at least as new as the watch.
	fresh := *c
	fresh.cached = false
	p := &PeerCache{
		client: &fresh, options: o, table: c.unstartedTable(TableOptions{}),
		answers: map[peerKey]*Peer{}, current: map[string]*cachedBoot{}, undropped: map[bootVersion]*cachedBoot{},
		askers: map[string]bool{}, fetches: map[fetchKey]*fetch{},
	}
	p.table.nextWatch, p.table.onConnected, p.table.onEvent = p.nextWatch, p.opened, p.invalidate
	p.table.running.Go(p.table.follow)
	return p
}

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
	if peer := p.answers[key.peerKey]; peer != nil &&
		(key.BootID == "" || strings.EqualFold(key.BootID, peer.Engine.BootID)) &&
		(key.Version == "" || key.Version == peer.Engine.Version) {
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

// The methods below need p.mu.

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

// forgetAskedBy removes the handshakes of an engine whose next boot may have another
// layout. Their peers stay, as the connections to those are still good.
func (p *PeerCache) forgetAskedBy(asker string) {
	delete(p.askers, asker)
	for key, peer := range p.answers {
		if b := peer.boot; key.asker() == asker {
			delete(p.answers, key)
			b.answers, b.bytes = slices.DeleteFunc(b.answers, func(other *Peer) bool { return other == peer }), b.bytes-peer.bytes
			p.stats.Entries--
			p.stats.Bytes -= peer.bytes
		}
	}
}

// retire stops handing b out.
func (p *PeerCache) retire(b *cachedBoot, reason string) {
	for _, peer := range b.answers {
		if p.answers[peer.key] == peer {
			delete(p.answers, peer.key)
		}
	}
	close(b.retired)
	p.stats.Entries -= len(b.answers)
	p.stats.Bytes -= b.bytes
	p.recency.Remove(b.recency)
	delete(p.current, b.summary.Name)
	b.answers, b.bytes, b.recency, b.reason = nil, 0, nil, reason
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
