package plan_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// The cases of this file give a verdict as "pairs", or as its outcome and its fields. A doubtful
// pair whose links are not known is "unlinked". Python runs them all through the shared vectors.
func verdictCases() []pairingCase {
	return slices.Concat(revisions, weights, contextLengths, hashedFields, transferModes, drafts, liftedLimits, standingLimits,
		pushedBlocks, newerReleases, releaseFeatures, openValues, newConnectors)
}

func checkVerdicts(t *testing.T, cases []pairingCase) {
	t.Helper()
	for _, v := range cases {
		p, c := specs(v.shared, v.producer, v.consumer)
		verdict, whole := plan.Judge(p, c), plan.New(p, c)
		got, found := string(verdict.Outcome()), verdict.Fails
		if verdict.Outcome() == plan.Doubtful {
			found = verdict.Doubts
			if !whole.Compatible {
				got = "unlinked"
			}
		}
		for _, m := range found {
			got += " " + strings.Fields(m.Detail)[0]
		}
		if got != v.reasons {
			t.Errorf("%s: got %q, want %q: %+v", v.name(), got, v.reasons, verdict)
		}
		checkAllAgree(t, v.name(), p, c)
	}
}

// checkAllAgree compares everything that acts on the verdict with it.
func checkAllAgree(t *testing.T, name string, p, c *engine.Spec) {
	t.Helper()
	outcome, whole := plan.Judge(p, c).Outcome(), plan.New(p, c)
	from, to := summary("p", p), summary("d", c)
	_, transferErr := plan.NewTransfer(from, to, plan.TransferOptions{CallbackURL: callback})
	for what, accepts := range map[string]bool{
		"CanPair": plan.CanPair(p, c), "NewTransfer": transferErr == nil,
		"NewPools": len(plan.NewPools([]*engine.Summary{from, to}).Pools) == 1,
	} {
		if accepts == (outcome == plan.Fails) {
			t.Errorf("%s: the verdict is %s, and %s accepts the pair: %v", name, outcome, what, accepts)
		}
	}
	_, shareErr := plan.Share(p, c, plan.Consumer, engine.Rank{})
	if whole.Verdict != outcome || whole.Compatible != (shareErr == nil) || whole.Compatible != (len(whole.Links) > 0) {
		t.Errorf("%s: the verdict is %s, the plan %+v, and the share's error %v", name, outcome, whole, shareErr)
	}
}

var revisions = []pairingCase{
	{"nixl", "revision=abc1234", "", "doubtful model.revision"},
	{"sglang weights=m:1", "", "revision=abc1234", "doubtful model.revision"},
	{"nixl", "revision=main", "", "pairs"},
	{"nixl", "revision=main", "revision=abc1234", "fails model.revision"},
	{"nixl weights=m:1", "revision=a", "revision=b", "fails model.revision"},
}

func TestARevisionOnOneSideIsADoubtAndServes(t *testing.T) { checkVerdicts(t, revisions) }

var weights = []pairingCase{
	{"sglang", "weights=m:1", "weights=m:1", "pairs"},
	{"sglang", "weights=m:1", "weights=m:2", "fails model.weights"},
	{"sglang version=9.0.0", "weights=m:1", "weights=m:2", "fails model.weights"},
	{"sglang revision=main", "weights=m:1", "weights=m:2", "fails model.weights"},
	{"sglang", "weights=m:1 revision=a", "weights=m:2", "fails model.weights"},
	{"sglang revision=a", "weights=m:1", "weights=m:2", "doubtful model.weights"},
	{"sglang", "weights=m:1", "weights=n:1", "doubtful model.weights"},
	{"sglang", "weights=m:1", "", "pairs"},
	{"sglang", "weights=1", "weights=2", "fails model.weights"},
	{"sglang", "weights=1", "weights=m:1", "doubtful model.weights"},
}

func TestOtherWeightsFailUnlessOneRevisionVouchesForThem(t *testing.T) { checkVerdicts(t, weights) }

var contextLengths = []pairingCase{
	{"sglang", "context=4096", "context=32768", "doubtful model.context_length"},
	{"nixl", "context=32768", "context=4096", "doubtful model.context_length"},
	{"sglang context=4096", "", "", "pairs"},
}

func TestAnotherContextLengthIsADoubtAndNeverARefusal(t *testing.T) { checkVerdicts(t, contextLengths) }

