package client

import (
	"context"
	"errors"

	"github.com/kvregistry/kvregistry/engine"
)

// fetchAttempts bounds the fetches of a peer that changes during each of them.
const fetchAttempts = 5

var errOvertaken = errors.New("the answer may be out of date")

type fetchKey struct {
	peerKey
	Conditions
}

// fetch is one request that all callers with the same query share.
type fetch struct {
	key     fetchKey
	cancel  context.CancelFunc
	waiters int
	// touched has the names that the cache heard of since the request was sent,
	// and is true for those whose boot ended.
	touched map[string]bool
	done    chan struct{}
	peer    *Peer
	err     error
}

// join needs p.mu.
func (p *PeerCache) join(key fetchKey) *fetch {
	f := p.fetches[key]
	if f == nil {
		ctx, cancel := context.WithCancel(p.table.ctx)
		f = &fetch{key: key, cancel: cancel, touched: map[string]bool{}, done: make(chan struct{})}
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
		p.release(f.peer.memory)
	} else if f.waiters--; f.waiters == 0 && p.fetches[f.key] == f {
		delete(p.fetches, f.key)
		f.cancel()
	}
	return nil, ctx.Err()
}

func (p *PeerCache) run(ctx context.Context, f *fetch) {
	defer close(f.done)
	defer f.cancel()
	for attempt := 1; ; attempt++ {
		r := p.client.do(ctx, p.request(f.key))
		answer, _, err := decode[Handshake](r)

		p.mu.Lock()
		if err == nil {
			p.awaitDrop(ctx, identify(&answer.Engine))
			err = p.admit(ctx, f, answer, r)
		}
		if errors.Is(err, errOvertaken) && attempt < fetchAttempts {
			clear(f.touched)
			p.mu.Unlock()
			continue
		}
		switch {
		case err != nil && p.table.ctx.Err() != nil:
			err = ErrClosed
		case errors.Is(err, errOvertaken):
			err = engine.Errorf(engine.CodeUnavailable, "the registry's answer for %q disagreed with its watch %d times; try again", answer.Engine.Name, attempt)
		}
		if f.err = err; p.fetches[f.key] == f {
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

// awaitDrop lets a callback for the same memory finish first, or it would tear
// down what the new holder is about to set up. It unlocks p.mu meanwhile.
func (p *PeerCache) awaitDrop(ctx context.Context, id identity) {
	for m := p.undropped[id]; m != nil && m.dropped != nil && ctx.Err() == nil; m = p.undropped[id] {
		p.mu.Unlock()
		select {
		case <-m.dropped:
		case <-ctx.Done():
		}
		p.mu.Lock()
	}
}

// admit caches the answer and holds it for every waiter. It needs p.mu.
func (p *PeerCache) admit(ctx context.Context, f *fetch, answer *Handshake, r reply) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	s := &answer.Engine
	watched, m := p.table.known(s.Name), p.current[s.Name]
	var cached *engine.Summary
	if m != nil {
		cached = m.summary
	}
	_, touched := f.touched[s.Name]
	if f.touched[f.key.asker()] || overtaken(s, watched, touched, r.Freshness) || overtaken(s, cached, touched, r.Freshness) {
		return errOvertaken
	}
	if m != nil && !m.matches(s) {
		p.retire(m, m.endedBy(s))
		m = nil
	}
	if m == nil {
		m = p.install(s, resolves(watched, s))
	}
	peer := p.answers[f.key.peerKey]
	if peer == nil || peer.memory != m {
		peer = p.store(m, f.key.peerKey, answer, int64(len(r.body)))
	}
	f.peer = peer
	m.holders += f.waiters
	p.recency.MoveToFront(m.recency)
	p.shrink()
	return nil
}

// overtaken reports whether what the cache knows may be newer than the answer.
// A fresh answer is newer than all that was known before it was asked for.
func overtaken(answer, known *engine.Summary, touched bool, f Freshness) bool {
	switch {
	case known == nil, resolves(known, answer):
		return false
	case known.BootID != answer.BootID:
		return known.Generation >= answer.Generation && (touched || !f.Settled)
	default:
		return touched || f.Stale || known.EndedForGood() && !f.Settled
	}
}

// install makes s the name's current memory. A boot that returns while it is
// still held keeps its holders, and is not dropped.
func (p *PeerCache) install(s *engine.Summary, confirmed bool) *memory {
	m := p.undropped[identify(s)]
	if m == nil {
		m = &memory{workers: map[engine.Rank]*engine.Worker{}}
		p.undropped[identify(s)] = m
	}
	m.summary, m.confirmed, m.recency = s, confirmed, p.recency.PushFront(m)
	p.current[s.Name] = m
	p.touch(s.Name, false)
	return m
}

func (p *PeerCache) store(m *memory, key peerKey, answer *Handshake, bytes int64) *Peer {
	peer := &Peer{Engine: answer.Engine, Workers: answer.Workers, cache: p, memory: m, key: key, done: make(chan struct{})}
	for i := range peer.Workers {
		m.workers[peer.Workers[i].Rank] = &peer.Workers[i].Worker
	}
	m.summary, m.answers = &answer.Engine, append(m.answers, peer)
	m.bytes += bytes
	p.stats.Entries++
	p.stats.Bytes += bytes
	p.answers[key] = peer
	if asker := key.asker(); asker != "" {
		p.askers[asker] = true
	}
	return peer
}

func (p *PeerCache) touch(name string, ended bool) {
	for _, f := range p.fetches {
		f.touched[name] = f.touched[name] || ended
	}
}
