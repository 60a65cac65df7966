package registry

import (
	"context"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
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
func (r *Registry) Handshake(ctx context.Context, namespace string, h Handshake, o LookupOptions) (Workers, Freshness, error) {
	return r.resolver.resolve(ctx, o, func(s *view.EtcdState) (_ selection, waitOn topic, err error) {
		at := store.Ref{Namespace: namespace, Name: h.Peer}
		if h.PeerEngineID != "" {
			at.Name, err = nameOfEngineID(s, at, h.PeerEngineID)
			if engine.CodeOf(err) == engine.CodeNotFound {
				waitOn = topic{namespace: namespace, engineID: h.PeerEngineID}
			}
			if err != nil {
				return selection{}, waitOn, err
			}
		}
		peer, waitOn, err := o.find(s, at)
		if err != nil {
			return selection{}, waitOn, err
		}
		// Only the asker's spec matters, so one that has lost its lease may still ask.
		self := store.Ref{Namespace: namespace, Name: h.Asker}
		asker := s.Boot(self)
		if asker == nil {
			return selection{}, topic{namespace: namespace, name: h.Asker}, unknown(self)
		}
		if asker.Summary.Provisional {
			return selection{}, topic{namespace: namespace, name: h.Asker}, incomplete(asker)
		}
		key := cache.Key{Group: peer.CacheGroup, Rank: h.Rank, Side: h.Side, Suffix: o.Suffix}
		key.Rank.DP, err = h.peerDP(peer)
		if err != nil {
			return selection{}, topic{}, err
		}
		return selection{boot: peer, asker: asker, key: key}, waitOn, nil
	})
}

// nameOfEngineID returns the name whose current boot has an engine id. at.Name,
// if given, is the only name considered.
func nameOfEngineID(s *view.EtcdState, at store.Ref, id string) (string, error) {
	var live, ended, former *view.Boot
	if n := s.Namespaces[at.Namespace]; n != nil {
		for _, e := range n.WithEngineID(id) {
			switch b := e.Boot; {
			case at.Name != "" && e.Name != at.Name:
			case !view.HasSorted(b.EngineIDs, id) && !view.HasSorted(b.Record.Boot.EngineIDs, id):
				former = b
			case b.Summary.State == engine.Down:
				if ended == nil || b.Summary.Generation > ended.Summary.Generation {
					ended = b
				}
			case live != nil:
				return "", engine.Errorf(engine.CodeInvalid,
					"peer_engine_id is %q, which both %s and %s use: give the peer's name as well, and give each engine its own id",
					id, live.Summary.Name, e.Name)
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
		for _, past := range former.Record.Past {
			if view.HasSorted(past.EngineIDs, id) {
				return "", superseded(former, past.BootID)
			}
		}
	}
	return "", uncertain{engine.Errorf(engine.CodeNotFound,
		"no engine in namespace %s has the engine id %q: check that the peer has registered, and under which name", at.Namespace, id)}
}

// peerDP picks the peer's DP rank. It never falls back on the asker's own.
func (h *Handshake) peerDP(peer *view.Boot) (int, error) {
	field, name, size := "producer_dp", peer.Summary.Name, peer.Summary.Parallel.DP
	if h.Side == plan.Producer {
		field = "consumer_dp"
	}
	if h.PeerDP >= size {
		return 0, engine.Errorf(engine.CodeInvalid, "%s is %d: want 0 to %d, as %s has %d DP ranks", field, h.PeerDP, size-1, name, size)
	}
	if size == 1 {
		return 0, nil
	}
	switch dp, named := peer.DPRankOf(h.PeerEngineID); {
	case named && h.PeerDP != Any && h.PeerDP != dp:
		return 0, engine.Errorf(engine.CodeInvalid, "%s is %d, but peer_engine_id %q is DP rank %d of %s: leave one out",
			field, h.PeerDP, h.PeerEngineID, dp, name)
	case named:
		return dp, nil
	case h.PeerDP == Any:
		return 0, engine.Errorf(engine.CodeInvalid, "%s is required, as %s has %d DP ranks: give the one that serves this request",
			field, name, size)
	default:
		return h.PeerDP, nil
	}
}

// peers returns the workers that a handshake's asker talks to, and its duty to each.
func (s selection) peers() ([]*store.WorkerMeta, []plan.Peer, error) {
	producer, consumer := &s.boot.Summary.Spec, &s.asker.Summary.Spec
	if s.key.Side == plan.Producer {
		producer, consumer = consumer, producer
	}
	rank := s.key.Rank
	rank.DP = 0
	peers, err := plan.Share(producer, consumer, s.key.Side, rank)
	if err != nil {
		return nil, nil, err
	}
	workers := make([]*store.WorkerMeta, len(peers))
	for i, peer := range peers {
		peer.Rank.DP = s.key.Rank.DP
		workers[i] = s.boot.Worker(peer.Rank)
		if workers[i] == nil {
			refused := engine.Errorf(engine.CodeIncomplete, "the plan needs rank %v of %s, which has not registered",
				peer.Rank, s.boot.Summary.Name)
			refused.Missing = []engine.Rank{peer.Rank}
			return nil, nil, refused
		}
	}
	return workers, peers, nil
}