var hashedFields = []pairingCase{
	{"nixl", "manager", "manager=false", "fails kv.hybrid_manager"},
	{"nixl-push version=9.0.0", "manager=false", "manager", "fails kv.hybrid_manager"},
	{"nixl draft=eagle3", "drafter=org/a", "drafter=org/b", "fails kv.draft_model"},
	{"nixl draft=eagle3", "drafter=org/a@1", "drafter=org/a", "fails kv.draft_model"},
	{"nixl", "window=none", "window=fp8", "fails kv.sliding_window_dtype"},
	{"nixl", "version=0.36.0", "version=0.36.0+cu130", "fails kv.engine_version"},
	{"nixl", "manager drafter=a", "manager=false drafter=b +skip_compat_hash", "pairs"},
	{"sglang", "manager drafter=a", "manager=false drafter=b", "pairs"},
	{"sglang", "dtype=bfloat16", "dtype=bf16", "doubtful kv.dtype"},
	{"nixl", "dtype=fp8", "dtype=fp8_e4m3", "doubtful kv.dtype"},
	{"sglang", "setting=bf16", "setting=bfloat16", "fails kv.dtype_setting"},
}

func TestWhatAHandshakeHashesMustBeEqual(t *testing.T) { checkVerdicts(t, hashedFields) }

var transferModes = []pairingCase{
	{"mooncake version=0.36.0", "mode=layerwise", "mode=request", "fails kv.transfer_mode"},
	{"mooncake version=9.0.0", "mode=request", "mode=layerwise", "fails kv.transfer_mode"},
	{"mooncake", "mode=layerwise version=0.36.0", "version=0.35.0", "fails kv.transfer_mode"},
	{"mooncake version=0.36.0", "", "mode=layerwise", "doubtful kv.transfer_mode"},
	{"mooncake", "mode=request version=0.36.0", "version=0.35.0", "pairs"},
	{"mooncake version=0.36.0 mode=layerwise pp=2 layers=4", "split=1,3", "", "pairs"},
	{"mooncake version=0.36.0 mode=layerwise pp=2", "", "", "unlinked parallel.pp"},
}

func TestMooncakesTransferModeMustBeEqual(t *testing.T) { checkVerdicts(t, transferModes) }

var drafts = []pairingCase{
	{"mooncake version=0.35.0", "draft=none", "draft=dflash", "fails kv.draft"},
	{"mooncake-pull version=0.36.0", "draft=mtp", "draft=dspark", "fails kv.draft"},
	{"mooncake version=0.36.0", "draft=none", "draft=mtp", "pairs"},
	{"mooncake version=0.36.0", "draft=mtp", "draft=none", "doubtful kv.draft"},
}

func TestAMooncakeConsumerNeedsTheDraftKVThatItReads(t *testing.T) { checkVerdicts(t, drafts) }

// liftedLimits has each layout twice: on vLLM 0.35.0, which refuses it, and on 0.36.0.
var liftedLimits = func() (cases []pairingCase) {
	for _, v := range []pairingCase{
		{"nixl heads=4 hybrid=false", "tp=8", "tp=4", "parallel.tp"},
		{"nixl heads=4 hybrid=false", "tp=8", "", "parallel.tp"},
		{"nixl-push heads=4 hybrid=false", "", "tp=8", "parallel.tp"},
		{"nixl heads=4 hybrid", "pp=2", "", "parallel.pp"},
		{"nixl-push heads=4 hybrid", "pp=2", "", "parallel.pp"},
		{"nixl heads=8 hybrid=false", "tp=2 block=16", "block=32", "kv.block_size"},
		{"nixl heads=8 layout=LBNHC", "tp=2", "tp=4", "kv.layout"},
		{"nixl-push heads=8 layout=LBNHC", "tp=4", "tp=2", "kv.layout"},
		{"nixl heads=2 tp=2", "layout=HND", "layout=NHD", "kv.layout"},
		{"nixl-push mla tp=2 dcp=2", "", "", "parallel.dcp"},
	} {
		cases = append(cases, pairingCase{v.shared + " version=0.35.0", v.producer, v.consumer, "fails " + v.reasons},
			pairingCase{v.shared + " version=0.36.0", v.producer, v.consumer, "pairs"})
	}
	return cases
}()

func TestLayoutsThatANewerVLLMServesPairOnIt(t *testing.T) { checkVerdicts(t, liftedLimits) }

