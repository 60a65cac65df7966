package plan_test

import (
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/plan"
)

// uncheckedCases give the unchecked fields. All but the first few have one revision, which stands in for the weights.
func uncheckedCases() []pairingCase {
	const sglang, hashed = "sglang dtype=bf16 setting=auto backend=nixl draft=none", "nixl hash=1 block=16 layout=HND"
	const nixl = "nixl mla dtype=fp8 block=16 setting=fp8 path=p compute=bf16 attention=a manager"
	pinned := []pairingCase{
		{"", "", "", "kv.dtype"},
		{"", "dtype=auto", "dtype=auto", "kv.dtype"},
		{"dtype=fp8", "", "", ""},
		{"dtype=fp8", "fabric=a", "", "kv.fabric"},
		{"dtype=fp8", "context=4096", "", "model.context_length"},
		{"dtype=fp8", "pp=2 tp=2", "pp=3", "model.layers model.kv_heads"},
		{"dtype=fp8", "pp=2 tp=2 layers=6 heads=2", "pp=3", ""},
		{"dtype=fp8 mla tp=2 dcp=2", "block=16", "", "kv.block_size"},
		{"dtype=fp8", "nixl", "sglang", ""},
		{sglang, "block=32", "", "kv.block_size"},
		{sglang, "block=32", "block=64", ""},
		{sglang + " block=1", "layout=a", "", "kv.layout"},
		{sglang + " block=1 tp=2", "", "dcp=2", "model.kv_heads model.mla"},
		{"sglang dtype=bf16 block=1", "", "", "kv.dtype_setting kv.transfer_backend kv.draft"},
		{hashed, "", "", ""},
		{hashed + " heads=2", "tp=4", "", "model.hybrid kv.engine_version"},
		{hashed + " heads=2 hybrid", "tp=4", "", ""},
		{"nixl mla dtype=fp8 block=16 setting=fp8 version=0.35.0 path=p compute=bf16 draft=none", "hash=1", "",
			"kv.attention_backend kv.hybrid_manager"},
		{nixl + " version=0.35.0 draft=eagle3", "drafter=a", "", "kv.draft_model"},
		{nixl + " version=0.36.0 draft=none", "", "", "kv.sliding_window_dtype"},
		{"nixl", "", "+skip_compat_hash", "kv.dtype kv.block_size kv.layout"},
		{"mooncake dtype=fp8 block=16 version=0.35.0", "layout=HND", "", "kv.layout"},
		{"mooncake dtype=fp8 block=16 version=0.36.0 mla", "mode=request", "", "kv.transfer_mode"},
		{"ascend dtype=fp8 block=16", "", "", ""},
	}
	for i := range pinned {
		pinned[i].shared += " revision=r"
	}
	return append([]pairingCase{
		{"dtype=fp8", "", "", ""},
		{"dtype=fp8 path=p", "", "", "model.weights"},
		{"dtype=fp8 path=p revision=main", "", "", "model.weights"},
		{"dtype=fp8", "weights=a:1", "", "model.weights"},
		{"dtype=fp8 weights=a:1", "", "", ""},
	}, pinned...)
}

func TestAVerdictNamesWhatItCouldNotCompare(t *testing.T) {
	for _, v := range uncheckedCases() {
		if got := strings.Join(plan.Judge(specs(v.shared, v.producer, v.consumer)).Unchecked, " "); got != v.reasons {
			t.Errorf("%s: got %q, want %q", v.name(), got, v.reasons)
		}
	}
}
