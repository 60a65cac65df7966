package feed_test

import (
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// newRolloutRig has a router that fails the test if it is given a prefill and a decode of two revisions.
func newRolloutRig(t *testing.T) *rig {
	r := newRig(t)
	r.router.locked(func() {
		r.router.forbidden = func(a, b worker) bool { return a.Type != b.Type && hostOf(a.URL)[1] != hostOf(b.URL)[1] }
	})
	return r
}

func (r *rig) start(names string) {
	for name := range strings.FieldsSeq(names) {
		reg := boot(name)
		reg.Spec = feed.Named(name)
		r.publish(name, reg)
	}
}

func (r *rig) logged(text string) int {
	return strings.Count(testkit.ReadFile(r.t, r.logFile.Name()), text)
}

func TestHoldIsStickyAndSaysWhyOnce(t *testing.T) {
	r := newRolloutRig(t)
	r.metrics = feed.NewMetrics()
	r.start("pB1 dB1")
	stop := r.startFeed("us", client.Filter{})
	r.expect("dB1 pB1")
	r.start("pA1 dA1")
	r.awaitMetrics("workers_fed 2", "workers_held 2")
	r.router.restart()
	r.expect("dB1 pB1")
	if n := r.logged(`held back" engine=pA1 url=http://pA1 against=dB1 reason="model.revision`); n != 1 {
		t.Errorf("pA1 was logged %d times", n)
	}

	stop()
	r.router.takeLog()
	r.startFeed("us", client.Filter{})
	r.expect("dB1 pB1")
	r.expectChanges("")
	r.start("pA2")
	r.expect("dA1 pA1 pA2")
	testkit.Check(t, r.fleet.Evict(t.Context(), "dA1", ""))
	r.expect("dB1 pB1")
}

func TestASwitchWaitsForAQueuedAddition(t *testing.T) {
	r := newRolloutRig(t)
	r.start("pA1 dA1")
	r.startFeed("us", client.Filter{})
	r.expect("dA1 pA1")
	r.router.locked(func() { r.router.stall = "http://pA2" })
	r.start("pA2")
	r.awaitLog("url=http://pA2")
	r.start("pB1 pB2 dB1 dB2")
	r.awaitLog("engine=dB2")
	r.router.locked(func() { r.router.stall = "" })
	r.expect("dB1 dB2 pB1 pB2")
}

func TestWarnFeedsEverything(t *testing.T) {
	r := newRig(t)
	r.config.Pairing = feed.Warn
	r.start("pA1 dA1 pB1")
	r.startFeed("us", client.Filter{})
	r.expect("dA1 pA1 pB1")
	r.awaitLog(`requests will fail" engine=pB1`)
}

func TestLabelsFallBackToHoldWhereTheyAreIgnored(t *testing.T) {
	r := newRolloutRig(t)
	r.config.Pairing = feed.Label
	r.start("pA1 pA2 dA1 pB1 dB1")
	r.startFeed("us", client.Filter{})
	r.awaitLog("the router ignores pool labels")
	r.expect("dA1 pA1 pA2")
}

func TestFeedsOfTwoRolesChooseOnePool(t *testing.T) {
	r := newRolloutRig(t)
	r.start("pA1 dA1")
	r.startFeed("", client.Filter{Role: engine.Prefill})
	r.startFeed("", client.Filter{Role: engine.Decode})
	r.expect("dA1 pA1")
	r.start("pB1 pB2")
	r.expect("dA1 pA1")
	r.start("dB1")
	r.expect("dB1 pB1 pB2")
	testkit.Check(t, r.fleet.Evict(t.Context(), "dB1", ""))
	r.expect("dA1 pA1")
}

func TestFilteredFeedsTakeOverWithoutARemoval(t *testing.T) {
	r := newRig(t)
	r.start("pA1 dA1 pAx dAx")
	stop := r.startFeed("", client.Filter{})
	r.expect("dA1 dAx pA1 pAx")
	stop()
	r.router.takeLog()
	r.startFeed("", client.Filter{Model: "m"})
	stop = r.startFeed("", client.Filter{Model: "x"})
	r.expect("dA1 dAx pA1 pAx")
	r.expectChanges("")

	r.start("pA2x")
	r.expect("dA1 dAx pA1 pA2x pAx")
	stop()
	testkit.Check(t, r.fleet.Evict(t.Context(), "pA2x", ""))
	testkit.Check(t, r.fleet.Evict(t.Context(), "pA1", ""))
	r.expect("dA1 dAx pA2x pAx")
}

func TestANamedOwnerDropsWhatItsNewFilterLeavesOut(t *testing.T) {
	r := newRolloutRig(t)
	r.start("pA1 dA1 pB1 dB1")
	stop := r.startFeed("us", client.Filter{Revision: "A"})
	r.expect("dA1 pA1")
	stop()
	r.startFeed("us", client.Filter{Revision: "B"})
	r.expect("dB1 pB1")
}

func TestOneOfTwoFeedsGivesWayInARouterThatMixesModels(t *testing.T) {
	r := newRig(t)
	r.start("pA1 dA1 pAx dAx")
	r.startFeed("first", client.Filter{Model: "x"})
	r.startFeed("second", client.Filter{Model: "m"})
	r.expect("dA1 dAx pA1 pAx")
	r.router.locked(func() { r.router.mixesModels = true })
	r.expect("dAx pAx")
	r.awaitLog("which this feed does not manage")
}
