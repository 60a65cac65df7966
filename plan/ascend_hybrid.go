package plan

// ascendHybrid is vllm-ascend's MooncakeHybridConnector. It is wired and routed like
// ascend with whole PCP replicas, and copies the blocks of every cache group unconverted.
type ascendHybrid struct{ ascend }

func (ascendHybrid) check(p *pair) {
	p.checkAscendTP()
	if p.hybrid && p.p.TP > p.c.TP {
		p.limit(TPNotDivisible, p.tp(), "ascend-hybrid needs them equal for a hybrid model")
	}
	if p.p.DCP > 1 || p.c.DCP > 1 {
		p.limit(DCPMismatch, p.dcp(), "ascend-hybrid needs 1 on both")
	}
	p.checkSingleConsumerStage()
	if p.p.PP > 1 && p.p.PCP > 1 {
		p.limit(PPMismatch, p.pp(), "ascend-hybrid needs 1 on a producer with pcp %d", p.p.PCP)
	}
	p.checkEqualBlocks()
}
