// Package plan decides whether two engines can pair, which of their workers
// talk to each other, and what a router must put in the two legs of a request.
// Its functions are pure: they do no I/O and keep no state.
package plan

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// Action says what travels over a link. "notify" moves nothing, but the producer worker must still be told.
type Action string

// The actions.
const (
	// ActionTransfer moves KV from the producer worker to the consumer worker.
	ActionTransfer Action = "transfer"
	// ActionNotify moves nothing, but the producer worker must still be told.
	ActionNotify Action = "notify"
)

// maxLinks bounds a plan: two engines of 4,096 workers can have 16 million links.
const maxLinks = 1 << 16

// Plan says whether two engines can pair, and how.
type Plan struct {
	// Verdict says whether the engines pair. Only "fails" refuses a pair.
	Verdict Outcome `json:"verdict"`
	// Compatible says that the links are known. They never are for a pair that fails, and may not be for a doubtful one.
	Compatible bool `json:"compatible"`
	// Reasons say why the links are not known: the failures, or else the doubts that leave them unknown.
	Reasons []engine.Mismatch `json:"reasons"`
	// Doubts are the differences that may break a transfer.
	Doubts []engine.Mismatch `json:"doubts"`
	// Unchecked names the fields, such as kv.block_size, that the connector's
	// rules need and a side did not give. They may still be wrong when Compatible is true.
	Unchecked []string `json:"unchecked"`
	// Links join one DP rank of each side, whose DP ranks they leave 0. They
	// are in rank order, by consumer and then by producer.
	Links []Link `json:"links"`
	// Truncated says that Links holds only the first 65,536. A handshake is never cut.
	Truncated bool `json:"truncated,omitzero"`
}

// Link joins a producer worker and a consumer worker. A producer worker waits
// for as many completions as it has links.
type Link struct {
	Producer engine.Rank `json:"producer"`
	Consumer engine.Rank `json:"consumer"`
	Action   Action      `json:"action"`
	// Layers is the half-open range that both workers hold. It is [0, 0] when
	// neither spec gives a layer count, which means all that they share, and on
	// a notification between stages that share none.
	Layers [2]int `json:"layers" schema:"Layers"`
	// PerRequest marks the links to replicas of which the connector picks one
	// for each request. One of them stands for all as the transfer.
	PerRequest bool `json:"per_request,omitzero"`
	// Candidates, on that transfer, lists all those replicas, its own included.
	Candidates []engine.Rank `json:"candidates,omitempty"`
}

// New returns the plan for two specs.
func New(producer, consumer *engine.Spec) Plan {
	p := judge(producer, consumer)
	return p.plan(p.unchecked())
}

// MostLinks bounds the links of two specs' plan, without working it out.
func MostLinks(producer, consumer *engine.Spec) int {
	p, c := producer.Parallel.WithDefaults(), consumer.Parallel.WithDefaults()
	return min(p.Size()/p.DP*(c.Size()/c.DP), maxLinks)
}

// Between is New for two running engines, whose engine ids and addresses it compares too.
func Between(producer, consumer *engine.Summary) Plan {
	p := judge(&producer.Spec, &consumer.Spec)
	unchecked := p.unchecked()
	p.checkEngineIDs(producer, consumer)
	p.checkLoopback(producer, consumer)
	return p.plan(unchecked)
}

func (p *pair) plan(unchecked []string) Plan {
	v := p.verdict(unchecked)
	plan := Plan{Verdict: v.Outcome(), Reasons: p.reasons(), Doubts: v.Doubts, Unchecked: v.Unchecked, Links: []Link{}}
	plan.Compatible = len(plan.Reasons) == 0
	if !plan.Compatible {
		return plan
	}
	t := p.topology()
	for i := range p.c.PP * p.c.TP {
		rank := engine.Rank{PP: i / p.c.TP, TP: i % p.c.TP}
		peers := t.producersOf(rank)
		if i == 0 { // The other ranks have about as many.
			plan.Links = slices.Grow(plan.Links, min(len(peers)*p.c.PP*p.c.TP, maxLinks))
		}
		for _, peer := range peers {
			if len(plan.Links) == maxLinks {
				plan.Truncated = true
				return plan
			}
			plan.Links = append(plan.Links, Link{
				Producer: peer.Rank, Consumer: rank, Action: peer.Action, Layers: peer.Layers,
				PerRequest: peer.PerRequest, Candidates: peer.Candidates,
			})
		}
	}
	return plan
}

// Side is one end of a transfer.
type Side string

// The sides.
const (
	Producer Side = "producer"
	Consumer Side = "consumer"
)

// Duty is a link as one of its ends sees it.
type Duty struct {
	Action Action `json:"action"`
	Layers [2]int `json:"layers" schema:"Layers"`
	// Links is the number of links that the peer worker has in the whole plan.
	Links int `json:"links"`
	// PerRequest marks a replica that the connector may pick for a request.
	PerRequest bool `json:"per_request,omitzero"`
	// Candidates lists all those replicas, on the duty that stands for them as the transfer.
	Candidates []engine.Rank `json:"candidates,omitempty"`
}

// Peer is a worker of the other engine, and what to do with it.
type Peer struct {
	Rank engine.Rank `json:"rank"`
	Duty
}

// Share returns one worker's part of the plan: its peers in rank order, with
// their DP ranks left 0. It is empty for a producer rank that does not publish.
// Its cost follows the size of the answer and of any pp_layers, not that of the
// engines. It reads neither the endpoint, the labels nor the bootstrap server.
//
// The error is an *engine.Error: CodeInvalid for a rank outside the asker's
// layout, or CodeIncompatible with the reasons why the links are not known.
func Share(producer, consumer *engine.Spec, asker Side, rank engine.Rank) ([]Peer, error) {
	p := judge(producer, consumer)
	layout := p.c
	switch asker {
	case Consumer:
	case Producer:
		layout = p.p
	default:
		return nil, engine.Errorf(engine.CodeInvalid, "the asker is %q: want %q or %q", asker, Producer, Consumer)
	}
	if !layout.Contains(rank) {
		return nil, engine.Errorf(engine.CodeInvalid, "rank %s is outside the %s's layout of dp %d x pp %d x tp %d x pcp %d",
			rank, asker, layout.DP, layout.PP, layout.TP, layout.PCP)
	}
	if len(p.reasons()) > 0 {
		return nil, p.incompatible()
	}
	if asker == Consumer {
		return p.topology().producersOf(rank), nil
	}
	if rank.PCP >= producer.Publishers() {
		return []Peer{}, nil
	}
	return p.topology().consumersOf(rank), nil
}
