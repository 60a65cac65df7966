package view

import (
	"slices"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Projection selects how much of a summary is encoded.
type Projection int

const (
	// Full lists every missing rank.
	Full Projection = iota
	// Capped lists the first maxListedMissing missing ranks, as Boot.Summary does.
	Capped
	// Lean empties the lists that grow with the engine: missing, replicas, hosts and nodes.
	Lean
)

// encodings memoizes a boot's encoded summaries.
type encodings struct {
	cappedOnce, leanOnce, fullSizeOnce sync.Once
	capped, lean                       []byte
	digest                             string
	fullSize                           int
}

// Truncated reports whether Summary leaves out some missing ranks.
func (b *Boot) Truncated() bool {
	return len(b.Summary.Missing) > 0 && b.MissingCount > len(b.Summary.Missing)
}

// FullSummary returns the summary with all its missing ranks.
func (b *Boot) FullSummary() *engine.Summary {
	if !b.Truncated() {
		return &b.Summary
	}
	s := b.Summary
	s.Missing = slices.AppendSeq(make([]engine.Rank, 0, b.MissingCount), missingRanks(&s.Spec, b.Workers))
	return &s
}

// Encode returns the summary as JSON. The result is memoized, except the Full
// projection of a truncated summary, whose size the view's budget does not cover.
func (b *Boot) Encode(p Projection) []byte {
	switch {
	case p == Lean:
		b.leanOnce.Do(func() {
			s := b.Summary
			s.Missing, s.Replicas, s.Hosts, s.Nodes = nil, nil, nil, nil
			b.lean = store.Marshal(&s)
		})
		return b.lean
	case p == Full && b.Truncated():
		return store.Marshal(b.FullSummary())
	}
	b.cappedOnce.Do(func() {
		b.capped = store.Marshal(&b.Summary)
		b.digest = store.DigestOf(b.capped).Short()
	})
	return b.capped
}

// FullSize returns the length of Encode(Full).
func (b *Boot) FullSize() int {
	if !b.Truncated() {
		return len(b.Encode(Full))
	}
	b.fullSizeOnce.Do(func() { b.fullSize = len(b.Encode(Full)) })
	return b.fullSize
}

// Digest changes whenever the full summary does: Capped has the version, which covers the ranks.
func (b *Boot) Digest() string {
	b.Encode(Capped)
	return b.digest
}
