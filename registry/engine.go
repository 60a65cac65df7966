package registry

import (
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Engine is an engine at one moment. What its methods return is shared, and must not be changed.
type Engine struct{ boot *view.Boot }

// Projection selects how much of a summary is encoded.
type Projection = view.Projection

const (
	// Full lists every missing rank.
	Full = view.Full
	// Lean empties the lists that grow with the engine: missing, replicas and hosts.
	Lean = view.Lean
)

// Summary returns the engine's summary, with at most its first 64 missing ranks.
func (e Engine) Summary() *engine.Summary { return &e.boot.Summary }

// Truncated reports whether Summary leaves out some missing ranks. Encode(Full) is then not memoized.
func (e Engine) Truncated() bool { return e.boot.Truncated() }

// Encode returns the summary as JSON.
func (e Engine) Encode(p Projection) []byte { return e.boot.Encode(p) }

// FullSize returns the length of Encode(Full).
func (e Engine) FullSize() int { return e.boot.FullSize() }

// Digest changes whenever the summary does.
func (e Engine) Digest() string { return e.boot.Digest() }

// StoredSize returns about how many bytes the engine's spec and history take as JSON.
func (e Engine) StoredSize() int { return int(e.boot.Record.Size) }
