package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Clash returns why an engine cannot be in one pool with the members, and the index of the member
// that the reasons name. It returns -1 and nil if it can be. The specs are of one model.
//
// It clashes with a member that it fails with as a pair. It also clashes with a member of its own
// side if some engine of the other side would get wrong KV with one of the two.
func Clash(s *engine.Spec, members []*engine.Spec) (with int, reasons []engine.Mismatch) {
	for i, member := range members {
		if reasons := failuresBetween(s, member); reasons != nil {
			return i, reasons
		}
	}
	for i, member := range members {
		if s.Role == member.Role && s.Role != engine.Both {
			if reasons := siblingFailures(s, member); reasons != nil {
				return i, reasons
			}
		}
	}
	return conversionClash(s, members)
}

// Unproven reports whether only one of two specs gives a revision, and no digests show that their weights are
// the same. Such a producer and consumer share a pool only if one of them would otherwise have none.
func Unproven(a, b *engine.Spec) bool {
	return oneSidedRevision(&a.Model, &b.Model) && (a.Model.Weights == "" || a.Model.Weights != b.Model.Weights)
}

// failuresBetween returns why a fails as b's producer, or else as its consumer.
func failuresBetween(a, b *engine.Spec) []engine.Mismatch {
	for _, sides := range [...][2]*engine.Spec{{a, b}, {b, a}} {
		if !sides[0].Role.Produces() || !sides[1].Role.Consumes() {
			continue
		}
		if p := judge(sides[0], sides[1]); p.failed() {
			return p.mismatches(failing)
		}
	}
	return nil
}

// siblingFailures compares two engines of one side. An engine of the other side that does not give
// a field pairs with both, but has only one value of it.
func siblingFailures(a, b *engine.Spec) (reasons []engine.Mismatch) {
	add := func(code string, on subject) {
		reasons = append(reasons, engine.Mismatch{Code: code, Detail: fmt.Sprintf(
			"%s is %s on this %s engine and %s on the other: one of them would exchange wrong KV with the pool",
			on.field, show(on.producer), a.Role, show(on.consumer))})
	}
	x, y := &a.Model, &b.Model
	if differ(x.Revision, y.Revision) {
		add(ModelMismatch, subject{"model.revision", x.Revision, y.Revision})
	}
	if differ(x.Weights, y.Weights) && sameMethod(x.Weights, y.Weights) && !samePin(x, y) {
		add(ModelMismatch, subject{"model.weights", x.Weights, y.Weights})
	}
	for i := range fields {
		if f := &fields[i]; f.corrupts {
			if values, differs := f.difference(a, b); differs {
				add(f.code(), values)
			}
		}
	}
	// These connectors copy blocks as they are, and their handshakes do not always notice.
	if p := newPair(a, b); p.sameConnector() && (p.usesMooncakeCopy() || p.name == engine.AscendHybrid) {
		if p.blocksDiffer() {
			add(KVMismatch, p.blocks())
		}
		if p.ordersDiffer() {
			add(KVMismatch, p.layouts())
		}
	}
	return reasons
}

// conversionClash is for what one NIXL handshake turns on for every transfer of its consumer.
func conversionClash(s *engine.Spec, members []*engine.Spec) (with int, reasons []engine.Mismatch) {
	all := append(slices.Clip(members), s)
	for i, consumer := range all {
		if !converts(consumer) {
			continue
		}
		for j, member := range members {
			// The members agree among themselves, so s is the consumer or one of the two producers.
			others := []*engine.Spec{s}
			if i == len(members) {
				others = all
			}
			for _, other := range others {
				if on, ok := mixedConversion(other, member, consumer); ok {
					return j, []engine.Mismatch{{Code: KVMismatch, Detail: fmt.Sprintf(
						"%s is %s on one producer and %s on another: a consumer that converts the KV of one converts that of both",
						on.field, show(on.producer), show(on.consumer))}}
				}
			}
		}
	}
	return -1, nil
}

// cpuAttention is the backend that converts another backend's KV.
const cpuAttention = "cpu_attn"

func converts(consumer *engine.Spec) bool {
	return consumer.Connector == engine.NIXL && consumer.Role.Consumes() &&
		(slices.Contains(consumer.Features, featurePermute) || slices.Contains(consumer.Features, featureSkipCompatHash))
}

// mixedConversion returns the field for which a consumer would convert the KV of only one of two producers.
func mixedConversion(a, b, consumer *engine.Spec) (subject, bool) {
	if !a.Role.Produces() || !b.Role.Produces() {
		return subject{}, false
	}
	if a.KV.Layout != "" && b.KV.Layout != "" && newPair(a, consumer).permutes() != newPair(b, consumer).permutes() {
		return subject{"kv.layout", a.KV.Layout, b.KV.Layout}, true
	}
	onCPU := func(s *engine.Spec) bool { return strings.EqualFold(s.KV.AttentionBackend, cpuAttention) }
	x, y := a.KV.AttentionBackend, b.KV.AttentionBackend
	return subject{"kv.attention_backend", x, y}, onCPU(consumer) && x != "" && y != "" && onCPU(a) != onCPU(b)
}
