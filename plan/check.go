package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// The codes of the reasons why two engines cannot pair.
const (
	RoleMismatch      = "role_mismatch"
	ConnectorMismatch = "connector_mismatch"
	// ModelMismatch covers the name, revision, layers, KV heads, MLA and whether the model is a hybrid.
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
	// Unsupported is a layout for which the connector has no known rule.
	Unsupported = "unsupported"
)

// Check returns every reason why two engines cannot pair, or nil if they can.
// It builds no links, so it is cheap enough to call for a whole fleet.
func Check(producer, consumer *engine.Spec) []engine.Mismatch {
	p := newPair(producer, consumer)
	p.check()
	return p.reasons
}

// CanPair reports whether either engine can hand KV to the other.
func CanPair(a, b *engine.Spec) bool {
	feeds := func(producer, consumer *engine.Spec) bool {
		return producer.Role.Produces() && consumer.Role.Consumes() && len(Check(producer, consumer)) == 0
	}
	return feeds(a, b) || feeds(b, a)
}

func incompatible(reasons []engine.Mismatch) *engine.Error {
	details := make([]string, len(reasons))
	for i, r := range reasons {
		details[i] = r.Detail
	}
	err := engine.Errorf(engine.CodeIncompatible, "the engines cannot pair: %s", strings.Join(details, ". "))
	err.Reasons = reasons
	return err
}

// A connector holds the rules that are particular to one protocol.
type connector interface {
	// check adds the connector's own reasons.
	check(p *pair)
	// link may assume that the pair passed every check.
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
	case engine.Mooncake:
		return mooncake{}
	case engine.FlagCX:
		return flagCX{}
	case engine.Ascend:
		return ascend{}
	case engine.AscendLayerwise:
		return ascendLayerwise{}
	case engine.SGLang:
		return sglang{}
	}
	return nil
}

// A pair is a producer and a consumer being checked. What only one of them says about the
// model is taken to hold for both.
type pair struct {
	producer, consumer *engine.Spec
	// p and c are their sizes, with the defaults filled in.
	p, c        engine.Parallel
	name        engine.Connector
	mla, hybrid bool
	// heads is 1 for MLA. It and layers are 0 when neither side gives them.
	heads, layers int
	// onlyKnown leaves out the refusals that only ask for more to be said.
	onlyKnown bool
	// newest gives every release's features to a side whose release is unknown.
	newest  bool
	reasons []engine.Mismatch
}

func newPair(producer, consumer *engine.Spec) *pair {
	p := &pair{
		producer: producer, consumer: consumer,
		p: producer.Parallel.WithDefaults(), c: consumer.Parallel.WithDefaults(),
		name:   cmp.Or(producer.Connector, engine.Generic),
		heads:  cmp.Or(producer.Model.KVHeads, consumer.Model.KVHeads),
		layers: cmp.Or(layerCount(producer), layerCount(consumer)),
	}
	if mla := cmp.Or(producer.Model.MLA, consumer.Model.MLA); mla != nil && *mla {
		p.mla, p.heads = true, 1
	}
	hybrid := cmp.Or(producer.Model.Hybrid, consumer.Model.Hybrid)
	p.hybrid = hybrid != nil && *hybrid
	return p
}

func (p *pair) topology() topology { return connectorOf(p.name).link(p) }

func (p *pair) refuse(code, format string, args ...any) {
	p.reasons = append(p.reasons, engine.Mismatch{Code: code, Detail: fmt.Sprintf(format, args...)})
}

// refuseField names a field, both its values and the rule that they break.
func (p *pair) refuseField(code, field string, producer, consumer any, rule string, args ...any) {
	p.refuse(code, "%s is %s on the producer and %s on the consumer: %s", field, show(producer), show(consumer), fmt.Sprintf(rule, args...))
}

func (p *pair) refuseTP(code, rule string, args ...any) {
	p.refuseField(code, "parallel.tp", p.p.TP, p.c.TP, rule, args...)
}

func (p *pair) refusePP(code, rule string, args ...any) {
	p.refuseField(code, "parallel.pp", p.p.PP, p.c.PP, rule, args...)
}

func (p *pair) refuseDCP(code, rule string, args ...any) {
	p.refuseField(code, "parallel.dcp", p.p.DCP, p.c.DCP, rule, args...)
}

func (p *pair) refusePCP(code, rule string, args ...any) {
	p.refuseField(code, "parallel.pcp", p.p.PCP, p.c.PCP, rule, args...)
}

// show leaves text as it is between the quotes, so that other languages'
// clients can give the same details. Validation keeps control characters out.
func show(value any) string {
	text, ok := value.(string)
	switch {
	case !ok:
		return fmt.Sprint(value)
	case text == "":
		return "absent"
	}
	return `"` + text + `"`
}

// bothHave reports whether the two engines have a feature that comes with a release.
func (p *pair) bothHave(feature string) bool {
	has := func(s *engine.Spec) bool {
		return slices.Contains(s.Features, feature) || p.newest && releaseUnknown(s)
	}
	return has(p.producer) && has(p.consumer)
}

// differ reports whether both sides give a value, and not the same one.
func differ[T comparable](a, b T) bool {
	var absent T
	return a != absent && b != absent && a != b
}

const mustBeEqual = "they must be equal"

func (p *pair) check() {
	if !p.producer.Role.Produces() || !p.consumer.Role.Consumes() {
		p.refuseField(RoleMismatch, "role", string(p.producer.Role), string(p.consumer.Role),
			"the producer must be prefill or both, and the consumer decode or both")
	}
	other := cmp.Or(p.consumer.Connector, engine.Generic)
	// Generic is the default, so an engine that has it may run any connector.
	maySuit := p.onlyKnown && (p.name == engine.Generic || other == engine.Generic)
	if p.name != other && !maySuit {
		p.refuseField(ConnectorMismatch, "connector", string(p.name), string(other), mustBeEqual)
	}
	p.checkModel()
	p.checkSizes()
	if p.name != other {
		return // Neither connector's own rules apply.
	}
	if rules := connectorOf(p.name); rules != nil {
		p.checkSettings()
		rules.check(p)
	} else {
		p.refuseField(Unsupported, "connector", string(p.name), string(other), "this version does not know its rules")
	}
}

