package plan

import (
	"encoding/binary"
	"slices"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
)

// The features that name SGLang's context-parallel modes.
const (
	// featureAllCPRanks is SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER, or a hybrid MLA model.
	featureAllCPRanks = "all_cp_ranks"
	// featureKVSharding is --enable-kv-cache-sharding, on the producer alone.
	featureKVSharding = "kv_sharding"
	// featureLayerSplit is --enable-dsa-cache-layer-split, on the producer alone.
	featureLayerSplit = "layer_split"
)

// maxRoom is the largest integer that both int64 and float64 hold exactly.
const maxRoom = 1<<53 - 1

// sglang is SGLang's disaggregation. Its TP and PCP are the attention TP and CP.
type sglang struct{}

func (sglang) check(p *pair) {
	p.checkEqualBlocks()
	if p.layoutsDiffer() {
		p.fail(KVMismatch, p.layouts(), "sglang needs them equal")
	}
	if p.c.PP > 1 && p.c.PP != p.p.PP {
		p.limit(PPMismatch, p.pp(), "sglang needs the consumer to have 1 or the producer's")
	}
	p.checkSameSplit()

	sharded := slices.Contains(p.producer.Features, featureKVSharding)
	switch {
	case p.p.DCP == 1 && p.c.DCP == 1:
	case p.p.DCP > 1 && p.p.DCP != p.c.DCP:
		p.fail(DCPMismatch, p.dcp(), "sglang needs the producer to have 1 or the consumer's")
	case p.p.DCP > 1 && p.p.TP != p.c.TP:
		p.fail(DCPMismatch, p.tp(), "sglang joins only equal DCP ranks, so with dcp %d they must be equal", p.p.DCP)
	}
	if p.c.DCP > 1 && (!p.mla || p.p.PCP > 1 || sharded) {
		p.limit(DCPMismatch, p.dcp(), "sglang's DCP needs model.mla to be true, and a producer with neither PCP nor %s", featureKVSharding)
	}

	switch {
	case p.p.PCP == 1:
		if p.shardsAlongTP() && p.p.TP != p.c.TP {
			p.limit(TPNotDivisible, p.tp(), "sglang needs them equal with %s", featureKVSharding)
		}
	case slices.Contains(p.producer.Features, featureLayerSplit):
		if p.p.PP > 1 || sharded {
			p.unknown(Unsupported, p.pcp(), "sglang has no known rule for %s with stages or with %s", featureLayerSplit, featureKVSharding)
		}
	case !sharded && p.usesAllCPRanks(p.producer) != p.usesAllCPRanks(p.consumer):
		p.unknown(Unsupported, p.pcp(), "the feature %s must be on both engines or on neither", featureAllCPRanks)
	}
}

// shardsAlongTP reports whether the producer's pages are dealt out over its TP ranks.
func (p *pair) shardsAlongTP() bool {
	applies := p.mla || p.has(Consumer, shardsAnyModel)
	return applies && p.p.PCP == 1 && slices.Contains(p.producer.Features, featureKVSharding)
}

func (p *pair) usesAllCPRanks(s *engine.Spec) bool {
	return p.hybrid && p.mla || slices.Contains(s.Features, featureAllCPRanks)
}

func (sglang) link(p *pair) topology {
	if p.shardsAlongTP() {
		return topology{stages: p.stages(), wiring: unequalShards{shards: p.p.TP, consumerTP: p.c.TP, period: 1}}
	}
	split := slices.Contains(p.producer.Features, featureLayerSplit)
	allSend := split || slices.Contains(p.producer.Features, featureKVSharding) || p.usesAllCPRanks(p.producer)
	t := topology{stages: p.stages(), wiring: everyCPRank{p.byHeads(), p.p.PCP, allSend}}
	if split {
		t.layerOwners = p.p.PCP
	}
	return t
}

// everyCPRank repeats the TP wiring for each of a producer's CP ranks.
type everyCPRank struct {
	heads equalShards
	size  int
	// allSend says that each sends a part of the tokens or layers. Otherwise the first sends it all.
	allSend bool
}

func (w everyCPRank) producers(consumer int) []slot {
	slots := make([]slot, 0, w.fanIn(consumer))
	for _, s := range w.heads.producers(consumer) {
		for cp := range w.size {
			slots = append(slots, slot{s.tp, cp})
		}
	}
	return slots
}

func (w everyCPRank) fanIn(consumer int) int { return w.size * w.heads.fanIn(consumer) }

func (w everyCPRank) consumers(producer slot) span { return w.heads.consumers(slot{tp: producer.tp}) }

func (w everyCPRank) duty(producer slot, consumer int) Duty {
	if producer.pcp > 0 && !w.allSend {
		return Duty{Action: ActionNotify}
	}
	return w.heads.duty(slot{tp: producer.tp}, consumer)
}

func (sglang) route(r *request) error {
	if err := r.needBootstrap(); err != nil {
		return err
	}
	// Older decoders learn the producer's DP rank only from room % dp_size.
	dp, size := uint64(r.Producer.DP), uint64(r.sizes.DP)
	room := int64((1+binary.BigEndian.Uint64(r.random[24:])%((maxRoom-dp)/size))*size + dp)
	r.TransferID, r.Order = strconv.FormatInt(room, 10), Concurrent
	for _, leg := range []*Leg{&r.Producer, &r.Consumer} {
		leg.Body["bootstrap_host"] = r.producer.Bootstrap.Host
		leg.Body["bootstrap_port"] = r.producer.Bootstrap.Port
		leg.Body["bootstrap_room"] = room
		leg.Body["routed_dp_rank"] = leg.DP
	}
	r.Consumer.Body["disagg_prefill_dp_rank"] = r.Producer.DP
	return nil
}
