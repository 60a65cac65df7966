package client

import (
	"context"
	"maps"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// invalidate retires what an event ends. Fetches can run ahead of the watch, so
// where the order of the two is unknown, the registry is asked.
func (p *PeerCache) invalidate(ctx context.Context, e Event, changes []engine.Summary) {
	// The value says that the memory is to go unless the registry vouches for it.
	unsure := map[*memory]bool{}

	p.mu.Lock()
	for i := range e.Engines { // A snapshot also has the boots that ended unseen.
		p.touch(e.Engines[i].Name, false)
	}
	for i := range changes {
		s := &changes[i]
		p.touch(s.Name, s.EndedForGood())
		if s.State == engine.Down && p.askers[s.Name] { // Its next boot may have another layout.
			delete(p.askers, s.Name)
			maps.DeleteFunc(p.answers, func(key peerKey, _ *Peer) bool { return key.asker() == s.Name })
		}
		switch m := p.current[s.Name]; {
		case m == nil:
		case m.matches(s):
			m.confirmed = true
		case m.confirmed, s.BootID == m.summary.BootID && s.EndedForGood(), s.BootID != m.summary.BootID && s.Generation > m.summary.Generation:
			p.retire(m, m.endedBy(s))
		case s.BootID == m.summary.BootID:
			unsure[m] = true
		}
	}
	// A boot that came and went while the watch was away is in no change.
	if e.Type != engine.EventEngine {
		for name, m := range p.current {
			if m.confirmed || unsure[m] || e.Type == engine.EventDown && e.Engine.Name != name {
				continue
			}
			if m.confirmed = m.matches(p.table.known(name)); !m.confirmed {
				unsure[m] = false
			}
		}
	}
	p.mu.Unlock()

	reachable := true
	for m, suspect := range unsure {
		if reachable || suspect {
			reachable = p.verify(ctx, m, suspect, reachable)
		}
	}
}

// verify retires m if the registry has moved on, and reports whether it answered.
func (p *PeerCache) verify(ctx context.Context, m *memory, suspect, reachable bool) bool {
	p.mu.Lock()
	ours := m.summary
	p.mu.Unlock()

	var now *engine.Summary
	var freshness Freshness
	if reachable {
		req := p.client.readEngine(ours.Name, "", nil)
		req.timeout = 2 * readPatience
		var err error
		now, freshness, err = decode[engine.Summary](p.client.do(ctx, req))
		reachable = !freshness.Stale && (err == nil || engine.CodeOf(err) == engine.CodeNotFound)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case m.recency == nil, ctx.Err() != nil:
	case !reachable:
		if suspect {
			p.retire(m, m.endedBy(p.table.known(ours.Name)))
		}
	case m.matches(now), !freshness.Settled && fleet.MayBeDataLoss(ours, now):
	default:
		p.touch(ours.Name, false)
		p.retire(m, m.endedBy(now))
	}
	return reachable
}
