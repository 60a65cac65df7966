package client

import (
	"context"
	"errors"

	"github.com/kvregistry/kvregistry/engine"
)

// fetchAttempts bounds the fetches of a peer that changes during each of them.
const fetchAttempts = 5

var errOutdated = errors.New("the answer may be out of date")

type fetchKey struct {
	peerKey
	Conditions
}

// fetch is one request that all callers with the same query share.
type fetch struct {
	key     fetchKey
	cancel  context.CancelFunc
	waiters int
	// changed has the names whose entry changed since the request was sent,
	// and is true for those whose boot ended.
	changed map[string]bool
	done    chan struct{}
	peer    *Peer
	err     error
}

// join adds a waiter to the fetch of key, and starts one if there is none. It needs p.mu.
func (p *PeerCache) join(key fetchKey) *fetch {
	f := p.fetches[key]
	if f == nil {
		ctx, cancel := context.WithCancel(p.table.ctx)
		f = &fetch{key: key, cancel: cancel, changed: map[string]bool{}, done: make(chan struct{})}
		p.fetches[key] = f
		p.running.Go(func() { p.run(ctx, f) })
	}
	f.waiters++
	return f
}

func (p *PeerCache) await(ctx context.Context, f *fetch) (*Peer, error) {
	select {
	case <-f.done:
		return f.peer, f.err
	case <-ctx.Done():
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if f.peer != nil {
		p.release(f.peer.boot)
		return nil, ctx.Err()
	}
	f.waiters--
	if f.waiters == 0 && p.fetches[f.key] == f {
		delete(p.fetches, f.key)
		f.cancel()
	}
	return nil, ctx.Err()
}

func (p *PeerCache) run(ctx context.Context, f *fetch) {
	defer close(f.done)
	defer f.cancel()
	for attempt := 1; ; attempt++ {
		req := p.request(f.key)
		p.mu.Lock()
		req.watch = p.subscription.watchID()
		p.mu.Unlock()
		r := p.client.do(ctx, req)
		answer, _, err := decode[Handshake](r)

		p.mu.Lock()
		if err == nil {
			p.awaitDrop(ctx, bootVersionOf(&answer.Engine))
			err = p.cacheAnswer(ctx, f, answer, r)
		}
		if errors.Is(err, errOutdated) && attempt < fetchAttempts {
			clear(f.changed)
			p.mu.Unlock()
			continue
		}
		switch {
		case err != nil && p.table.ctx.Err() != nil:
			err = ErrClosed
		case errors.Is(err, errOutdated):
			err = engine.Errorf(engine.CodeUnavailable, "the registry's answer for %q disagreed with its watch %d times; try again", answer.Engine.Name, attempt)
		}
		f.err = err
		if p.fetches[f.key] == f {
			delete(p.fetches, f.key)
		}
		p.mu.Unlock()
		return
	}
}

func (p *PeerCache) request(key fetchKey) request {
	if key.handshake == (HandshakeQuery{}) {
		key.lookup.Conditions = key.Conditions
		return p.client.lookup(key.lookup)
	}
	key.handshake.Conditions = key.Conditions
	return p.client.handshake(key.handshake)
}

// awaitDrop lets a callback for the same boot and version finish first, or it would tear
// down what the new holder is about to set up. It unlocks p.mu meanwhile.
func (p *PeerCache) awaitDrop(ctx context.Context, id bootVersion) {
	for ctx.Err() == nil {
		b := p.undropped[id]
		if b == nil || b.dropped == nil {
			return
		}
		p.mu.Unlock()
		select {
		case <-b.dropped:
		case <-ctx.Done():
		}
		p.mu.Lock()
	}
}

// cacheAnswer caches the answer and holds it for every waiter. It needs p.mu.
func (p *PeerCache) cacheAnswer(ctx context.Context, f *fetch, answer *Handshake, r reply) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	s := &answer.Engine
	watched, b := p.table.known(s.Name), p.current[s.Name]
	var cached *engine.Summary
	if b != nil {
		cached = b.summary
	}
	_, changed := f.changed[s.Name]
	// A stale replica may be behind the watch's, which has not been asked about this engine.
	unchecked := r.Stale && !p.subscription.names[s.Name] && p.subscription.names != nil && p.table.Status().Settled
	if unchecked || f.changed[f.key.asker()] || mayBeOutdated(s, watched, changed, r.Freshness) || mayBeOutdated(s, cached, changed, r.Freshness) {
		return errOutdated
	}
	if b != nil && !b.matches(s) {
		p.retire(b, b.dropReason(s))
		b = nil
	}
	if b == nil {
		b = p.install(s, canLookUp(watched, s))
	}
	peer := p.answers[f.key.peerKey]
	if peer == nil || peer.boot != b {
		peer = p.store(b, f.key.peerKey, answer, int64(len(r.body)))
	}
	p.subscribe(r.watchedBy, s.Name, f.key.asker())
	f.peer = peer
	b.holders += f.waiters
	p.recency.MoveToFront(b.recency)
	p.evictOverflow()
	return nil
}

// mayBeOutdated reports whether what the cache knows may be newer than the answer.
// A fresh answer is newer than all that was known before it was asked for.
func mayBeOutdated(answer, known *engine.Summary, changed bool, f Freshness) bool {
	switch {
	case known == nil, canLookUp(known, answer):
		return false
	case known.BootID != answer.BootID:
		return known.Generation >= answer.Generation && (changed || !f.Settled)
	default:
		return changed || f.Stale || known.EndedForGood() && !f.Settled
	}
}

// install makes s the name's current boot. A boot that returns while it is
// still held keeps its holders, and is not dropped.
func (p *PeerCache) install(s *engine.Summary, confirmed bool) *cachedBoot {
	b := p.undropped[bootVersionOf(s)]
	if b == nil {
		b = &cachedBoot{workers: map[engine.Rank]*engine.Worker{}}
		p.undropped[bootVersionOf(s)] = b
	}
	b.summary, b.confirmed, b.recency, b.retired = s, confirmed, p.recency.PushFront(b), make(chan struct{})
	p.current[s.Name] = b
	p.markChanged(s.Name, false)
	return b
}

func (p *PeerCache) store(b *cachedBoot, key peerKey, answer *Handshake, bytes int64) *Peer {
	peer := &Peer{Engine: answer.Engine, Workers: answer.Workers, cache: p, boot: b, key: key, bytes: bytes, done: b.retired}
	for i := range peer.Workers {
		b.workers[peer.Workers[i].Rank] = &peer.Workers[i].Worker
	}
	b.summary, b.answers = &answer.Engine, append(b.answers, peer)
	b.bytes += bytes
	p.stats.Entries++
	p.stats.Bytes += bytes
	p.answers[key] = peer
	if asker := key.asker(); asker != "" {
		p.askers[asker] = true
	}
	return peer
}

// markChanged tells the fetches in flight that their answer for name may be out of date.
func (p *PeerCache) markChanged(name string, ended bool) {
	for _, f := range p.fetches {
		f.changed[name] = f.changed[name] || ended
	}
}
