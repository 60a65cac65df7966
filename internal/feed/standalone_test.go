package feed

import (
	"testing"

	"github.com/kvregistry/kvregistry/internal/fleet"
)

func TestStandaloneEnginesNeedNotAgreeWhereNothingIsPaired(t *testing.T) {
	b := newBench(Traits{MixesModels: true, PairsBoth: true})
	old, next := ready("rA1"), ready("rB1")
	old.Features, next.Features = []string{fleet.FeatureStandalone}, []string{fleet.FeatureStandalone}
	b.setTable(old, next)
	b.expect(t, "rA1 rB1")
	b.setTable(old, next, ready("pA1"), ready("dA1"))
	b.expect(t, "dA1 pA1 rA1")
}
