package plan

// nixlPush is vLLM's NixlPushConnector. The producer handshakes and writes, so
// NIXL's checks on its peer apply to the consumer.
type nixlPush struct{}

func (nixlPush) check(p *pair) {
	p.checkSingleConsumerStage()
	p.checkPushedBlocks()
	if p.bothHave(layerViews) {
		p.checkPushedViews()
		return
	}
	if p.p.DCP > 1 || p.c.DCP > 1 {
		p.limit(DCPMismatch, p.dcp(), "nixl-push needs 1 on both")
	}
	if p.hybrid && p.p.PP > 1 {
		p.limit(PPMismatch, p.pp(), "nixl-push needs 1 on the producer of a hybrid model")
	}
	p.checkNIXLHeads(Consumer)
	p.checkLayouts(p.limit, p.p.TP != p.c.TP && !p.replicates(p.c.TP))
}

func (p *pair) checkPushedBlocks() {
	before := len(p.findings)
	switch {
	case !p.blocksDiffer():
	case p.has(Producer, pushesEqualBlocks) && p.producerVersion.known:
		p.limit(KVMismatch, p.blocks(), "nixl-push needs them equal")
	default:
		p.checkNIXLBlocks(Consumer)
		if len(p.findings) == before && p.producerVersion.vague() {
			p.doubt(KVMismatch, p.blocks(), "nixl-push needs them equal in all but its first releases")
		}
	}
}

func (p *pair) checkPushedViews() {
	switch {
	case p.p.DCP != p.c.DCP:
		p.limit(DCPMismatch, p.dcp(), "nixl-push needs them equal")
	case p.p.PCP > 1 && p.p.DCP > 1 && (p.p.TP > 1 || p.p.DCP != p.p.PCP):
		p.limit(DCPMismatch, p.dcp(), "a producer with PCP and DCP needs tp 1 and dcp equal to pcp, not tp %d and pcp %d", p.p.TP, p.p.PCP)
	default:
		p.checkEqualDCP()
	}
	packed := packsLayers(p.producer.KV.Layout)
	switch {
	case p.p.PP == 1 || p.mla:
	case packed && !p.hybrid:
		p.limit(KVMismatch, p.layouts(), "from pp %d, nixl-push needs MLA or each layer apart, as in HND (LBHNC)", p.p.PP)
	case p.hybrid && p.c.TP > p.p.TP:
		p.limit(PPMismatch, p.pp(), "nixl-push needs 1 on the producer of a hybrid model when the consumer has the larger TP size")
	}
	if p.layoutsDiffer() {
		p.limit(KVMismatch, p.layouts(), "nixl-push needs them equal")
	}
}

func (nixlPush) link(p *pair) topology {
	return topology{stages: p.stages(), wiring: p.byShards(p.p.PCP, p.p.DCP)}
}

func (nixlPush) route(r *request) error {
	if err := r.needEngineID(); err != nil {
		return err
	}
	if err := r.needSideChannel(); err != nil {
		return err
	}
	prefill, decode := r.vllm("xfer-", Concurrent)
	r.nameProducer(decode)
	// Before vLLM 0.36 the engines match the legs by their shared X-Request-Id, and from then on by transfer_id.
	prefill["transfer_id"], decode["transfer_id"] = r.TransferID, r.TransferID
	decode["remote_request_id"] = r.TransferID
	decode["tp_size"], decode["pp_size"] = r.sizes.TP, r.sizes.PP
	return nil
}
