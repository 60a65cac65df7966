package client

import (
	"context"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// invalidate retires the boots that an event ends or changes. A fetch can be newer
// than the watch, so where it is unknown which of the two is, the registry is asked.
func (p *PeerCache) invalidate(ctx context.Context, e Event, changes []engine.Summary) {
	// The boots to ask about. Those marked true are retired if the registry cannot be reached.
	toVerify := map[*cachedBoot]bool{}

	p.mu.Lock()
	for i := range e.Engines { // A snapshot also lists down boots that the table never had, which are in no change.
		p.markChanged(e.Engines[i].Name, false)
	}
	for i := range changes {
		s := &changes[i]
		p.markChanged(s.Name, s.EndedForGood())
		if s.State == engine.Down && p.askers[s.Name] {
			p.forgetAskedBy(s.Name)
		}
		switch b := p.current[s.Name]; {
		case b == nil:
		case b.matches(s):
			b.confirmed = true
		case b.confirmed, s.BootID == b.summary.BootID && s.EndedForGood(),
			s.BootID != b.summary.BootID && s.Generation > b.summary.Generation:
			p.retire(b, b.dropReason(s))
		case s.BootID == b.summary.BootID:
			toVerify[b] = true
		}
	}
	// A boot that came and went while the watch was away is in no change.
	if e.Type != engine.EventEngine {
		for name, b := range p.current {
			if b.confirmed || toVerify[b] || e.Type == engine.EventDown && e.Engine.Name != name {
				continue
			}
			b.confirmed = b.matches(p.table.known(name))
			if !b.confirmed {
				toVerify[b] = false
			}
		}
	}
	p.mu.Unlock()

	reachable := true
	for b, contradicted := range toVerify {
		if reachable || contradicted {
			reachable = p.verify(ctx, b, contradicted, reachable)
		}
	}
}

// verify retires b if the registry has another boot or version, and reports whether it answered.
func (p *PeerCache) verify(ctx context.Context, b *cachedBoot, contradicted, reachable bool) bool {
	p.mu.Lock()
	cached := b.summary
	p.mu.Unlock()

	var now *engine.Summary
	var freshness Freshness
	if reachable {
		req := p.client.readEngine(cached.Name, "", nil)
		req.timeout = 2 * readHedgeDelay
		var err error
		now, freshness, err = decode[engine.Summary](p.client.do(ctx, req))
		reachable = !freshness.Stale && (err == nil || engine.CodeOf(err) == engine.CodeNotFound)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case b.recency == nil, ctx.Err() != nil:
	case !reachable:
		if contradicted {
			p.retire(b, b.dropReason(p.table.known(cached.Name)))
		}
	case b.matches(now), !freshness.Settled && fleet.MayBeDataLoss(cached, now):
	default:
		p.markChanged(cached.Name, false)
		p.retire(b, b.dropReason(now))
	}
	return reachable
}
