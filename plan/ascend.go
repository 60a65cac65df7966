package plan

// ascend is vllm-ascend's MooncakeConnectorV1, in which the consumer reads.
type ascend struct{}

func (ascend) check(p *pair) {
	p.checkAscendGrids()
	p.checkSingleConsumerStage()
	if p.p.PP > 1 && p.p.PCP*p.p.DCP > 1 {
		p.refusePP(PPMismatch, "ascend needs 1 on a producer with pcp %d and dcp %d", p.p.PCP, p.p.DCP)
	}
	from, to := p.producer.KV.BlockSize, p.consumer.KV.BlockSize
	switch {
	case !p.blocksDiffer():
	case !eitherDivides(from, to):
		p.refuseBlocks("ascend needs one to divide the other")
	case p.c.DCP > 1 && (to%from != 0 || p.p.PCP*p.p.DCP%(to/from*p.c.DCP) != 0):
		p.refuseBlocks("with DCP, ascend needs the consumer's to be the larger, by a factor that divides the ratio of the shard counts (%d to %d)", p.p.PCP*p.p.DCP, p.c.DCP)
	}
}

func (ascend) link(p *pair) topology {
	w := p.byReplicas()
	w.period = w.from.replicas
	// Only without context parallelism does the connector pick among all replicas for each request.
	if w.from.shards() == 1 && p.p.TP != p.c.TP {
		w.period = 1
	}
	if p.c.DCP > 1 && p.blocksDiffer() {
		w.shardsPerBlock = p.consumer.KV.BlockSize / p.producer.KV.BlockSize
	}
	return topology{p.stages(), w}
}

func (ascend) route(r *request) error {
	r.pull()
	// Blocks are kept only when the prefill ends on its length limit.
	r.Producer.Body["min_tokens"] = 1
	r.Producer.Remove = []string{"max_completion_tokens", "stream_options"}
	return nil
}
