package plan

// generic has the widest rules: any pipelines and layouts, and without DCP any block sizes.
type generic struct{}

func (generic) check(p *pair) {
	if p.bothHave(unequalDCP) {
		p.checkUnequalDCP()
	} else {
		p.checkEqualDCP()
	}
	if p.blocksDiffer() && (p.p.DCP > 1 || p.c.DCP > 1) {
		p.fail(KVMismatch, p.blocks(), "DCP deals out whole blocks, so they must be equal")
	}
}

func (p *pair) checkEqualDCP() {
	dcp, pcp := p.p.DCP, p.p.PCP
	switch {
	case dcp != p.c.DCP:
		p.limit(DCPMismatch, p.dcp(), "they must be equal unless both engines have the feature unequal_dcp")
	case dcp <= pcp || p.c.TP == p.p.TP*pcp || p.heads == 0:
		// Each consumer worker finds its shard among its TP-mapped workers, or nothing is known of the heads.
	case p.p.TP%p.heads != 0 || p.p.TP/p.heads*pcp%dcp != 0:
		p.fail(DCPMismatch, p.dcp(), "the producer's DCP groups span several of the %d KV heads, so tp %d cannot feed tp %d",
			p.heads, p.p.TP, p.c.TP)
	}
}

func (p *pair) checkUnequalDCP() {
	if p.p.DCP == 1 && p.c.DCP == 1 {
		return
	}
	if !p.mla {
		p.limit(DCPMismatch, p.dcp(), "with unequal_dcp, DCP needs model.mla to be true")
	}
	switch {
	case p.p.PCP > 1 && p.p.DCP == 1:
		p.limit(DCPMismatch, p.dcp(), "a producer that replicates its cache over pcp %d cannot feed a DCP consumer", p.p.PCP)
	case p.p.PCP > 1 && (p.p.TP > 1 || p.p.DCP != p.p.PCP):
		p.limit(DCPMismatch, p.dcp(), "with unequal_dcp, a producer with PCP and DCP needs tp 1 and dcp equal to pcp, not tp %d and pcp %d",
			p.p.TP, p.p.PCP)
	case p.p.DCP > 1 && p.p.DCP != p.p.TP*p.p.PCP || p.c.DCP > 1 && p.c.DCP != p.c.TP:
		p.limit(DCPMismatch, p.dcp(), "with unequal_dcp, each must be 1 or its engine's whole TP size (%d and %d)", p.p.TP*p.p.PCP, p.c.TP)
	case !eitherDivides(p.p.DCP, p.c.DCP):
		p.limit(DCPMismatch, p.dcp(), "one must divide the other")
	case p.hybrid && p.p.DCP != p.c.DCP:
		p.limit(DCPMismatch, p.dcp(), "they must be equal for a hybrid model")
	}
	if p.p.TP == 1 && p.p.DCP > 1 && !eitherDivides(p.p.PCP, p.c.TP) {
		p.limit(TPNotDivisible, p.pcp(),
			"the producer's counts as its TP size, so it and the consumer's tp of %d must divide one another", p.c.TP)
	}
}

func (generic) link(p *pair) topology {
	if p.p.DCP > 1 && p.bothHave(unequalDCP) {
		w := unequalShards{shards: p.p.DCP, consumerTP: p.c.TP, period: min(p.p.DCP, p.c.DCP), alongPCP: p.p.PCP > 1}
		return topology{stages: p.stages(), wiring: w}
	}
	return topology{stages: p.stages(), wiring: p.byShards(p.p.PCP, p.p.DCP)}
}

func (generic) route(r *request) error {
	prefill, decode := r.vllm("xfer-", Sequential)
	prefill["transfer_id"], decode["transfer_id"] = r.TransferID, r.TransferID
	r.forwardProducer(decode)
	return nil
}
