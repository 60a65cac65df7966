package plan

import (
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Outcome is a verdict in one word.
type Outcome string

// The outcomes. Only Fails refuses a pair, since a wrong refusal is an outage.
const (
	Pairs    Outcome = "pairs"
	Doubtful Outcome = "doubtful"
	Fails    Outcome = "fails"
)

// Verdict is what the rules say about a producer and a consumer. Its lists are never nil.
type Verdict struct {
	// Fails are the differences that are known to break a transfer.
	Fails []engine.Mismatch `json:"fails"`
	// Doubts are the differences that may break one.
	Doubts []engine.Mismatch `json:"doubts"`
	// Unchecked names the fields, such as kv.block_size, that the rules need and a side did not give.
	Unchecked []string `json:"unchecked"`
}

// Outcome returns the verdict in one word.
func (v Verdict) Outcome() Outcome {
	switch {
	case len(v.Fails) > 0:
		return Fails
	case len(v.Doubts) > 0:
		return Doubtful
	}
	return Pairs
}

// Judge returns the verdict on two specs. It builds no links, so it is cheap enough to call for a whole fleet.
func Judge(producer, consumer *engine.Spec) Verdict {
	p := judge(producer, consumer)
	return p.verdict(p.unchecked())
}

// CanPair reports whether one engine can be the other's producer with no failure.
func CanPair(a, b *engine.Spec) bool {
	feeds := func(producer, consumer *engine.Spec) bool {
		return producer.Role.Produces() && consumer.Role.Consumes() && !judge(producer, consumer).failed()
	}
	return feeds(a, b) || feeds(b, a)
}

// A severity says what a finding takes from a pair.
type severity int

const (
	// doubted takes nothing.
	doubted severity = iota
	// unlinked is a doubt that leaves the links unknown.
	unlinked
	failing
)

type finding struct {
	engine.Mismatch
	severity severity
}

// judge applies the rules. A failure is only a doubt if some reading of what the specs leave open has no failure.
func judge(producer, consumer *engine.Spec) *pair {
	p := newPair(producer, consumer)
	p.check()
	if p.failed() && !p.failsOnField && passesOnAGuess(producer, consumer) {
		for i := range p.findings {
			p.findings[i].severity = min(p.findings[i].severity, unlinked)
		}
	}
	return p
}

func passesOnAGuess(producer, consumer *engine.Spec) bool {
	guesses := []pair{*newPair(producer, consumer)}
	for _, assume := range []func(*pair) bool{(*pair).assumeMLA, (*pair).assumeHybrid, (*pair).assumeNewest} {
		for _, guess := range guesses {
			if assume(&guess) {
				guesses = append(guesses, guess)
			}
		}
	}
	return slices.ContainsFunc(guesses[1:], func(guess pair) bool {
		guess.check()
		return !guess.failed()
	})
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
	p.newest = p.upstream != nil && (p.producerVersion.vague() || p.consumerVersion.vague())
	return p.newest
}

func (p *pair) failed() bool {
	return slices.ContainsFunc(p.findings, func(f finding) bool { return f.severity == failing })
}

func (p *pair) mismatches(severities ...severity) []engine.Mismatch {
	found := []engine.Mismatch{}
	for _, f := range p.findings {
		if slices.Contains(severities, f.severity) {
			found = append(found, f.Mismatch)
		}
	}
	return found
}

func (p *pair) verdict(unchecked []string) Verdict {
	return Verdict{Fails: p.mismatches(failing), Doubts: p.mismatches(doubted, unlinked), Unchecked: unchecked}
}

// reasons says why the pair has no links: its failures, or else the doubts that leave the links unknown.
func (p *pair) reasons() []engine.Mismatch {
	if p.failed() {
		return p.mismatches(failing)
	}
	return p.mismatches(unlinked)
}

// incompatible is the error for a pair that has reasons.
func (p *pair) incompatible() *engine.Error {
	reasons := p.reasons()
	details := make([]string, len(reasons))
	for i, r := range reasons {
		details[i] = r.Detail
	}
	what := "the engines cannot pair"
	if !p.failed() {
		what = "the engines may pair, but their links are not known"
	}
	err := engine.Errorf(engine.CodeIncompatible, "%s: %s", what, strings.Join(details, ". "))
	err.Reasons = reasons
	return err
}
