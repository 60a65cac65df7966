package plan

import "cmp"

// nixlPush is vLLM's NixlPushConnector. The producer handshakes and writes, so
// NIXL's checks on its peer apply to the consumer.
type nixlPush struct{}

func (nixlPush) check(p *pair) {
	if p.p.DCP > 1 || p.c.DCP > 1 {
		p.refuseDCP(DCPMismatch, "nixl-push needs 1 on both")
	}
	p.checkSingleConsumerStage()
	if p.hybrid && p.p.PP > 1 {
		p.refusePP(PPMismatch, "nixl-push needs 1 on the producer of a hybrid model")
	}
	p.checkNIXLRemote(Consumer)
	p.checkLayouts(p.p.TP != p.c.TP && !p.replicates(p.c.TP))
}

func (nixlPush) link(p *pair) topology { return topology{stages: p.stages(), wiring: p.byHeads()} }

func (nixlPush) route(r *request) error {
	if err := cmp.Or(r.needEngineID(), r.needSideChannel()); err != nil {
		return err
	}
	_, decode := r.vllm("xfer-", Concurrent)
	r.nameProducer(decode)
	// The engines match the legs by their shared X-Request-Id.
	decode["remote_request_id"] = r.TransferID
	decode["tp_size"], decode["pp_size"] = r.sizes.TP, r.sizes.PP
	return nil
}
