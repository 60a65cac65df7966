package plan

import "slices"

// featurePermute is vLLM's enable_permute_local_kv, on the consumer alone.
const featurePermute = "permute_local_kv"

// nixl is vLLM's NixlConnector, in which the consumer reads.
type nixl struct{ generic }

func (nixl) check(p *pair) {
	generic{}.check(p)
	p.checkSingleStages()
	if p.p.TP > p.c.TP && p.replicates(p.p.TP) {
		p.refuseTP(ReplicatedHeads, "nixl cannot read from a larger TP size that exceeds model.kv_heads (%d)", p.heads)
	}
	switch {
	case !p.blocksDiffer():
	case p.consumer.KV.BlockSize%p.producer.KV.BlockSize != 0:
		p.refuseBlocks("nixl needs the consumer's to be a multiple of the producer's")
	case p.p.TP > p.c.TP && !p.mla:
		p.refuseBlocks("nixl needs them equal when the producer has the larger TP size")
	}
	permutes := slices.Contains(p.consumer.Features, featurePermute) &&
		layoutName(p.producer.KV.Layout) == "LBHNC" && layoutName(p.consumer.KV.Layout) == "LBNHC"
	if !permutes {
		p.checkLayouts(p.p.TP != p.c.TP && !p.replicates(p.p.TP))
	}
}

func (nixl) route(r *request) error {
	r.pull()
	return nil
}
