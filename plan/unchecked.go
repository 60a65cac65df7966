package plan

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// unchecked lists the fields that the rules need and the specs do not give. The pair must have been checked.
func (p *pair) unchecked() []string {
	fields := []string{}
	add := func(field string, lacking bool) {
		if lacking {
			fields = append(fields, field)
		}
	}
	// One side is enough for what is said of the model.
	hasDCP := p.p.DCP > 1 || p.c.DCP > 1
	add("model.layers", p.layers == 0 && p.stagesOverlap())
	add("model.kv_heads", p.heads == 0 && (p.p.TP != p.c.TP || hasDCP))
	add("model.mla", p.verdictTurnsOn((*pair).assumeMLA))
	add("model.hybrid", p.verdictTurnsOn((*pair).assumeHybrid))

	a, b := &p.producer.KV, &p.consumer.KV
	hashed := p.usesNIXL() && !p.skipsHash() && a.Hash != "" && b.Hash != ""
	add("kv.dtype", !hashed && !p.dtype().given())
	if !p.sameConnector() {
		return fields
	}
	add("kv.block_size", (p.name != engine.Generic || hasDCP) && (a.BlockSize == 0 || b.BlockSize == 0))
	switch {
	case p.name == engine.SGLang: // Only a few models have a layout there.
		add("kv.layout", (a.Layout == "") != (b.Layout == ""))
	case p.usesNIXL() || p.name == engine.Mooncake || p.name == engine.FlagCX:
		add("kv.layout", !p.mla && (a.Layout == "" || b.Layout == ""))
	}
	add("kv.fabric", (a.Fabric == "") != (b.Fabric == ""))
	for _, s := range p.settings() {
		add(s.field, !hashed && !s.given())
	}
	return fields
}

// verdictTurnsOn reports whether an assumption that the specs allow would change the reasons.
func (p *pair) verdictTurnsOn(assume func(*pair) bool) bool {
	guess := newPair(p.producer, p.consumer)
	if !assume(guess) {
		return false
	}
	guess.check()
	return !slices.Equal(guess.reasons, p.reasons)
}

// Unchecked returns the fields that a Plan calls unchecked in any pair of the ready engines, sorted.
// Like NewPools, it applies the rules to distinct specs.
func Unchecked(engines []*engine.Summary) (fields []string) {
	for _, groups := range groupByModel(engines) {
		for _, producer := range groups {
			for _, consumer := range groups {
				if producer.spec.Role.Produces() && consumer.spec.Role.Consumes() {
					p := newPair(producer.spec, consumer.spec)
					p.check()
					fields = append(fields, p.unchecked()...)
					slices.Sort(fields)
					fields = slices.Compact(fields)
				}
			}
		}
	}
	return fields
}