func (p *pair) sameConnector() bool { return p.name == cmp.Or(p.consumer.Connector, engine.Generic) }

func (p *pair) dtype() setting {
	return setting{"kv.dtype", p.producer.KV.DType, p.consumer.KV.DType, engine.CanonicalDType}
}

func (p *pair) checkModel() {
	a, b := p.producer, p.consumer
	if a.Model.Name != b.Model.Name {
		p.refuseField(ModelMismatch, "model.name", a.Model.Name, b.Model.Name, mustBeEqual)
	}
	if a.Model.Revision != b.Model.Revision {
		p.refuseField(ModelMismatch, "model.revision", a.Model.Revision, b.Model.Revision, mustBeEqual)
	}
	if differ(layerCount(a), layerCount(b)) {
		p.refuseField(ModelMismatch, "model.layers", layerCount(a), layerCount(b), mustBeEqual)
	}
	if differ(a.Model.KVHeads, b.Model.KVHeads) {
		p.refuseField(ModelMismatch, "model.kv_heads", a.Model.KVHeads, b.Model.KVHeads, mustBeEqual)
	}
	if a.Model.MLA != nil && b.Model.MLA != nil && *a.Model.MLA != *b.Model.MLA {
		p.refuseField(ModelMismatch, "model.mla", *a.Model.MLA, *b.Model.MLA, mustBeEqual)
	}
	if a.Model.Hybrid != nil && b.Model.Hybrid != nil && *a.Model.Hybrid != *b.Model.Hybrid {
		p.refuseField(ModelMismatch, "model.hybrid", *a.Model.Hybrid, *b.Model.Hybrid, mustBeEqual)
	}
	if p.dtype().differs() {
		p.refuseField(KVMismatch, "kv.dtype", a.KV.DType, b.KV.DType, mustBeEqual)
	}
	if differ(a.KV.Hash, b.KV.Hash) && !p.skipsHash() {
		p.refuseField(KVMismatch, "kv.hash", a.KV.Hash, b.KV.Hash, mustBeEqual)
	}
	if differ(a.KV.Fabric, b.KV.Fabric) {
		p.refuseField(KVMismatch, "kv.fabric", a.KV.Fabric, b.KV.Fabric, mustBeEqual)
	}
}

func (p *pair) checkSizes() {
	switch {
	case !eitherDivides(p.p.TP, p.c.TP) && p.mla && p.p.TP > p.c.TP && (p.name == engine.Ascend || p.name == engine.AscendLayerwise):
		p.refuseTP(Unsupported, "%s may take any copy of an MLA cache, but has a known rule only where one divides the other", p.name)
	case !eitherDivides(p.p.TP, p.c.TP):
		p.refuseTP(TPNotDivisible, "one must divide the other")
	case p.p.TP != p.c.TP && !p.evenHeads():
		p.refuseTP(Unsupported, "each must divide model.kv_heads (%d) or be a multiple of it", p.heads)
	}
	switch {
	case p.c.PCP == 1:
	case p.name == engine.Mooncake || p.name == engine.FlagCX:
		p.refusePCP(Unsupported, "%s has no known rule for a consumer with PCP", p.name)
	default:
		p.refusePCP(ConsumerPCP, "a consumer must have 1")
	}
	switch {
	case p.layers == 0 && !p.onlyKnown && p.stagesOverlap():
		p.refusePP(PPMismatch, "give model.layers, which decides the stages that overlap")
	case p.layers > 0 && max(p.p.PP, p.c.PP) > max(p.layers, layerCount(p.consumer)):
		p.refusePP(PPMismatch, "neither may exceed model.layers (%d)", p.layers)
	}
}

// stagesOverlap reports whether it takes a layer count to tell which stages are linked.
func (p *pair) stagesOverlap() bool { return p.p.PP != p.c.PP && min(p.p.PP, p.c.PP) > 1 }

// evenHeads reports whether both engines give each TP rank the same number of heads.
func (p *pair) evenHeads() bool {
	return p.heads == 0 || eitherDivides(p.heads, p.p.TP) && eitherDivides(p.heads, p.c.TP)
}

// replicates reports whether an engine of this TP size holds copies of a KV
// head. MLA does not count: connectors never split it by head.
func (p *pair) replicates(tp int) bool { return !p.mla && p.heads > 0 && tp > p.heads }

func (p *pair) checkSingleConsumerStage() {
	if p.c.PP > 1 {
		p.refusePP(PPMismatch, "%s needs 1 on the consumer", p.name)
	}
}

// checkSameSplit is for connectors that pair equal pipelines stage by stage.
func (p *pair) checkSameSplit() {
	if p.p.PP != p.c.PP || p.p.PPLayers == nil && p.c.PPLayers == nil {
		return
	}
	if p.onlyKnown && p.name == engine.SGLang && (p.p.PPLayers == nil || p.c.PPLayers == nil) {
		return // The split that stands in for an absent one is vLLM's, and SGLang's own may be the other side's.
	}
	s := p.stages()
	for i := range p.p.PP {
		if a, b := s.producer.depth(i), s.consumer.depth(i); a != b {
			p.refuseField(PPMismatch, fmt.Sprintf("parallel.pp_layers[%d]", i), a, b, "%s pairs equal pipelines stage by stage", p.name)
			return
		}
	}
}
