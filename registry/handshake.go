package registry

import (
	"context"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Handshake is one worker's question: whom do I talk to?
type Handshake struct {
	// Side is the asker's.
	Side  plan.Side
	Asker string
	// Rank is the asker's. Its DP rank plays no part.
	Rank engine.Rank
	// Peer, PeerEngineID or both name the other engine.
	Peer, PeerEngineID string
	// PeerDP may be Any if the peer has one DP rank, or the engine id names one.
	PeerDP int
}

// Handshake returns the asker's share of the plan with the peers' data. It
// refuses as Lookup does, and with CodeIncompatible.
func (r *Registry) Handshake(ctx context.Context, namespace string, h Handshake, terms Terms) (Reply, error) {
	return r.resolve(ctx, terms, func(v *view) (target, topic, error) {
		at, dp := ref{namespace, h.Peer}, h.PeerDP
		if h.PeerEngineID != "" {
			var err error
			if at.name, err = v.owner(at, h.PeerEngineID); err != nil {
				return target{}, topicIf(engine.CodeOf(err) == engine.CodeNotFound, topic{ref{namespace: namespace}, h.PeerEngineID}), err
			}
		}
		peer := v.boot(at)
		if waitable, err := terms.check(at, peer); err != nil {
			return target{}, topicIf(waitable, topic{ref: at}), err
		}
		// Only the asker's spec matters, so one that has lost its lease may still ask.
		self := ref{namespace, h.Asker}
		asker := v.boot(self)
		if asker == nil {
			return target{}, topic{ref: self}, unknown(self)
		}
		dp, err := h.peerDP(peer, dp)
		if err != nil {
			return target{}, topic{}, err
		}
		rank := h.Rank
		rank.DP = dp
		return target{boot: peer, asker: asker, key: cacheKey{shelf: peer.shelf, rank: rank, side: h.Side, asker: asker.shape}}, topic{ref: at}, nil
	})
}

// owner returns the name whose current boot has an engine id. at.name, if
// given, is the only name considered.
func (v *view) owner(at ref, id string) (string, error) {
	var live, ended, former *Boot
	if s := v.spaces[at.namespace]; s != nil {
		for _, e := range s.engineIDs[id] {
			switch b := e.boot; {
			case at.name != "" && e.name != at.name:
			case !hasSorted(b.engineIDs, id) && !hasSorted(b.record.Boot.EngineIDs, id):
				former = b
			case b.Summary.State == engine.Down:
				if ended == nil || b.Summary.Generation > ended.Summary.Generation {
					ended = b
				}
			case live != nil:
				return "", engine.Errorf(engine.CodeInvalid, "peer_engine_id is %q, which both %s and %s use: give the peer's name as well, and give each engine its own id", id, live.Summary.Name, e.name)
			default:
				live = b
			}
		}
	}
	switch {
	case live != nil:
		return live.Summary.Name, nil
	case ended != nil:
		return ended.Summary.Name, nil
	case former != nil:
		for _, past := range former.record.Past {
			if hasSorted(past.EngineIDs, id) {
				return "", superseded(former, past.BootID)
			}
		}
	}
	return "", notHeld{engine.Errorf(engine.CodeNotFound, "no engine in namespace %s has the engine id %q: check that the peer has registered, and under which name", at.namespace, id)}
}

// peerDP picks the peer's DP rank. It never falls back on the asker's own.
func (h *Handshake) peerDP(peer *Boot, dp int) (int, error) {
	field, size := "producer_dp", peer.Summary.Parallel.DP
	if h.Side == plan.Producer {
		field = "consumer_dp"
	}
	if dp >= size {
		return 0, engine.Errorf(engine.CodeInvalid, "%s is %d: want 0 to %d, as %s has %d DP ranks", field, dp, size-1, peer.Summary.Name, size)
	}
	if size == 1 {
		return 0, nil
	}
	if first, last := peer.dpRanksOf(h.PeerEngineID); first == last && first != Any {
		if dp != Any && dp != first {
			return 0, engine.Errorf(engine.CodeInvalid, "%s is %d, but peer_engine_id %q is DP rank %d of %s: leave one out", field, dp, h.PeerEngineID, first, peer.Summary.Name)
		}
		return first, nil
	}
	if dp == Any {
		return 0, engine.Errorf(engine.CodeInvalid, "%s is required, as %s has %d DP ranks: give the one that serves this request", field, peer.Summary.Name, size)
	}
	return dp, nil
}

// dpRanksOf returns the lowest and the highest DP rank that has an engine id, or Any twice.
func (b *Boot) dpRanksOf(id string) (first, last int) {
	if span, ok := b.dpSpans()[id]; ok {
		return span[0], span[1]
	}
	return Any, Any
}

func spansOf(members []*member) map[string][2]int {
	spans := map[string][2]int{}
	for _, m := range members {
		span, seen := spans[m.EngineID]
		if span[1] = m.Rank.DP; !seen {
			span[0] = m.Rank.DP
		}
		spans[m.EngineID] = span
	}
	delete(spans, "")
	return spans
}

func (t target) share() ([]*member, []plan.Peer, error) {
	producer, consumer := &t.boot.Summary.Spec, &t.asker.Summary.Spec
	if t.key.side == plan.Producer {
		producer, consumer = consumer, producer
	}
	rank := t.key.rank
	dp := rank.DP
	rank.DP = 0
	peers, err := plan.Share(producer, consumer, t.key.side, rank)
	if err != nil {
		return nil, nil, err
	}
	members := make([]*member, len(peers))
	for i, peer := range peers {
		peer.Rank.DP = dp
		if members[i] = t.boot.member(peer.Rank); members[i] == nil {
			refused := engine.Errorf(engine.CodeIncomplete, "the plan needs rank %v of %s, which has not registered", peer.Rank, t.boot.Summary.Name)
			refused.Missing = []engine.Rank{peer.Rank}
			return nil, nil, refused
		}
	}
	return members, peers, nil
}
