package plan

import "slices"

const (
	// featurePermute is vLLM's enable_permute_local_kv, on the consumer alone.
	featurePermute = "permute_local_kv"
	// featurePipelinePull marks a vLLM that reads from every producer stage.
	featurePipelinePull = "pipeline_pull"
)

// nixl is vLLM's NixlConnector, in which the consumer reads.
type nixl struct{ generic }

func (nixl) check(p *pair) {
	generic{}.check(p)
	p.checkSingleConsumerStage()
	switch {
	case p.p.PP == 1:
	case !p.bothHave(featurePipelinePull):
		p.refusePP(PPMismatch, "nixl needs 1 on the producer unless both engines list the feature %s", featurePipelinePull)
	case p.p.DCP > 1 || p.c.DCP > 1:
		p.refusePP(PPMismatch, "nixl needs 1 on the producer with DCP")
	case packsLayers(p.producer.KV.Layout) || packsLayers(p.consumer.KV.Layout):
		p.refuseLayouts("from pp %d, nixl needs each layer apart, as in HND (LBHNC)", p.p.PP)
	}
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
