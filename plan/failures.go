package plan

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// Failures returns those of Check's reasons for which a transfer is known to
// fail. Only they keep an engine out of routing, since a wrong refusal is an
// outage. It leaves out Unsupported, and what a value that neither side gives could lift.
func Failures(producer, consumer *engine.Spec) []engine.Mismatch {
	p := newPair(producer, consumer)
	failures := p.failures()
	if len(failures) > 0 && p.heads == 0 && producer.Model.MLA == nil && consumer.Model.MLA == nil {
		asMLA := newPair(producer, consumer)
		asMLA.mla, asMLA.heads = true, 1
		if len(asMLA.failures()) == 0 {
			return nil
		}
	}
	return failures
}

func (p *pair) failures() []engine.Mismatch {
	p.allowUnknownLayers = true
	p.check()
	return slices.DeleteFunc(p.reasons, func(r engine.Mismatch) bool { return r.Code == Unsupported })
}
