package plan

import (
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// mooncake is vLLM's MooncakeConnector, in which the consumer asks and the producer writes, and its
// MooncakePullConnector, in which the consumer reads. They share their scheduler and their copy plan.
type mooncake struct{}

func (p *pair) usesMooncakeCopy() bool {
	return p.name == engine.Mooncake || p.name == engine.MooncakePull || p.name == engine.FlagCX
}

func (mooncake) check(p *pair) {
	p.checkMooncakeCopy()
	// The pull connector came after both changes.
	if p.name == engine.Mooncake && !p.hybrid && p.misplacesHeads() && !p.bothHave(copiesByHead) {
		p.fail(ReplicatedHeads, p.tp(),
			"only one side exceeds model.kv_heads (%d), which needs the feature replicated_heads on both engines", p.heads)
	}
	if p.name == engine.Mooncake && p.p.PP != p.c.PP && p.c.PP > 1 && !p.bothHave(unequalPP) {
		p.fail(PPMismatch, p.pp(), "the consumer must have 1 or the producer's unless both engines have the feature unequal_pp")
	}
	if !p.layerwise() {
		p.checkSameSplit()
	}
	p.checkAbsentTransferMode()
	p.checkMooncakeDraft()
}

func isLayerwise(s *engine.Spec) bool { return strings.EqualFold(s.KV.TransferMode, "layerwise") }

// layerwise reports whether every stage of the consumer calls every stage of the producer, even in equal pipelines.
func (p *pair) layerwise() bool {
	return p.name == engine.Mooncake && (isLayerwise(p.producer) || isLayerwise(p.consumer))
}

// checkAbsentTransferMode is for a layerwise engine whose peer gives no mode, and so probably has the default.
func (p *pair) checkAbsentTransferMode() {
	a, b := p.producer.KV.TransferMode, p.consumer.KV.TransferMode
	if !p.layerwise() || a != "" && b != "" {
		return
	}
	silent := Producer
	if b == "" {
		silent = Consumer
	}
	report := p.fail
	if p.has(silent, transferModes) {
		report = p.doubt
	}
	report(KVMismatch, subject{"kv.transfer_mode", a, b}, "mooncake's handshake needs them equal, and the default is request")
}

func (p *pair) checkMooncakeDraft() {
	a, b := p.producer.KV.Draft, p.consumer.KV.Draft
	if !differ(strings.ToLower(a), strings.ToLower(b)) {
		return
	}
	projectsContext := func(draft string) bool { return slices.Contains([]string{"dflash", "dspark"}, strings.ToLower(draft)) }
	switch {
	case projectsContext(b) && !projectsContext(a) && p.bothHave(checksDraftContext):
		p.limit(KVMismatch, subject{"kv.draft", a, b}, "the consumer reads draft KV that the producer does not write")
	case hasDraft(p.producer):
		p.doubt(KVMismatch, subject{"kv.draft", a, b}, "%s refuses a layer of the producer's draft that the consumer lacks", p.name)
	}
}

// checkMooncakeCopy has the rules that FlagCX inherits. Blocks are copied
// unconverted, between ranks chosen by TP size alone.
func (p *pair) checkMooncakeCopy() {
	if p.p.PCP > 1 {
		p.unknown(Unsupported, p.pcp(), "%s does not tell PCP ranks apart", p.name)
	}
	switch {
	case p.p.DCP != p.c.DCP:
		p.fail(DCPMismatch, p.dcp(), "%s needs them equal", p.name)
	case p.p.DCP > 1 && p.p.TP != p.c.TP:
		p.unknown(Unsupported, p.tp(), "%s ignores DCP, so with dcp %d they must be equal", p.name, p.p.DCP)
	}
	p.checkEqualBlocks()
	if !p.mla && p.layoutsDiffer() && !p.ordersDiffer() {
		// Nothing compares the names, and a block's bytes may be in the same order.
		p.unknown(Unsupported, p.layouts(), "%s has a known rule only for equal ones", p.name)
	} else {
		p.checkLayouts(p.fail, p.p.TP != p.c.TP && p.severalHeads(min(p.p.TP, p.c.TP)))
	}
	// A hybrid gets the older copy plan in every release, and its state is split even where its heads are not.
	if p.hybrid && p.p.TP != p.c.TP && (p.mla || p.replicates(max(p.p.TP, p.c.TP))) {
		p.fail(ReplicatedHeads, p.tp(), "%s needs them equal for a hybrid model whose KV heads are replicated", p.name)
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
	s.everyPair = p.p.PP != p.c.PP || p.layerwise()
	return topology{stages: s, wiring: p.byHeads()}
}

func (mooncake) route(r *request) error {
	if err := r.needEngineID(); err != nil {
		return err
	}
	if err := r.needBootstrap(); err != nil {
		return err
	}
	prefill, decode := r.vllm("xfer-", Concurrent)
	r.maskStopTokens()
	prefill["transfer_id"], decode["transfer_id"] = r.TransferID, r.TransferID
	decode["remote_engine_id"] = r.replica.EngineID
	decode["remote_bootstrap_addr"] = "http://" + net.JoinHostPort(r.producer.Bootstrap.Host, strconv.Itoa(r.producer.Bootstrap.Port))
	return nil
}
