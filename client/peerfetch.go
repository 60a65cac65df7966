package client

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

var errOutdated = errors.New("the table does not show the answer's boot and version")

type fetchKey struct {
	peerKey
	Conditions
}

// fetch is one miss, which all callers with the same query share.
type fetch struct {
	key     fetchKey
	cancel  context.CancelFunc
	waiters int
	done    chan struct{}
	peer    *Peer
	err     error
}

// fetched is an answer on its way into the cache.
type fetched struct {
	*Handshake
	bytes   int64
	settled bool
	// askerBoot is the asker's boot in the table before the request.
	askerBoot string
}

// join adds a waiter to the fetch of key, and starts one if there is none. It needs p.mu.
func (p *PeerCache) join(key fetchKey) *fetch {
	f := p.fetches[key]
	if f == nil {
		ctx, cancel := context.WithCancel(p.table.ctx)
		f = &fetch{key: key, cancel: cancel, done: make(chan struct{})}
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
	if f.waiters == 0 {
		p.finish(f)
		f.cancel()
	}
	return nil, ctx.Err()
}

// finish lets no more callers join. It needs p.mu.
func (p *PeerCache) finish(f *fetch) {
	if p.fetches[f.key] == f {
		delete(p.fetches, f.key)
	}
}

func (p *PeerCache) run(ctx context.Context, f *fetch) {
	defer close(f.done)
	defer f.cancel()
	err := p.fetch(ctx, f)
	if err != nil && p.table.ctx.Err() != nil {
		err = ErrClosed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	f.err = err
	p.finish(f)
}

// fetch has the table follow the query's engines, and then gets the boot and version that the table shows.
func (p *PeerCache) fetch(ctx context.Context, f *fetch) error {
	t, key, name := p.table, f.key, f.key.peer()
	// The registry words the refusal of a name that is none.
	names := slices.DeleteFunc([]string{name, key.asker()}, func(name string) bool { return engine.CheckName("", name) != nil })
	defer t.Follow(Neighbours{}, names...)()
	// With the watch broken, the request tells best what is wrong.
	if err := t.awaitShown(ctx, Neighbours{}, names); err != nil {
		return err
	}
	waitUntil := time.Now().Add(key.Wait)
	for time.Since(waitUntil) < p.client.timeout {
		shown := t.known(name)
		answer, err := p.ask(ctx, key, shown)
		if err != nil {
			return err
		}
		name = answer.Engine.Name
		defer t.Follow(Neighbours{}, name)() // An engine id has named it only now.
		if err := p.catchUp(ctx, shown, answer); err != nil {
			return err
		}
		if err := p.admit(ctx, f, answer); !errors.Is(err, errOutdated) {
			return err
		}
		key.Wait = max(0, time.Until(waitUntil).Truncate(time.Millisecond))
	}
	return engine.Errorf(engine.CodeUnavailable, "%q has changed during each lookup for %v; try again", name, p.client.timeout)
}

// ask pins the request to what the table shows. If the table has nothing that the caller would take, or
// is behind, the caller's own query gets the registry's refusal, or tells what the table will show next.
func (p *PeerCache) ask(ctx context.Context, key fetchKey, shown *engine.Summary) (fetched, error) {
	if shown != nil && shown.Complete() && key.allows(shown) {
		pinned := key
		pinned.BootID, pinned.Version = shown.BootID, shown.Version
		answer, err := p.request(ctx, pinned)
		if code := engine.CodeOf(err); code != engine.CodeSuperseded && code != engine.CodeVersionChanged && code != engine.CodeDown {
			return answer, err
		}
	}
	return p.request(ctx, key)
}

func (p *PeerCache) request(ctx context.Context, key fetchKey) (fetched, error) {
	askerBoot := p.liveBoot(key.asker())
	var r reply
	if key.handshake != (HandshakeQuery{}) {
		key.handshake.Conditions = key.Conditions
		r = p.client.do(ctx, p.client.handshake(key.handshake))
	} else {
		key.lookup.Conditions = key.Conditions
		r = p.batcher.lookup(ctx, key.lookup)
	}
	answer, freshness, err := decode[Handshake](r)
	return fetched{answer, int64(len(r.body)), freshness.Settled, askerBoot}, err
}

// catchUp waits until the table shows the answer, or something new that may be later than the answer.
func (p *PeerCache) catchUp(ctx context.Context, before *engine.Summary, answer fetched) error {
	t, timeout := p.table, p.client.timeout
	if !answer.settled { // It may be the answer that is behind.
		timeout = min(timeout, readHedgeDelay)
	}
	return t.await(ctx, timeout, func() bool {
		now := t.fleet.Known(answer.Engine.Name)
		mayBeLater := now != nil && now != before && now.Generation >= answer.Engine.Generation
		return !t.lacks(answer.Engine.Name) && (mayBeLater || canLookUp(now, &answer.Engine))
	})
}

// admit caches an answer that the table shows, and holds it for every waiter.
func (p *PeerCache) admit(ctx context.Context, f *fetch, answer fetched) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &answer.Engine
	p.awaitDrop(ctx, bootVersionOf(s))
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if !canLookUp(p.table.known(s.Name), s) || p.liveBoot(f.key.asker()) != answer.askerBoot {
		return errOutdated
	}
	f.peer = p.store(f.key.peerKey, answer)
	f.peer.boot.holders += f.waiters
	p.finish(f)
	p.evictOverflow()
	return nil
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

func (p *PeerCache) liveBoot(name string) string {
	s, _ := p.table.Get(name)
	return s.BootID
}

// allows reports whether the pins fit an engine.
func (c Conditions) allows(s *engine.Summary) bool {
	return (c.BootID == "" || strings.EqualFold(c.BootID, s.BootID)) && (c.Version == "" || c.Version == s.Version)
}
