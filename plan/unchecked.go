package plan

import (
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// unchecked lists the fields that the rules need and the specs do not give, in the table's order.
func (p *pair) unchecked() []string {
	names := []string{}
	for i := range fields {
		if p.lacks(&fields[i]) {
			names = append(names, fields[i].Name)
		}
	}
	return names
}

func (p *pair) lacks(f *Field) bool {
	fromProducer, fromConsumer := f.compared(p.producer) != "", f.compared(p.consumer) != ""
	if fromProducer && fromConsumer {
		return false
	}
	oneSided := fromProducer || fromConsumer
	hasDCP := p.p.DCP > 1 || p.c.DCP > 1
	hashed := p.usesNIXL() && !p.skipsHash() && p.producer.KV.Hash != "" && p.consumer.KV.Hash != ""
	setting := f.Connectors != nil && p.compares(f) && !hashed
	switch f.Name {
	case "model.weights":
		namesCheckpoint := oneSided || p.producer.KV.ModelPath != "" || p.consumer.KV.ModelPath != ""
		return namesCheckpoint && !samePin(&p.producer.Model, &p.consumer.Model)
	case "model.layers": // One side is enough for the model's shape.
		return p.layers == 0 && p.stagesOverlap()
	case "model.kv_heads":
		return p.heads == 0 && (p.p.TP != p.c.TP || hasDCP)
	case "model.mla":
		return p.turnsOn((*pair).assumeMLA)
	case "model.hybrid":
		return p.turnsOn((*pair).assumeHybrid)
	case "model.context_length", "kv.fabric":
		return oneSided
	case "kv.dtype":
		return !hashed
	case "kv.block_size":
		return p.sameConnector() && (p.name != engine.Generic || hasDCP)
	case "kv.layout": // Only a few models have a layout in SGLang.
		return p.sameConnector() && (p.name == engine.SGLang && oneSided || (p.usesNIXL() || p.usesMooncakeCopy()) && !p.mla)
	case "kv.engine_version":
		return setting || p.turnsOn((*pair).assumeNewest)
	case "kv.draft_model":
		return setting && (hasDraft(p.producer) || hasDraft(p.consumer))
	case "kv.sliding_window_dtype":
		return setting && p.bothHave(slidingWindowDType)
	case "kv.transfer_mode":
		return setting && p.bothHave(transferModes)
	}
	return setting
}

func hasDraft(s *engine.Spec) bool { return s.KV.Draft != "" && !strings.EqualFold(s.KV.Draft, "none") }

// turnsOn reports whether an assumption that the specs allow would change the findings.
func (p *pair) turnsOn(assume func(*pair) bool) bool {
	guess := newPair(p.producer, p.consumer)
	if !assume(guess) {
		return false
	}
	guess.check()
	return !slices.EqualFunc(guess.findings, p.findings, func(a, b finding) bool { return a.Mismatch == b.Mismatch })
}

// Unchecked returns the fields that a verdict calls unchecked in any pair of the ready engines, sorted.
// Like NewPools, it applies the rules to distinct specs.
func Unchecked(engines []*engine.Summary) (names []string) {
	for _, groups := range groupByModel(engines) {
		for _, producer := range groups {
			for _, consumer := range groups {
				if producer.spec.Role.Produces() && consumer.spec.Role.Consumes() {
					names = append(names, Judge(producer.spec, consumer.spec).Unchecked...)
					slices.Sort(names)
					names = slices.Compact(names)
				}
			}
		}
	}
	return names
}
