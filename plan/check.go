package plan

import (
	"fmt"

	"github.com/kvregistry/kvregistry/engine"
)

// The codes of failures and doubts.
const (
	RoleMismatch      = "role_mismatch"
	ConnectorMismatch = "connector_mismatch"
	// ModelMismatch covers the fields of the model.
	ModelMismatch = "model_mismatch"
	// KVMismatch covers the dtype, hash, fabric, block size, layout and the settings that a handshake compares.
	KVMismatch      = "kv_mismatch"
	TPNotDivisible  = "tp_not_divisible"
	ReplicatedHeads = "replicated_heads"
	PPMismatch      = "pp_mismatch"
	DCPMismatch     = "dcp_mismatch"
	ConsumerPCP     = "consumer_pcp"
	// EngineIDConflict is given only by functions that take summaries, as a spec has no ids.
	EngineIDConflict = "engine_id_conflict"
	// LoopbackAddress is a doubt that only Between gives, as a spec has no nodes.
	LoopbackAddress = "loopback_address"
	// Unsupported is a layout for which the connector has no known rule. It is always a doubt.
	Unsupported = "unsupported"
)

const mustBeEqual = "they must be equal"

// A connector holds the rules that are particular to one protocol.
type connector interface {
	// check adds the connector's own findings.
	check(p *pair)
	// link may assume that the pair has no reasons.
	link(p *pair) topology
	// route fills in the order, the id and the legs' requests.
	route(r *request) error
}

func connectorOf(name engine.Connector) connector {
	switch name {
	case engine.Generic:
		return generic{}
	case engine.NIXL:
		return nixl{}
	case engine.NIXLPush:
		return nixlPush{}
	case engine.Mooncake, engine.MooncakePull:
		return mooncake{}
	case engine.FlagCX:
		return flagCX{}
	case engine.Ascend:
		return ascend{}
	case engine.AscendLayerwise:
		return ascendLayerwise{}
	case engine.AscendHybrid:
		return ascendHybrid{}
	case engine.SGLang:
		return sglang{}
	}
	return nil
}

func (p *pair) check() {
	if !p.producer.Role.Produces() || !p.consumer.Role.Consumes() {
		p.fail(RoleMismatch, subject{"role", string(p.producer.Role), string(p.consumer.Role)},
			"the producer must be prefill or both, and the consumer decode or both")
	}
	p.checkConnectors()
	p.checkModel()
	p.checkFields()
	p.failsOnField = p.failed()
	p.checkDTypeSpelling()
	p.checkContextLength()
	p.checkSizes()
	if rules := connectorOf(p.name); rules != nil && p.sameConnector() {
		rules.check(p)
	}
}

func (p *pair) checkConnectors() {
	a, b := connectorName(p.producer), connectorName(p.consumer)
	switch {
	case a == b && connectorOf(a) != nil:
	case a == b:
		p.unknown(Unsupported, subject{"connector", string(a), string(b)}, "this version does not know its rules")
	case a == engine.Generic || b == engine.Generic: // It is the default, so its engine may run any connector.
		p.unknown(ConnectorMismatch, subject{"connector", string(a), string(b)}, mustBeEqual)
	default:
		p.fail(ConnectorMismatch, subject{"connector", string(a), string(b)}, mustBeEqual)
	}
}

func (p *pair) checkSizes() {
	switch divides := eitherDivides(p.p.TP, p.c.TP); {
	case !divides && p.mla && p.p.TP > p.c.TP && p.usesAscend():
		p.unknown(Unsupported, p.tp(),
			"%s may take any copy of an MLA cache, but has a known rule only where one divides the other", p.name)
	case !divides && p.usesNIXL():
		p.limit(TPNotDivisible, p.tp(), "one must divide the other")
	case !divides:
		p.fail(TPNotDivisible, p.tp(), "one must divide the other")
	case p.p.TP != p.c.TP && !p.evenHeads():
		p.unknown(Unsupported, p.tp(), "each must divide model.kv_heads (%d) or be a multiple of it", p.heads)
	}
	switch {
	case p.c.PCP == 1:
	case p.usesMooncakeCopy():
		p.unknown(Unsupported, p.pcp(), "%s has no known rule for a consumer with PCP", p.name)
	default:
		p.limit(ConsumerPCP, p.pcp(), "a consumer must have 1")
	}
	switch {
	case p.layers == 0 && p.stagesOverlap():
		p.unknown(PPMismatch, p.pp(), "give model.layers, which decides the stages that overlap")
	case p.layers > 0 && max(p.p.PP, p.c.PP) > max(p.layers, layerCount(p.consumer)):
		p.fail(PPMismatch, p.pp(), "neither may exceed model.layers (%d)", p.layers)
	}
}

// stagesOverlap reports whether it takes a layer count to tell which stages share layers.
func (p *pair) stagesOverlap() bool {
	return (p.p.PP != p.c.PP || p.layerwise()) && min(p.p.PP, p.c.PP) > 1
}

// evenHeads reports whether both engines give each TP rank the same number of heads.
func (p *pair) evenHeads() bool {
	return p.heads == 0 || eitherDivides(p.heads, p.p.TP) && eitherDivides(p.heads, p.c.TP)
}

// replicates reports whether an engine of this TP size holds copies of a KV
// head. MLA does not count: connectors never split it by head.
func (p *pair) replicates(tp int) bool { return !p.mla && p.heads > 0 && tp > p.heads }

// severalHeads reports whether a rank of an engine of this TP size may hold more than one KV head.
func (p *pair) severalHeads(tp int) bool { return p.heads == 0 || tp < p.heads }

func (p *pair) checkSingleConsumerStage() {
	if p.c.PP > 1 {
		p.limit(PPMismatch, p.pp(), "%s needs 1 on the consumer", p.name)
	}
}

// checkSameSplit is for connectors that pair equal pipelines stage by stage.
func (p *pair) checkSameSplit() {
	if p.p.PP != p.c.PP || p.p.PPLayers == nil && p.c.PPLayers == nil {
		return
	}
	report := p.fail
	if p.name == engine.SGLang && (p.p.PPLayers == nil || p.c.PPLayers == nil) {
		report = p.unknown // The split that stands in for an absent one is vLLM's, and SGLang's own may be the other side's.
	}
	s := p.stages()
	for i := range p.p.PP {
		if a, b := s.producer.depth(i), s.consumer.depth(i); a != b {
			report(PPMismatch, subject{fmt.Sprintf("parallel.pp_layers[%d]", i), a, b}, "%s pairs equal pipelines stage by stage", p.name)
			return
		}
	}
}
