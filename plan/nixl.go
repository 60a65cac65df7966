package plan

import "slices"

// featurePermute is vLLM's enable_permute_local_kv, on the consumer alone.
const featurePermute = "permute_local_kv"

// maxKernelBlock is the largest block size that is taken for the attention kernel's, which is the one
// that NIXL compares. vLLM enlarges a hybrid's blocks beyond it, by a factor that depends on the TP size.
const maxKernelBlock = 256

// nixl is vLLM's NixlConnector, in which the consumer reads.
type nixl struct{ generic }

func (nixl) check(p *pair) {
	generic{}.check(p)
	p.checkSingleConsumerStage()
	views := p.bothHave(layerViews)
	switch {
	case p.p.PP == 1:
	case p.hybrid && !views:
		p.limit(PPMismatch, p.pp(), "nixl needs 1 on the producer of a hybrid model")
	case p.hybrid && p.mla:
		p.limit(PPMismatch, p.pp(), "nixl needs 1 on the producer of a hybrid model with MLA")
	case !p.bothHave(pipelinePull):
		p.fail(PPMismatch, p.pp(), "nixl needs 1 on the producer unless both engines have the feature pipeline_pull")
	case p.p.DCP > 1 || p.c.DCP > 1:
		p.limit(PPMismatch, p.pp(), "nixl needs 1 on the producer with DCP")
	case packsLayers(p.producer.KV.Layout) || packsLayers(p.consumer.KV.Layout):
		p.limit(KVMismatch, p.layouts(), "from pp %d, nixl needs each layer apart, as in HND (LBHNC)", p.p.PP)
	}
	if views {
		p.checkNIXLViews()
		return
	}
	p.checkNIXLHeads(Producer)
	p.checkNIXLBlocks(Producer)
	if !p.permutes() {
		p.checkLayouts(p.limit, p.p.TP != p.c.TP && !p.replicates(p.p.TP))
	}
}

// checksLayoutNames reports whether a consumer's handshake compares the layouts.
func (p *pair) checksLayoutNames() bool {
	return !p.mla && (!p.bothHave(layerViews) || p.severalHeads(p.c.TP))
}

// permutes reports whether the handshake makes the consumer reorder what it receives. It refuses to for a hybrid.
func (p *pair) permutes() bool {
	return slices.Contains(p.consumer.Features, featurePermute) && p.checksLayoutNames() && !p.hybrid &&
		layoutName(p.producer.KV.Layout) == "LBHNC" && layoutName(p.consumer.KV.Layout) == "LBNHC"
}

// comparesKernelBlocks reports whether the block sizes differ, and are those that NIXL compares.
func (p *pair) comparesKernelBlocks() bool {
	return p.blocksDiffer() && (!p.hybrid || max(p.producer.KV.BlockSize, p.consumer.KV.BlockSize) <= maxKernelBlock)
}

// checkNIXLViews has what is left of a consumer's checks once it pairs views, which serve any TP sizes.
func (p *pair) checkNIXLViews() {
	switch {
	case !p.comparesKernelBlocks():
	case p.consumer.KV.BlockSize%p.producer.KV.BlockSize != 0:
		p.limit(KVMismatch, p.blocks(), "nixl needs the consumer's to be a multiple of the producer's")
	case scattersBlocks(p.consumer.KV.Layout) && p.severalHeads(p.c.TP):
		p.limit(KVMismatch, p.blocks(), "nixl needs them equal for the layout %s", layoutName(p.consumer.KV.Layout))
	}
	if p.layoutsDiffer() && p.checksLayoutNames() && !p.permutes() {
		p.limit(KVMismatch, p.layouts(), "nixl needs them equal")
	}
}

// tpSizes returns the TP size of a side, and that of the other.
func (p *pair) tpSizes(side Side) (own, other int) {
	if side == Producer {
		return p.p.TP, p.c.TP
	}
	return p.c.TP, p.p.TP
}

// checkNIXLHeads and checkNIXLBlocks are what a worker without layer views asks of the side that it reads from or writes to.
func (p *pair) checkNIXLHeads(remote Side) {
	verb := "read from"
	if remote == Consumer {
		verb = "write to"
	}
	if remoteTP, localTP := p.tpSizes(remote); remoteTP > localTP && p.replicates(remoteTP) && !p.hybrid {
		p.limit(ReplicatedHeads, p.tp(), "%s cannot %s a larger TP size that exceeds model.kv_heads (%d)", p.name, verb, p.heads)
	}
}

func (p *pair) checkNIXLBlocks(remote Side) {
	local, remoteBlock, localBlock := Consumer, p.producer.KV.BlockSize, p.consumer.KV.BlockSize
	if remote == Consumer {
		local, remoteBlock, localBlock = Producer, localBlock, remoteBlock
	}
	switch remoteTP, localTP := p.tpSizes(remote); {
	case !p.comparesKernelBlocks():
	case localBlock%remoteBlock != 0:
		p.limit(KVMismatch, p.blocks(), "%s needs the %s's to be a multiple of the %s's", p.name, local, remote)
	case remoteTP > localTP && !p.mla && (!p.hybrid || p.severalHeads(localTP)):
		p.limit(KVMismatch, p.blocks(), "%s needs them equal when the %s has the larger TP size", p.name, remote)
	}
}

func (nixl) route(r *request) error {
	r.pull()
	return nil
}
