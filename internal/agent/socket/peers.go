package socket

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// cacheBytes bounds the peers that the agent keeps. Each rank caches its own share, so these only save fetches.
const cacheBytes = 64 << 20

// peers answers all ranks from one cache, whose table is the node's one watch.
type peers struct {
	client  *client.Client
	changed signal
	own     atomic.Pointer[ownEngine]
	dials   *dials

	mu sync.Mutex
	// started is nil until a rank asks.
	started   *client.PeerCache
	stopDials func()
	streams   map[stream]struct{}
}

func newPeers(c *client.Client, changed signal, dialInterval time.Duration) *peers {
	d := &dials{changed: changed, interval: dialInterval, links: map[linkKey]*link{}}
	return &peers{client: c, changed: changed, dials: d, streams: map[stream]struct{}{}}
}

func (p *peers) cache() *client.PeerCache {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.started == nil {
		table := &client.TableOptions{OnChange: p.relayChange, OnStatus: p.relayStatus}
		p.started = p.client.NewPeerCache(client.PeerCacheOptions{MaxBytes: cacheBytes, Table: table})
		var dialling sync.WaitGroup
		ctx, cancel := context.WithCancel(context.Background())
		dialling.Go(func() { p.dials.run(ctx, p.started.Table()) })
		p.stopDials = func() { cancel(); dialling.Wait() }
	}
	return p.started
}

// close must come after the last request.
func (p *peers) close() {
	if p.started != nil {
		p.stopDials()
		p.started.Close()
	}
}

// list finds the engines of a key that the table does not show.
func (p *peers) list(w http.ResponseWriter, r *http.Request) error {
	q := r.URL.Query()
	list, _, err := p.client.List(r.Context(),
		client.ListQuery{State: engine.State(q.Get("state")), EngineID: q.Get("engine_id"), Address: q.Get("address")})
	if err != nil {
		return err
	}
	return reply(w, list)
}

// lookup gives all of an engine's workers, with a lean summary.
func (p *peers) lookup(w http.ResponseWriter, r *http.Request) error {
	q := query{Values: r.URL.Query()}
	peer, err := p.cache().Lookup(r.Context(), client.LookupQuery{Name: r.PathValue("name"), Lean: true, Conditions: q.pins()})
	if err != nil {
		return err
	}
	defer peer.Release()
	return reply(w, client.Handshake{Engine: peer.Engine, Workers: peer.Workers})
}

// handshake cuts a rank's share out of the peer's whole DP rank, which is fetched once for all ranks.
func (p *peers) handshake(w http.ResponseWriter, r *http.Request) error {
	q := query{Values: r.URL.Query()}
	side, peerSide := plan.Consumer, plan.Producer
	if q.Get("for") == string(plan.Producer) {
		side, peerSide = peerSide, side
	}
	dpParam := string(peerSide) + "_dp"
	h := client.HandshakeQuery{
		Producer: q.Get("producer"), Consumer: q.Get("consumer"), ForProducer: side == plan.Producer, PeerEngineID: q.Get("peer_engine_id"),
		PP: q.number("pp"), TP: q.number("tp"), PCP: q.number("pcp"), PeerDP: q.axis(dpParam), Lean: true, Conditions: q.pins(),
	}
	if q.err != nil {
		return q.err
	}
	asker, known := p.cache().Table().Last(q.Get(string(side)))
	if !known || asker.Provisional || h.PeerEngineID != "" || !q.Has(dpParam) { // Only the registry can tell.
		answer, _, err := p.client.Handshake(r.Context(), h)
		if err != nil {
			return err
		}
		return reply(w, answer)
	}
	wanted := client.LookupQuery{Name: q.Get(string(peerSide)), DP: h.PeerDP, Lean: true, Conditions: h.Conditions}
	if shown, _ := p.cache().Table().Get(wanted.Name); shown.Parallel.DP == 1 {
		wanted.DP = client.Axis{} // It is then the same entry as that of lookup.
	}
	peer, err := p.cache().Lookup(r.Context(), wanted)
	if err != nil {
		return err
	}
	defer peer.Release()
	workers, err := share(peer, q.number(dpParam), &asker.Spec, side, engine.Rank{PP: h.PP, TP: h.TP, PCP: h.PCP})
	if err != nil {
		return err
	}
	p.dials.add(asker.Name, &peer.Engine, workers)
	return reply(w, client.Handshake{Engine: peer.Engine, Workers: workers})
}

// share returns the workers of one DP rank of the peer that the asker's rank talks to, with its duties.
func share(peer *client.Peer, dp int, asker *engine.Spec, side plan.Side, rank engine.Rank) ([]client.PeerWorker, error) {
	producer, consumer := &peer.Engine.Spec, asker
	if side == plan.Producer {
		producer, consumer = consumer, producer
	}
	links, err := plan.Share(producer, consumer, side, rank)
	if err != nil {
		return nil, err
	}
	workers := make([]client.PeerWorker, len(links))
	for i, link := range links {
		link.Rank.DP = dp
		at := slices.IndexFunc(peer.Workers, func(w client.PeerWorker) bool { return w.Rank == link.Rank })
		if at < 0 {
			return nil, engine.Errorf(engine.CodeIncomplete, "the plan needs rank %v of %s, which has not registered", link.Rank, peer.Engine.Name)
		}
		workers[i] = client.PeerWorker{Worker: peer.Workers[at].Worker, Duty: link.Duty}
	}
	return workers, nil
}