var standingLimits = []pairingCase{
	{"nixl version=0.36.0 mla hybrid", "pp=2", "", "fails parallel.pp"},
	{"nixl version=0.36.0 heads=8", "layout=HND", "layout=NHD", "fails kv.layout"},
	{"nixl version=0.36.0 heads=8 hybrid", "layout=HND", "layout=NHD +permute_local_kv", "fails kv.layout"},
	{"nixl version=0.36.0 heads=8 hybrid=false layout=LHBNC", "block=16", "block=32", "fails kv.block_size"},
	{"nixl-push version=0.36.0 mla", "layout=HND", "layout=NHD", "fails kv.layout"},
	{"nixl-push version=0.36.0 mla tp=2", "dcp=2", "", "fails parallel.dcp"},
	{"nixl-push version=0.36.0 mla dcp=4", "tp=2 pcp=2", "tp=4", "fails parallel.dcp"},
	{"nixl-push version=0.36.0 heads=8 hybrid", "pp=2", "tp=2", "fails parallel.pp"},
	{"nixl-push version=0.36.0 heads=8 hybrid=false layout=BLHNC", "pp=2", "", "fails kv.layout"},
}

func TestWhatTheNewestVLLMStillRefusesFails(t *testing.T) { checkVerdicts(t, standingLimits) }

