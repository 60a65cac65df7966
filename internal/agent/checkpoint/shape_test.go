package checkpoint_test

import (
	"os"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// expectOfBoth gives each config 8 layers, and reads it for vLLM and for SGLang.
func expectOfBoth(t *testing.T, factsByMembers map[string]string) {
	t.Helper()
	for members, facts := range factsByMembers {
		folder := stocktest.WithConfig(t, `{"num_hidden_layers": 8, `+members+`}`)
		for _, command := range []string{"vllm serve ", "sglang serve "} {
			stocktest.Expect(t, stocktest.Read(t, command+folder), command+members, facts)
		}
	}
}

func TestAModelIsAHybridOnlyIfSomeLayerKeepsAState(t *testing.T) {
	const yes, no, unknown = "model.hybrid=true", "model.hybrid=false", "model.hybrid="
	expectOfBoth(t, map[string]string{
		`"model_type": "minimax_m2", "attn_type_list": [1, 1, 1]`:                              no,
		`"model_type": "minimax_m1", "attn_type_list": [0, 0, 1]`:                              yes,
		`"attn_type_list": [1, 2]`:                                                             unknown,
		`"layer_types": ["sliding_attention", "full_attention"], "full_attention_interval": 2`: no,
		`"layer_types": ["linear_attention", "full_attention"]`:                                yes,
		`"layer_types": ["a_new_kind"]`:                                                        unknown,
		`"model_type": "granitemoehybrid", "mamba_d_state": 256, "layer_types": ["attention"]`: no,
		`"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]`:              yes,
		`"model_type": "lfm2", "conv_L_cache": 3, "layer_types": ["full_attention"]`:           unknown,
		`"model_type": "lfm2", "conv_L_cache": 3, "full_attn_idxs": [2]`:                       yes,
		`"model_type": "falcon_h1", "layer_types": ["attention"]`:                              yes,
		`"model_type": "mamba2", "state_size": 128`:                                            yes,
		`"mamba_d_state": 1, "time_step_limit": [0.0, Infinity]`:                               yes,
		`"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*"`:                        yes,
		`"model_type": "nemotron_h", "hybrid_override_pattern": "*-*-"`:                        unknown,
		`"model_type": "qwen3_next", "full_attention_interval": 4`:                             yes,
		`"model_type": "qwen3_next", "full_attention_interval": 1`:                             unknown,
		`"linear_attn_config": {"kda_layers": [1]}`:                                            yes,
		`"linear_attn_config": {"kda_layers": []}`:                                             unknown,
		`"model_type": "bailing_hybrid", "layer_group_size": 8`:                                yes,
		`"model_type": "inkling_text", "layer_types": ["hybrid"]`:                              unknown,
		`"mamba_ssm_dtype": "float32"`:                                                         unknown,
		`"mamba_d_state": null, "hybrid_layer_pattern": [0, 1]`:                                no,
	})
}

func TestHeadsAndMLAAreReadAsTheEnginesDoOrStayUnknown(t *testing.T) {
	expectOfBoth(t, map[string]string{
		`"model_type": "deepseek_v3", "num_attention_heads": 128, "kv_lora_rank": 512`: "model.mla=true model.kv_heads=128 model.layers=8",
		`"model_type": "deepseek_v4", "compress_ratios": [0, 4]`:                       "model.mla=true",
		`"model_type": "deepseek_v4", "compress_rates": {"a": 4}`:                      "model.mla=true",
		`"model_type": "deepseek_v2", "kv_lora_rank": null, "use_mla": false`:          "model.mla=false",
		`"model_type": "deepseek_v2"`:                                                  "model.mla=",

		`"model_type": "falcon", "num_kv_heads": 71, "multi_query": true`:                                  "model.kv_heads=1",
		`"model_type": "falcon", "num_kv_heads": 8, "multi_query": true, "new_decoder_architecture": true`: "model.kv_heads=8",
		`"num_kv_heads": 71, "multi_query": true`:                                                          "model.kv_heads=",
		`"num_attention_heads": 64, "block_configs": [{"attention": {"n_heads_in_group": 8}}]`:             "model.kv_heads=",
		`"num_attention_heads": 32, "num_key_value_heads": null`:                                           "model.kv_heads=32",
		`"num_attention_heads": 32, "num_key_value_heads": [8, 4]`:                                         "model.kv_heads=",
		`"num_attention_heads": 32, "num_key_value_heads": -1`:                                             "model.kv_heads=",
		`"text_config": {"model_type": "mistral", "num_attention_heads": 64}`:                              "model.kv_heads=",
		`"text_config": {"num_hidden_layers": 4, "num_key_value_heads": 2}`:                                "model.layers=4 model.kv_heads=2",
		`"model_type": "longcat_flash", "num_layers": 4`:                                                   "model.layers=4",
		`"model_type": "chatglm", "num_layers": 28, "multi_query_group_num": 2`:                            "model.layers=28 model.kv_heads=2",
		`"text_config": {"num_hidden_layers": 1e30}`:                                                       "model.layers= model.mla=",
	})
	miniCPM := stocktest.WithConfig(t, `{"model_type": "minicpm3", "num_hidden_layers": 62, "kv_lora_rank": 256}`)
	stocktest.Expect(t, stocktest.Read(t, "vllm serve "+miniCPM), "MiniCPM3 in vLLM", "model.mla=")
	stocktest.Expect(t, stocktest.Read(t, "sglang serve "+miniCPM), "MiniCPM3 in SGLang", "model.mla=true")
}

func TestDTypesAreGivenOnlyWhereCertain(t *testing.T) {
	expectOfBoth(t, map[string]string{
		`"dtype": "bfloat16"`: "kv.dtype=bfloat16",
		`"torch_dtype": "float16", "text_config": {"dtype": null, "torch_dtype": null}`: "kv.dtype=float16",
		`"torch_dtype": "float16", "text_config": {"dtype": "bfloat16"}`:                "kv.dtype= kv.model_dtype=",
		`"torch_dtype": "float32"`: "kv.dtype= kv.dtype_setting=auto",
		`"dtype": "bfloat16", "quantization_config": {"kv_cache_scheme": "fp8"}`: "kv.dtype= kv.dtype_setting= kv.model_dtype=bfloat16",
		`"dtype": {"odd": 1}`: "kv.dtype=",
	})
}

func TestWhatFollowsFromAConfig(t *testing.T) {
	folder := stocktest.WithConfig(t, `{"num_hidden_layers": 61, "layer_types": ["linear_attention"], "kv_lora_rank": 1}`)
	stocktest.Expect(t, stocktest.Read(t, "sglang serve "+folder+" --pp-size 4"), "SGLang",
		"parallel.pp_layers=[15,15,15,16] features.all_cp_ranks=true")
	stocktest.Expect(t, stocktest.Read(t, "vllm serve "+folder+" --block-size 16 --hf-overrides.num_hidden_layers 2"), "vLLM",
		"model.layers=2 kv.block_size=")
}

func TestABrokenConfigIsNamed(t *testing.T) {
	huge := stocktest.WithConfig(t, "{}")
	testkit.Check(t, os.Truncate(huge+"/config.json", 1<<33))
	for folder, want := range map[string]string{
		stocktest.WithConfig(t, `{"num_hidden_layers": 8,`):   "is not a JSON object",
		stocktest.WithConfig(t, `{"num_hidden_layers": "8"}`): "is not a count",
		stocktest.WithConfig(t, `{"num_hidden_layers": -8}`):  "is not a count",
		huge: "has over 32 MiB",
	} {
		got := stocktest.Read(t, "vllm serve "+folder).Describe(&engine.Spec{})
		if got.Facts.Text("model.layers") != "" || len(got.Warnings) != 1 ||
			!strings.Contains(got.Warnings[0], folder+"/config.json "+want) {
			t.Errorf("got %+v, want %q", got, want)
		}
	}
}
