package chaos

import (
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/test/chaos/faults"
)

// It is not parallel: beside the other tests' clusters, a slow machine starves its etcd before any fault.
func TestPromisesHoldUnderEveryKindOfFault(t *testing.T) {
	config := Config{Binary: registrytest.Binary(t), Seed: 1, Kinds: len(faults.Kinds()), MaxHold: 1800 * time.Millisecond}
	report, err := Run(t.Context(), config)
	if report != nil {
		t.Log(report)
	}
	testkit.Check(t, err)
	if len(report.Violations) > 0 {
		t.Error("a promise was broken")
	}
	if report.FreshReads == 0 || report.StaleReads == 0 || report.RefusedToReplaced == 0 || report.Notices == 0 || report.Ordered == 0 {
		t.Error("the run left a promise untested")
	}
}

func TestMutantsStillApply(t *testing.T) {
	for _, mutant := range append(Mutants(), fastClock) {
		if _, err := mutant.overlay(t.TempDir()); err != nil {
			t.Error(err)
		}
	}
}