var pushedBlocks = []pairingCase{
	{"nixl-push version=0.33.0", "block=32", "block=16", "pairs"},
	{"nixl-push version=0.34.0", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.35.0", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.36.0", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.36.0 hybrid", "block=400", "block=528", "fails kv.block_size"},
	{"nixl-push", "block=32", "block=16", "doubtful kv.block_size"},
}

func TestAPushNeedsEqualBlocksWhereUpstreamDoes(t *testing.T) { checkVerdicts(t, pushedBlocks) }

var newerReleases = []pairingCase{
	{"nixl-push version=0.36.0+cu130", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.36.0+devel", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=v0.36.0rc2", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.36.0.post1", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.36", "block=32", "block=16", "fails kv.block_size"},
	{"nixl-push version=0.100.0", "block=32", "block=16", "doubtful kv.block_size"},
	{"nixl-push version=9.0.0rc1+cpu", "block=32", "block=16", "doubtful kv.block_size"},
	{"nixl-push version=0.35.1rc1.dev45+g1a2b3c4", "block=32", "block=16", "doubtful kv.block_size"},
	{"nixl version=9.0.0 mla hybrid", "pp=2", "", "doubtful parallel.pp"},
	{"nixl version=9.0.0", "tp=2", "tp=3", "unlinked parallel.tp"},
	{"nixl version=9.0.0", "", "pcp=2", "unlinked parallel.pcp"},
	{"sglang version=1.0.1 layers=4", "pp=4", "pp=2", "fails parallel.pp"},
	{"sglang layers=4", "pp=4 version=1.0.1", "pp=2 version=9.0.0", "doubtful parallel.pp"},
	{"ascend version=0.35.0", "", "tp=2", "fails parallel.tp"},
	{"ascend version=9.0.0", "", "tp=2", "unlinked parallel.tp"},
	// These corrupt, hang or end the consumer.
	{"nixl version=9.0.0", "dtype=fp8", "dtype=bf16", "fails kv.dtype"},
	{"mooncake version=9.0.0", "block=16", "block=32", "fails kv.block_size"},
	{"sglang version=9.0.0", "block=16", "block=32", "fails kv.block_size"},
	{"sglang version=9.0.0", "tp=2", "tp=3", "fails parallel.tp"},
	{"generic version=9.0.0", "", "pcp=2", "fails parallel.pcp"},
}

func TestALoudLimitIsADoubtOnAReleaseThatWasNotChecked(t *testing.T) { checkVerdicts(t, newerReleases) }

var releaseFeatures = []pairingCase{
	{"nixl mla tp=2 version=0.28.0", "dcp=2", "", "fails parallel.dcp"},
	{"nixl mla tp=2 version=0.29.0", "dcp=2", "", "pairs"},
	{"generic mla tp=2 version=0.36.0", "dcp=2", "", "fails parallel.dcp"},
	{"nixl version=0.34.0", "pp=2", "", "fails parallel.pp"},
	{"nixl version=0.34.0 +pipeline_pull", "pp=2", "", "pairs"},
	{"nixl version=0.35.0", "pp=2", "", "pairs"},
	{"nixl version=0.1.dev9000+g1a2b3c4", "pp=2", "", "unlinked parallel.pp"},
	{"nixl +layer_views version=0.35.0 heads=4 hybrid=false", "tp=8", "", "fails parallel.tp"},
	{"mooncake heads=2 layers=4 version=0.30.0", "tp=4 pp=4", "pp=2", "pairs"},
	{"mooncake heads=2 layers=4 version=0.30.0", "tp=4 pp=4", "pp=2 version=0.29.0", "fails parallel.tp parallel.pp"},
	{"ascend mla tp=2 version=0.23.0", "", "dcp=2", "fails parallel.dcp"},
	{"ascend mla tp=2 version=0.35.0", "", "dcp=2", "pairs"},
	{"sglang heads=8 version=0.5.23", "tp=2 +kv_sharding", "tp=8", "pairs"},
	{"sglang heads=8 version=1.0.1", "tp=2 +kv_sharding", "tp=8", "fails parallel.tp"},
}

func TestWhatAReleaseCanDoFollowsFromItsVersion(t *testing.T) { checkVerdicts(t, releaseFeatures) }

var openValues = []pairingCase{
	{"nixl heads=2 version=0.35.0", "tp=4", "", "unlinked parallel.tp"},
	{"nixl heads=2 hybrid=false", "tp=4", "", "unlinked parallel.tp"},
	{"nixl heads=2", "block=544", "block=272", "unlinked kv.block_size"},
	{"nixl heads=2 hybrid=false", "block=544", "block=272", "fails kv.block_size"},
	{"nixl", "pp=2", "+permute_local_kv", "unlinked parallel.pp"},
	{"nixl version=nightly", "pp=2", "", "unlinked parallel.pp"},
	{"nixl tp=2", "dcp=2", "", "unlinked parallel.dcp"},
	{"nixl tp=2 mla=false", "dcp=2", "", "fails parallel.dcp"},
	{"mooncake heads=2", "tp=4", "", "unlinked parallel.tp"},
	{"ascend mla tp=2", "", "dcp=2", "unlinked parallel.dcp"},
	{"nixl", "block=32", "block=16", "fails kv.block_size"},
	{"", "nixl", "", "unlinked connector"},
	{"", "", "sglang", "unlinked connector"},
	{"", "nixl", "sglang", "fails connector"},
	{"sglang layers=5 pp=2", "split=2,3", "", "unlinked parallel.pp_layers[0]"},
	{"sglang layers=5 pp=2", "split=2,3", "split=3,2", "fails parallel.pp_layers[0]"},
}

func TestARefusalIsAFailureOnlyIfNothingUnsaidCouldLiftIt(t *testing.T) { checkVerdicts(t, openValues) }

var newConnectors = []pairingCase{
	{"mooncake-pull heads=2 layers=4", "tp=4 pp=4", "pp=2", "pairs"},
	{"mooncake-pull", "block=16", "block=32", "fails kv.block_size"},
	{"", "mooncake", "mooncake-pull", "fails connector"},
	{"ascend-hybrid mla", "tp=4 pcp=2", "", "pairs"},
	{"ascend-hybrid mla", "tp=4 pp=2", "tp=4", "pairs"},
	{"ascend-hybrid mla", "", "tp=2", "fails parallel.tp"},
	{"ascend-hybrid hybrid", "tp=2", "", "fails parallel.tp"},
	{"ascend-hybrid mla tp=2 dcp=2", "", "", "fails parallel.dcp"},
	{"ascend-hybrid", "pp=2 pcp=2", "", "fails parallel.pp"},
	{"ascend-hybrid pp=2", "", "", "fails parallel.pp"},
	{"ascend-hybrid", "block=32", "block=128", "fails kv.block_size"},
}

func TestMooncakePullAndAscendHybridHaveRules(t *testing.T) { checkVerdicts(t, newConnectors) }

func TestEveryFieldThatMustBeEqualFailsAPairThatDiffersInIt(t *testing.T) {
	const base = "layers=4 heads=2 mla=false hybrid=false dtype=a hash=a fabric=a setting=a backend=a version=a path=a compute=a " +
		"attention=a draft=a drafter=a manager=false window=a mode=a"
	other := strings.NewReplacer("=a", "=b", "=false", "", "=4", "=8", "=2", "=4").Replace(base)
	for _, connector := range engine.Connectors() {
		p, c := specs(string(connector), base, other)
		fails := plan.Judge(p, c).Fails
		for _, f := range plan.Fields() {
			named := slices.ContainsFunc(fails, func(m engine.Mismatch) bool { return strings.HasPrefix(m.Detail, f.Name+" is ") })
			if want := f.Equal && (f.Connectors == nil || slices.Contains(f.Connectors, connector)); named != want {
				t.Errorf("%s: %s is %q and %q, and is named: %v", connector, f.Name, f.Value(p), f.Value(c), named)
			}
		}
	}
}
