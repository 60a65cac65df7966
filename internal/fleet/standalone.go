package fleet

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// FeatureStandalone marks an engine that has no connector to other engines, such as a plain `vllm serve`.
const FeatureStandalone = "standalone"

// IsStandalone reports whether the engine serves whole requests by itself, and is never a side of a pair.
func IsStandalone(s *engine.Spec) bool {
	return s.Role == engine.Both && slices.Contains(s.Features, FeatureStandalone)
}
