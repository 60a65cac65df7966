package plan

import "github.com/kvregistry/kvregistry/engine"

// ascend is vllm-ascend's MooncakeConnectorV1, in which the consumer reads.
type ascend struct{}

func (p *pair) usesAscend() bool {
	return p.name == engine.Ascend || p.name == engine.AscendLayerwise || p.name == engine.AscendHybrid
}

func (ascend) check(p *pair) {
	w := p.byReplicas()
	p.checkAscendGrids(w)
	if p.onlyConsumerHasDCP() && !p.mla {
		p.limit(DCPMismatch, p.dcp(), "ascend needs model.mla to be true for DCP on the consumer alone")
	}
	p.checkSingleConsumerStage()
	switch {
	case p.p.PP == 1:
	case p.p.PCP > 1:
		p.limit(PPMismatch, p.pp(), "ascend needs 1 on a producer with pcp %d and dcp %d", p.p.PCP, p.p.DCP)
	case p.p.DCP > 1:
		p.unknown(Unsupported, p.pp(), "ascend has no known rule for stages on a producer with dcp %d", p.p.DCP)
	}
	if p.blocksDiffer() {
		p.checkAscendBlocks(w.from.shards())
	}
}

func (p *pair) checkAscendBlocks(shards int) {
	from, to := p.producer.KV.BlockSize, p.consumer.KV.BlockSize
	switch {
	case !eitherDivides(from, to) && shards == 1 && p.c.DCP == 1:
		// Without shards it copies the attention kernel's smaller blocks, whose size no spec gives.
		p.unknown(Unsupported, p.blocks(), "ascend has a known rule only where one divides the other")
	case !eitherDivides(from, to):
		p.limit(KVMismatch, p.blocks(), "ascend needs one to divide the other")
	case p.c.DCP == 1:
	case p.onlyConsumerHasDCP():
		p.limit(KVMismatch, p.blocks(), "ascend needs them equal with DCP on the consumer alone")
	case to%from != 0 || shards%(to/from*p.c.DCP) != 0:
		p.limit(KVMismatch, p.blocks(), "with DCP, ascend needs the consumer's to be the larger, "+
			"by a factor that divides the ratio of the shard counts (%d to %d)", shards, p.c.DCP)
	}
}

func (ascend) link(p *pair) topology {
	w := p.byReplicas()
	switch {
	case w.from.shards() > 1:
		w.period = w.from.replicas
	case p.p.TP == p.c.TP: // Each request picks a PCP rank, and keeps the TP rank.
		w.period = w.to.replicas
	default: // Each request picks among all replicas.
		w.period = 1
	}
	if p.c.DCP > 1 && p.blocksDiffer() {
		w.shardsPerBlock = p.consumer.KV.BlockSize / p.producer.KV.BlockSize
	}
	return topology{stages: p.stages(), wiring: w}
}

func (ascend) route(r *request) error {
	r.pull()
	r.maskStopTokens()
	return nil
}
