package plan

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// Failures returns those of Check's reasons for which a transfer is known to
// fail. Only they keep an engine out of routing, since a wrong refusal is an
// outage. It leaves out Unsupported, and what a value that the specs do not give could lift.
func Failures(producer, consumer *engine.Spec) []engine.Mismatch {
	failures := newPair(producer, consumer).failures()
	if len(failures) == 0 {
		return nil
	}
	// No guess lifts this one, and it is the commonest, as in a rollout.
	if slices.ContainsFunc(failures, func(r engine.Mismatch) bool { return r.Code == ModelMismatch }) {
		return failures
	}
	for _, guess := range guesses(producer, consumer) {
		if len(guess.failures()) == 0 {
			return nil
		}
	}
	return failures
}

func (p *pair) failures() []engine.Mismatch {
	p.onlyKnown = true
	p.check()
	return slices.DeleteFunc(p.reasons, func(r engine.Mismatch) bool { return r.Code == Unsupported })
}

// guesses returns the pair under every other reading of what its specs leave open.
func guesses(producer, consumer *engine.Spec) []pair {
	all := []pair{*newPair(producer, consumer)}
	for _, assume := range []func(*pair) bool{(*pair).assumeMLA, (*pair).assumeHybrid, (*pair).assumeNewest} {
		for _, guess := range all {
			if assume(&guess) {
				all = append(all, guess)
			}
		}
	}
	return all[1:]
}

// Each assume method changes the pair and reports true, if the specs leave that open.

func (p *pair) assumeMLA() bool {
	if p.heads > 0 || p.producer.Model.MLA != nil || p.consumer.Model.MLA != nil {
		return false
	}
	p.mla, p.heads = true, 1
	return true
}

func (p *pair) assumeHybrid() bool {
	if p.producer.Model.Hybrid != nil || p.consumer.Model.Hybrid != nil {
		return false
	}
	p.hybrid = true
	return true
}

func (p *pair) assumeNewest() bool {
	p.newest = p.name != engine.Generic && (releaseUnknown(p.producer) || releaseUnknown(p.consumer))
	return p.newest
}

// releaseUnknown reports whether a feature may be missing only because nobody listed any.
func releaseUnknown(s *engine.Spec) bool { return s.KV.EngineVersion == "" && len(s.Features) == 0 }
