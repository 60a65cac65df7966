package plan

import "slices"

const (
	// featurePermute is vLLM's enable_permute_local_kv, on the consumer alone.
	featurePermute = "permute_local_kv"
	// featurePipelinePull marks a vLLM that reads from every producer stage.
	featurePipelinePull = "pipeline_pull"
)

// maxKernelBlock is the largest block size that is taken for the attention kernel's, which is the one
// that NIXL compares. vLLM enlarges a hybrid's blocks beyond it, by a factor that depends on the TP size.
const maxKernelBlock = 256

// nixl is vLLM's NixlConnector, in which the consumer reads.
type nixl struct{ generic }

func (nixl) check(p *pair) {
	generic{}.check(p)
	p.checkSingleConsumerStage()
	switch {
	case p.p.PP == 1:
	case p.hybrid:
		p.refusePP(PPMismatch, "nixl needs 1 on the producer of a hybrid model")
	case !p.bothHave(featurePipelinePull):
		p.refusePP(PPMismatch, "nixl needs 1 on the producer unless both engines list the feature %s", featurePipelinePull)
	case p.p.DCP > 1 || p.c.DCP > 1:
		p.refusePP(PPMismatch, "nixl needs 1 on the producer with DCP")
	case packsLayers(p.producer.KV.Layout) || packsLayers(p.consumer.KV.Layout):
		p.refuseLayouts("from pp %d, nixl needs each layer apart, as in HND (LBHNC)", p.p.PP)
	}
	p.checkNIXLRemote(Producer)
	permutes := slices.Contains(p.consumer.Features, featurePermute) &&
		layoutName(p.producer.KV.Layout) == "LBHNC" && layoutName(p.consumer.KV.Layout) == "LBNHC"
	if !permutes {
		p.checkLayouts(p.p.TP != p.c.TP && !p.replicates(p.p.TP))
	}
}

// checkNIXLRemote has the checks that a NIXL worker makes on the side that it reads from or writes to.
func (p *pair) checkNIXLRemote(remote Side) {
	local, verb := Consumer, "read from"
	remoteTP, localTP := p.p.TP, p.c.TP
	remoteBlock, localBlock := p.producer.KV.BlockSize, p.consumer.KV.BlockSize
	if remote == Consumer {
		local, verb = Producer, "write to"
		remoteTP, localTP = localTP, remoteTP
		remoteBlock, localBlock = localBlock, remoteBlock
	}
	if remoteTP > localTP && p.replicates(remoteTP) && !p.hybrid {
		p.refuseTP(ReplicatedHeads, "%s cannot %s a larger TP size that exceeds model.kv_heads (%d)", p.name, verb, p.heads)
	}
	switch {
	case !p.blocksDiffer():
	case p.hybrid && max(localBlock, remoteBlock) > maxKernelBlock:
	case localBlock%remoteBlock != 0:
		p.refuseBlocks("%s needs the %s's to be a multiple of the %s's", p.name, local, remote)
	case remoteTP > localTP && !p.mla && (!p.hybrid || p.heads == 0 || p.heads > localTP):
		p.refuseBlocks("%s needs them equal when the %s has the larger TP size", p.name, remote)
	}
}

func (nixl) route(r *request) error {
	r.pull()
	return nil
}
