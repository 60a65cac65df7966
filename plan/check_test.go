package plan_test

import (
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// A pairingCase is a pair and its reasons, each as "code field", joined by commas.
type pairingCase struct{ shared, producer, consumer, reasons string }

func (v pairingCase) name() string { return v.shared + " | " + v.producer + " | " + v.consumer }

func pairingCases() []pairingCase {
	return []pairingCase{
		{"", "", "", ""},
		{"role=both", "", "", ""},
		{"", "generic", "", ""},
		{"", "role=decode", "", "role_mismatch role"},
		{"", "", "role=prefill", "role_mismatch role"},
		{"", "nixl pp=2", "sglang", "connector_mismatch connector"},
		{"from-a-newer-registry", "", "", "unsupported connector"},
		{"", "name=a", "name=\"b\\é", "model_mismatch model.name"},
		{"", "revision=a", "revision=b", "model_mismatch model.revision"},
		{"", "layers=4 heads=8 mla dtype=fp8 hash=1", "", ""},
		{"", "fabric=a", "", ""},
		{"fabric=a", "", "", ""},
		{"", "fabric=a", "fabric=b", "kv_mismatch kv.fabric"},
		{"", "layers=4 heads=8 mla dtype=fp8 hash=1", "layers=5 heads=4 mla=false dtype=bf16 hash=2",
			"model_mismatch model.layers,model_mismatch model.kv_heads,model_mismatch model.mla,kv_mismatch kv.dtype,kv_mismatch kv.hash"},
		{"", "pp=2 split=1,2", "layers=4", "model_mismatch model.layers"},
		{"", "tp=2", "tp=3", "tp_not_divisible parallel.tp"},
		{"heads=8", "tp=3", "tp=6", "unsupported parallel.tp"},
		{"heads=8 tp=3", "", "", ""},
		{"", "", "pcp=2", "consumer_pcp parallel.pcp"},
		{"", "pp=2", "pp=3", "pp_mismatch parallel.pp"},
		{"", "pp=2 layers=3", "pp=3", ""},
		{"", "layers=2", "pp=3", "pp_mismatch parallel.pp"},
		{"", "block=32 layout=NHD tp=2", "block=24 layout=HND", ""},

		{"tp=2 mla", "dcp=2", "", "dcp_mismatch parallel.dcp"},
		{"tp=2 mla", "dcp=2 +unequal_dcp", "", "dcp_mismatch parallel.dcp"},
		{"heads=8 dcp=2", "tp=4", "tp=2", "dcp_mismatch parallel.dcp"},
		{"heads=2 dcp=2", "tp=4", "tp=8", ""},
		{"mla tp=2 dcp=2", "block=16", "block=32", "kv_mismatch kv.block_size"},
		{"+unequal_dcp heads=8", "tp=2 pcp=2", "tp=4", ""},
		{"+unequal_dcp tp=2 dcp=2 heads=1", "", "", "dcp_mismatch parallel.dcp"},
		{"+unequal_dcp mla", "pcp=2", "tp=2 dcp=2", "dcp_mismatch parallel.dcp"},
		{"+unequal_dcp mla", "tp=2 pcp=2 dcp=4", "tp=4 dcp=4", "dcp_mismatch parallel.dcp"},
		{"+unequal_dcp mla", "pcp=4 dcp=2", "tp=4", "dcp_mismatch parallel.dcp"},
		{"+unequal_dcp mla tp=4", "dcp=2", "", "dcp_mismatch parallel.dcp"},
		{"+unequal_dcp mla tp=4", "", "dcp=2", "dcp_mismatch parallel.dcp"},
		{"+unequal_dcp mla", "pcp=2 dcp=2", "tp=3 dcp=3", "dcp_mismatch parallel.dcp,tp_not_divisible parallel.pcp"},

		{"nixl", "pp=2", "", "pp_mismatch parallel.pp"},
		{"nixl", "", "pp=2", "pp_mismatch parallel.pp"},
		{"nixl +pipeline_pull layout=HND", "pp=2", "", ""},
		{"nixl +pipeline_pull pp=2", "", "", "pp_mismatch parallel.pp"},
		{"nixl +pipeline_pull mla tp=2 dcp=2", "pp=2", "", "pp_mismatch parallel.pp"},
		{"nixl +pipeline_pull layout=BLHNC", "pp=2", "", "kv_mismatch kv.layout"},
		{"nixl heads=2", "tp=4", "tp=2", "replicated_heads parallel.tp"},
		{"nixl", "block=16", "block=32", ""},
		{"nixl", "block=32", "block=16", "kv_mismatch kv.block_size"},
		{"nixl", "block=16 tp=2", "block=32", "kv_mismatch kv.block_size"},
		{"nixl mla", "block=16 tp=2 layout=NHD", "block=32 layout=HND", ""},
		{"nixl mla tp=2 dcp=2", "block=16", "block=32", "kv_mismatch kv.block_size"},
		{"nixl", "layout=hnd", "layout=LBHNC", ""},
		{"nixl", "layout=HND", "layout=NHD", "kv_mismatch kv.layout"},
		{"nixl", "layout=HND", "layout=NHD tp=2 +permute_local_kv", ""},
		{"nixl +permute_local_kv", "layout=NHD", "layout=HND", "kv_mismatch kv.layout"},
		{"nixl layout=NHD", "", "tp=2", "kv_mismatch kv.layout"},

		{"nixl-push", "pp=2 pcp=2", "", ""},
		{"nixl-push pp=2", "", "", "pp_mismatch parallel.pp"},
		{"nixl-push mla tp=2 dcp=2", "", "", "dcp_mismatch parallel.dcp"},
		{"nixl-push heads=2", "tp=2", "tp=4", "replicated_heads parallel.tp"},
		{"nixl-push", "block=32", "block=16", ""},
		{"nixl-push", "block=16", "block=32", "kv_mismatch kv.block_size"},
		{"nixl-push", "block=32", "block=16 tp=2", "kv_mismatch kv.block_size"},

		{"mooncake heads=2", "tp=4", "", "replicated_heads parallel.tp"},
		{"mooncake heads=2", "tp=4 +replicated_heads", "", "replicated_heads parallel.tp"},
		{"mooncake heads=2 +replicated_heads", "tp=4", "", ""},
		{"mooncake heads=2", "tp=2", "tp=4", "replicated_heads parallel.tp"},
		{"mooncake heads=2 layout=NHD", "tp=4", "tp=2", ""},
		{"mooncake heads=2 layout=NHD", "tp=2", "", "kv_mismatch kv.layout"},
		{"mooncake", "block=16", "block=32", "kv_mismatch kv.block_size"},
		{"mooncake", "pcp=2", "", "unsupported parallel.pcp"},
		{"mooncake mla tp=2", "dcp=2", "", "dcp_mismatch parallel.dcp"},
		{"mooncake mla tp=2 dcp=2", "", "", ""},
		{"mooncake mla dcp=2", "tp=2", "tp=4", "unsupported parallel.tp"},
		{"mooncake layers=8", "pp=4", "", ""},
		{"mooncake layers=8", "pp=4", "pp=2", "pp_mismatch parallel.pp"},
		{"mooncake layers=8 pp=2", "split=3,5", "", "pp_mismatch parallel.pp_layers[0]"},
		{"mooncake layers=8 pp=2", "split=4,4", "", ""},

		{"flagcx heads=8", "tp=4", "tp=2", ""},
		{"flagcx heads=2 +replicated_heads", "tp=4", "", "replicated_heads parallel.tp"},
		{"flagcx pp=2", "", "", "pp_mismatch parallel.pp"},

		{"ascend", "tp=2", "tp=4", "tp_not_divisible parallel.tp"},
		{"ascend", "pp=2", "", ""},
		{"ascend pp=2", "", "", "pp_mismatch parallel.pp"},
		{"ascend", "pp=2 pcp=2", "", "pp_mismatch parallel.pp"},
		{"ascend mla", "pp=2 tp=2 dcp=2", "", "unsupported parallel.pp"},
		{"ascend mla", "tp=3", "tp=2", "unsupported parallel.tp"},
		{"ascend mla", "tp=2", "tp=3", "tp_not_divisible parallel.tp"},
		{"ascend mla tp=2", "", "dcp=2", "dcp_mismatch parallel.dcp"},
		{"ascend +pcp_replicas mla tp=2", "", "dcp=2", ""},
		{"ascend +pcp_replicas heads=1 tp=2", "", "dcp=2", "dcp_mismatch parallel.dcp"},
		{"ascend +pcp_replicas mla tp=2", "block=16 pcp=2", "block=32 dcp=2", "kv_mismatch kv.block_size"},
		{"ascend +pcp_replicas mla tp=4", "dcp=2", "dcp=4", ""},
		{"ascend +pcp_replicas mla tp=4", "dcp=2 block=16", "dcp=4 block=32", "kv_mismatch kv.block_size"},
		{"ascend +pcp_replicas mla tp=6", "dcp=2", "dcp=3", "dcp_mismatch parallel.dcp"},
		{"ascend +pcp_replicas heads=8 tp=2", "pcp=2 dcp=2", "", ""},
		{"ascend mla tp=4", "dcp=2", "dcp=4", "dcp_mismatch parallel.dcp"},
		{"ascend mla tp=4", "dcp=2 pcp=2", "dcp=4", ""},
		{"ascend heads=4 tp=4 dcp=2", "", "", "unsupported parallel.dcp"},
		{"ascend", "block=32", "block=16", ""},
		{"ascend", "block=32", "block=48", "unsupported kv.block_size"},
		{"ascend", "block=32 pcp=2", "block=48", "kv_mismatch kv.block_size"},
		{"ascend mla tp=4 dcp=2", "block=16", "block=32", "kv_mismatch kv.block_size"},
		{"ascend mla tp=4", "block=32 dcp=4", "block=16 dcp=2", "kv_mismatch kv.block_size"},
		{"ascend mla tp=4", "block=16 dcp=4", "block=32 dcp=2", ""},

		{"ascend-layerwise", "tp=2", "tp=4", "tp_not_divisible parallel.tp"},
		{"ascend-layerwise", "pp=2", "", "unsupported parallel.pp"},
		{"ascend-layerwise mla tp=2", "dcp=2", "", "dcp_mismatch parallel.dcp"},
		{"ascend-layerwise mla", "tp=6 dcp=2", "tp=2", "unsupported parallel.dcp"},
		{"ascend-layerwise", "block=16", "block=32", ""},
		{"ascend-layerwise", "block=32", "block=16", "kv_mismatch kv.block_size"},
		{"ascend-layerwise", "block=16 pcp=2", "block=32", "kv_mismatch kv.block_size"},

		{"sglang heads=2", "tp=8 pp=2 pcp=2", "", ""},
		{"sglang", "block=1", "block=64", "kv_mismatch kv.block_size"},
		{"sglang mla", "layout=a", "layout=b", "kv_mismatch kv.layout"},
		{"sglang", "", "pp=2", "pp_mismatch parallel.pp"},
		{"sglang pp=2", "split=2,3", "split=3,2", "pp_mismatch parallel.pp_layers[0]"},
		{"sglang mla", "tp=2", "tp=4 dcp=4", ""},
		{"sglang mla tp=2", "dcp=2", "", "dcp_mismatch parallel.dcp"},
		{"sglang mla dcp=2", "tp=2", "tp=4", "dcp_mismatch parallel.tp"},
		{"sglang tp=2", "", "dcp=2", "dcp_mismatch parallel.dcp"},
		{"sglang mla tp=2", "pcp=2", "dcp=2", "dcp_mismatch parallel.dcp"},
		{"sglang mla tp=2", "+kv_sharding", "dcp=2", "dcp_mismatch parallel.dcp"},
		{"sglang mla", "tp=2 +kv_sharding", "", "tp_not_divisible parallel.tp"},
		{"sglang heads=8", "tp=2 +kv_sharding", "tp=8", ""},
		{"sglang heads=8", "tp=2 +kv_sharding", "tp=8 +kv_sharding_any_model", "tp_not_divisible parallel.tp"},
		{"sglang mla", "pcp=8 +layer_split", "", ""},
		{"sglang mla", "pcp=2 pp=2 +layer_split", "", "unsupported parallel.pcp"},
		{"sglang mla hybrid", "pcp=2 +all_cp_ranks", "", ""},
		{"sglang", "block=32", "block=64", "kv_mismatch kv.block_size"},
		{"sglang", "block=32", "", ""},
		{"sglang layers=5 pp=2", "split=2,3", "", "pp_mismatch parallel.pp_layers[0]"},
		{"sglang", "pcp=2 +all_cp_ranks", "", "unsupported parallel.pcp"},
		{"sglang", "pcp=2 +kv_sharding", "+all_cp_ranks", ""},

		{"", "hybrid", "hybrid=false", "model_mismatch model.hybrid"},
		{"nixl heads=2", "tp=4 hybrid", "", ""},
		{"nixl heads=2 hybrid", "tp=4 block=272", "tp=2 block=544", ""},
		{"nixl heads=2 hybrid", "tp=4 block=16", "tp=2 block=32", ""},
		{"nixl heads=2 hybrid", "tp=4 block=16", "block=32", "kv_mismatch kv.block_size"},
		{"nixl heads=2 hybrid=false", "tp=4", "tp=2", "replicated_heads parallel.tp"},
		{"nixl hybrid +pipeline_pull", "pp=2", "", "pp_mismatch parallel.pp"},
		{"nixl-push hybrid", "pp=2", "", "pp_mismatch parallel.pp"},
		{"nixl mla hybrid tp=2 +unequal_dcp", "dcp=2", "", "dcp_mismatch parallel.dcp"},
		{"mooncake heads=2 hybrid +replicated_heads", "tp=4", "tp=2", "replicated_heads parallel.tp"},
		{"flagcx heads=2 hybrid", "tp=4", "", "replicated_heads parallel.tp"},
		{"mooncake heads=2 hybrid", "tp=2", "", ""},
		{"mooncake", "", "pcp=2", "unsupported parallel.pcp"},
		{"mooncake heads=2", "layout=HND", "layout=NHD", "kv_mismatch kv.layout"},
		{"mooncake heads=2 tp=2", "layout=HND", "layout=NHD", "unsupported kv.layout"},
		{"mooncake heads=2", "layout=HND", "layout=BLHNC", "unsupported kv.layout"},

		{"nixl", "dtype=bfloat16", "dtype=bf16", ""},
		{"sglang", "dtype=bfloat16", "dtype=BFloat16", ""},
		{"mooncake", "dtype=bfloat16", "dtype=torch.bfloat16", ""},
		{"mooncake", "dtype=fp8", "dtype=fp8_e4m3", ""},
		{"", "dtype=half", "dtype=FP16", ""},
		{"", "dtype=float", "dtype=fp32", ""},
		{"", "dtype=float8_e4m3fn", "dtype=fp8", ""},
		{"", "dtype=float8_e5m2", "dtype=fp8_e5m2", ""},
		{"", "dtype=fp8", "dtype=fp8_e5m2", "kv_mismatch kv.dtype"},
		{"", "dtype=auto", "dtype=fp8", ""},
		{"sglang setting=auto", "dtype=bfloat16", "dtype=bf16", ""},
		{"sglang dtype=bf16", "setting=auto backend=nixl draft=none version=1", "setting=bf16 backend=mooncake draft=DFLASH version=2",
			"kv_mismatch kv.dtype_setting,kv_mismatch kv.transfer_backend,kv_mismatch kv.draft"},
		{"nixl", "setting=auto version=1 path=/a compute=bf16 attention=A draft=none", "setting=fp8 version=2 path=/b compute=half attention=B draft=mtp",
			"kv_mismatch kv.dtype_setting,kv_mismatch kv.engine_version,kv_mismatch kv.model_path," +
				"kv_mismatch kv.model_dtype,kv_mismatch kv.attention_backend,kv_mismatch kv.draft"},
		{"nixl", "compute=bf16 attention=a draft=mtp", "compute=bfloat16 attention=A draft=MTP", ""},
		{"nixl hash=1", "path=/a", "path=/b", ""},
		{"nixl", "path=/a hash=1", "path=/b hash=2 +skip_compat_hash", ""},
		{"nixl-push", "path=/a", "path=/b +skip_compat_hash", "kv_mismatch kv.model_path"},
		{"nixl-push", "path=/a +skip_compat_hash", "path=/b", ""},
		{"mooncake", "version=1 setting=auto", "version=2 setting=bfloat16", ""},
		{"", "nixl", "", "connector_mismatch connector"},
		{"nixl version=0.33.0", "pp=2", "", "pp_mismatch parallel.pp"},
	}
}

func TestEveryReasonIsGivenWithItsField(t *testing.T) {
	for _, v := range pairingCases() {
		var got []string
		for _, r := range plan.New(specs(v.shared, v.producer, v.consumer)).Reasons {
			got = append(got, r.Code+" "+strings.Fields(r.Detail)[0])
		}
		if strings.Join(got, ",") != v.reasons {
			t.Errorf("%s: got %q, want %q", v.name(), got, v.reasons)
		}
	}
}

func TestADetailNamesTheFieldAndBothValues(t *testing.T) {
	for _, test := range []struct {
		producer, consumer string
		want               engine.Mismatch
	}{
		{"revision=b968826", "revision=0a1b2c3", engine.Mismatch{Code: "model_mismatch",
			Detail: `model.revision is "b968826" on the producer and "0a1b2c3" on the consumer: they must be equal`}},
		{"name=", "", engine.Mismatch{Code: "model_mismatch",
			Detail: `model.name is absent on the producer and "m" on the consumer: they must be equal`}},
		{"block=32", "block=16", engine.Mismatch{Code: "kv_mismatch",
			Detail: "kv.block_size is 32 on the producer and 16 on the consumer: nixl needs the consumer's to be a multiple of the producer's"}},
	} {
		got := plan.New(specs("nixl", test.producer, test.consumer))
		if got.Compatible || len(got.Links) > 0 || len(got.Reasons) != 1 || got.Reasons[0] != test.want {
			t.Errorf("%s to %s: got %+v, want only %+v", test.producer, test.consumer, got, test.want)
		}
	}
}

func TestTwoRevisionsServeSideBySide(t *testing.T) {
	for _, from := range []string{"old", "new"} {
		for _, to := range []string{"old", "new"} {
			p, c := specs("nixl", "revision="+from, "revision="+to)
			_, err := plan.NewTransfer(summary("p", p), summary("d", c), plan.TransferOptions{})
			if (err == nil) != (from == to) {
				t.Errorf("revision %s to %s: error %v", from, to, err)
			}
		}
	}
}

func TestCanPairTriesBothDirections(t *testing.T) {
	for _, c := range []struct {
		a, b string
		want bool
	}{
		{"role=prefill", "role=decode", true},
		{"role=both", "role=decode", true},
		{"role=prefill", "role=prefill", false},
		{"role=decode", "role=decode", false},
		{"role=prefill", "role=decode name=other", false},
		{"role=prefill revision=a", "role=decode", true},
		{"mooncake role=prefill pcp=2", "mooncake role=decode", true},
		// Ascend's producer needs the larger TP size, so these pair in one direction at most.
		{"ascend role=both tp=4", "ascend role=both tp=2", true},
		{"ascend role=decode tp=4", "ascend role=both tp=2", false},
	} {
		a, b := spec(c.a), spec(c.b)
		if plan.CanPair(a, b) != c.want || plan.CanPair(b, a) != c.want {
			t.Errorf("%q and %q: want %v in either order", c.a, c.b, c.want)
		}
	}
}
