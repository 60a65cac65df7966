package plan

import (
	"cmp"
	"net"
	"strconv"
)

// The features that select the rules of newer vLLM releases.
const (
	featureReplicatedHeads = "replicated_heads"
	featureUnequalPP       = "unequal_pp"
)

// mooncake is vLLM's MooncakeConnector: the consumer asks and the producer writes.
type mooncake struct{}

func (mooncake) check(p *pair) {
	p.checkMooncakeCopy()
	if !p.hybrid && p.misplacesHeads() && !p.bothHave(featureReplicatedHeads) {
		p.refuseTP(ReplicatedHeads, "only one side exceeds model.kv_heads (%d), which needs the feature %s on both engines", p.heads, featureReplicatedHeads)
	}
	if p.p.PP != p.c.PP && p.c.PP > 1 && !p.bothHave(featureUnequalPP) {
		p.refusePP(PPMismatch, "the consumer must have 1 or the producer's unless both engines list the feature %s", featureUnequalPP)
	}
	p.checkSameSplit()
}

// checkMooncakeCopy has the rules that FlagCX inherits. Blocks are copied
// unconverted, between ranks chosen by TP size alone.
func (p *pair) checkMooncakeCopy() {
	if p.p.PCP > 1 {
		p.refusePCP(Unsupported, "%s does not tell PCP ranks apart", p.name)
	}
	switch {
	case p.p.DCP != p.c.DCP:
		p.refuseDCP(DCPMismatch, "%s needs them equal", p.name)
	case p.p.DCP > 1 && p.p.TP != p.c.TP:
		p.refuseTP(Unsupported, "%s ignores DCP, so with dcp %d they must be equal", p.name, p.p.DCP)
	}
	p.checkEqualBlocks()
	severalHeads := p.heads == 0 || min(p.p.TP, p.c.TP) < p.heads
	sameOrder := interleavesHeads(p.producer.KV.Layout) == interleavesHeads(p.consumer.KV.Layout)
	if !p.mla && p.layoutsDiffer() && (sameOrder || !severalHeads) {
		// Nothing compares the names, and a block's bytes may be in the same order.
		p.refuseField(Unsupported, "kv.layout", p.producer.KV.Layout, p.consumer.KV.Layout, "%s has a known rule only for equal ones", p.name)
	} else {
		p.checkLayouts(p.p.TP != p.c.TP && severalHeads)
	}
	// A hybrid gets the older copy plan in every release, and its state is split even where its heads are not.
	if p.hybrid && p.p.TP != p.c.TP && (p.mla || p.replicates(max(p.p.TP, p.c.TP))) {
		p.refuseTP(ReplicatedHeads, "%s needs them equal for a hybrid model whose KV heads are replicated", p.name)
	}
}

// misplacesHeads reports whether the older copy plan, which scales by the TP
// ratio and not by heads, loses a head or fails its length check.
func (p *pair) misplacesHeads() bool {
	if p.replicates(p.p.TP) {
		return p.c.TP < p.heads
	}
	return p.replicates(p.c.TP)
}

func (mooncake) link(p *pair) topology {
	s := p.stages()
	s.everyPair = p.p.PP != p.c.PP
	return topology{stages: s, wiring: p.byHeads()}
}

func (mooncake) route(r *request) error {
	if err := cmp.Or(r.needEngineID(), r.needBootstrap()); err != nil {
		return err
	}
	prefill, decode := r.vllm("xfer-", Concurrent)
	r.maskStopTokens()
	prefill["transfer_id"], decode["transfer_id"] = r.TransferID, r.TransferID
	decode["remote_engine_id"] = r.replica.EngineID
	decode["remote_bootstrap_addr"] = "http://" + net.JoinHostPort(r.producer.Bootstrap.Host, strconv.Itoa(r.producer.Bootstrap.Port))
	return nil
}
