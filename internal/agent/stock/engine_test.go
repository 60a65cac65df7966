package stock_test

import (
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

const (
	serve  = "vllm serve m "
	launch = "python3.12 -u -m sglang.launch_server --model m "
	kv     = serve + "--kv-transfer-config "
)

func TestCommandLines(t *testing.T) {
	for line, facts := range map[string]string{
		serve + "-tp 2 -pp=3 --data_parallel_size 4":                 "parallel.tp=2 parallel.pp=3 parallel.dp=4 model.name=m",
		serve + "--tensor-par 2 --block=32 --tensor-parallel-size=8": "parallel.tp=8 kv.block_size=32",
		serve + "--served-model-name a b --revision v1 --seed -1":    "model.name=a model.revision=v1 kv.model_path=m",
		serve + "--revision main --tokenizer-revision v2":            "model.revision=",
		"/opt/bin/vllm serve --port 1 org/m --enforce-eager":         "model.name=org/m",
		"python -m vllm.entrypoints.openai.api_server --model a_b":   "model.name=a_b",
		"numactl --cpunodebind=0 uv run " + serve + "-tp 2":          "parallel.tp=2",
		"env A=b docker run image " + serve + "-tp 2":                "parallel.tp=",
		"./start " + serve:                                       "model.name=",
		serve + "-dp 8 -dpl 2":                                   "parallel.dp=8",
		serve + "-dp 8 -dpl 2 -dpr 4":                            "parallel.dp=2",
		serve + "-dp 8 -dpn 0":                                   "parallel.dp=1",
		serve + "-dp 8 -dpe --no-data-parallel-external-lb":      "parallel.dp=8",
		serve + "--dtype half --kv-cache-dtype fp8":              "kv.model_dtype=float16 kv.dtype=fp8 kv.dtype_setting=fp8",
		serve + "--dtype half":                                   "kv.dtype= kv.dtype_setting= kv.attention_backend=",
		serve + "-ac.backend=FLASH_ATTN -sc.method deepseek_mtp": "kv.attention_backend=FLASH_ATTN kv.draft=mtp",
		serve + `-sc {"method":"ngram"}`:                         "kv.draft=none",
		serve + `-sc {"model":"org/draft"}`:                      "kv.draft=",
		"env VLLM_PP_LAYER_PARTITION=1,2 " + serve + "-pp 2":     "parallel.pp_layers=[1,2]",

		kv + `{"kv_connector":"NixlConnector","kv_role":"kv_both","enable_permute_local_kv":true}`:             "role=both connector=nixl features.permute_local_kv=true",
		kv + `{"kv_connector":"NixlConnector","kv_connector_extra_config":{"transfer_mode":"push"}}`:           "connector=nixl-push",
		kv + `{"kv_connector":"NixlConnector","kv_connector_extra_config":{"enforce_handshake_compat":false}}`: "features.skip_compat_hash=true",
		kv + `{"kv_connector":"MooncakeConnectorV1","kv_role":"kv_consumer"}`:                                  "role=decode connector=ascend",
		kv + `{"kv_connector":"MooncakeLayerwiseConnector"}`:                                                   "connector=ascend-layerwise",
		kv + `{"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}`:                                       "connector=generic role=both",
		kv + `{"kv_connector":"MultiConnector","kv_role":"kv_both","kv_connector_extra_config":{"connectors":[` +
			`{"kv_connector":"OffloadingConnector"},{"kv_connector":"FlagCXConnector","kv_role":"kv_producer"}]}}`: "role=prefill connector=flagcx",
		serve + "--kv_transfer_config.kv_role kv_producer --kv-transfer-config.kv_connector=MooncakeConnector " +
			"--kv-transfer-config.kv_connector_extra_config.bootstrap_server_address 192.0.2.1:9": "role=prefill bootstrap.host=192.0.2.1 bootstrap.port=9",
		// Dotted keys replace the plain value, wherever it stands.
		serve + `--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config {"kv_role":"kv_both"}`: "connector=nixl role=",

		launch + "--tp 8 --dp 2 --disaggregation-mo=decode":                   "parallel.tp=8 parallel.dp=2 role=decode connector=sglang",
		launch + "--tp 8 --dp 4 --enable-dp-attention":                        "parallel.tp=2 parallel.dp=4",
		launch + "--tensor-parallel-size 8 --attn-dp-size 2 --attn-cp-size 2": "parallel.tp=2 parallel.dp=2 parallel.pcp=2",
		launch + "--enable-dsa-cache-layer-split --enable-kv-cache-sharding":  "features.layer_split=true features.kv_sharding=true",
		launch + "--speculative-algorithm EAGLE":                              "kv.draft=none",
		launch + "--speculative-algo dflash":                                  "kv.draft=dflash",
		"env SGLANG_RUST_SERVER=1 " + launch + "--port 9":                     "bootstrap.port=9",
		"sglang serve org/m --disaggregation-transfer-backend nixl":           "model.name=org/m kv.transfer_backend=nixl",
	} {
		stocktest.Expect(t, stocktest.Read(t, line), line, facts)
	}
}

func TestConfigFiles(t *testing.T) {
	for text, facts := range map[string]string{
		"model: a\ntensor_parallel_size: 4\npipeline-parallel-size: 9":                      "model.name=a parallel.tp=4 parallel.pp=2",
		"\ufeffserved-model-name: [a, b]\r\nblock-size: 16\r\nblock-size: 32\r\n":           "model.name=a kv.block_size=32",
		"kv-transfer-config:\n  kv_connector: NixlConnector\n  kv_role: kv_consumer":        "role=decode",
		`kv-transfer-config: '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'`: "role=prefill",
		"data-parallel-size: 4\ndata-parallel-external-lb: no":                              "parallel.dp=4",
		"data-parallel-size: 4\ndata-parallel-external-lb: on":                              "parallel.dp=1",
		"seed: &n 4\nblock-size: *n\n<<: {dtype: half}":                                     "kv.block_size=4 kv.model_dtype=float16",
		"# nothing\n": "parallel.tp=1",
	} {
		stocktest.Expect(t, stocktest.Read(t, "vllm serve -pp 2 --config "+testkit.WriteFile(t, t.TempDir(), "c.yaml", text)), text, facts)
	}
}

func TestABadConfigFileIsNamedWithoutItsKey(t *testing.T) {
	for _, text := range []string{"secret-key", "api-key: *secret-key", "api-key: 'secret-key", "api-key: [secret-key", "- secret-key"} {
		_, err := stocktest.Kinds.Read([]string{"vllm", "serve", "--config", testkit.WriteFile(t, t.TempDir(), "c.yaml", text)},
			stocktest.NoVariables)
		if err == nil || strings.Contains(err.Error(), "secret") || !strings.Contains(err.Error(), "c.yaml") {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestTheKeyIsFoundWhereTheEngineLooks(t *testing.T) {
	file := testkit.WriteFile(t, t.TempDir(), "c.yaml", "api-key: file")
	for line, want := range map[string]string{
		"env VLLM_API_KEY=variable " + serve:                      "variable",
		"env VLLM_API_KEY=variable ./start":                       "variable",
		"env VLLM_API_KEY=variable " + serve + "--config " + file: "file",
		serve + "--api-key first second --config " + file:         "first",
		launch + "--api-key=a=b.c":                                "a=b.c",
		"env VLLM_API_KEY=variable " + launch:                     "",
	} {
		if got := stocktest.Read(t, line).APIKey; got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

func TestAServerOfAnotherKindTellsNothing(t *testing.T) {
	for _, body := range []string{"OK", "{}", `{"version": "1.2.3", "data": [{"id": "m", "owned_by": "other"}]}`} {
		told, err := stocktest.Kinds.Unknown(stocktest.NoVariables).Ask(t.Context(), stocktest.Serve(t, stocktest.Always(200, body)))
		if err != nil || told.Known() {
			t.Errorf("%s: got %+v and %v", body, told, err)
		}
	}
}

func TestOtherSpellingsContradictNothing(t *testing.T) {
	learned := stocktest.Read(t, kv+`{"kv_connector":"NixlConnector","kv_role":"kv_both"} --served-model-name a b --kv-cache-dtype bfloat16`).Describe(&engine.Spec{}).Facts
	given := engine.Spec{Role: engine.Decode, Model: engine.Model{Name: "b"}, KV: engine.KV{DType: "BF16"}, Parallel: engine.Parallel{TP: 2}}
	got := facts.Contradictions(facts.Of(given, func(string) string { return "a flag" }), learned)
	if len(got) != 1 || !strings.HasPrefix(got[0], "parallel.tp ") {
		t.Errorf("got %q", got)
	}
}

func TestCPRanksThatShareTheTPGroupCountAsTPRanks(t *testing.T) {
	server := stocktest.Serve(t, stocktest.Always(200, `{"tp_size": 4, "attn_cp_size": 4, "enable_cp_tp_group_sharing": true}`))
	told, err := stocktest.Kinds.Unknown(stocktest.NoVariables).Ask(t.Context(), server)
	testkit.Check(t, err)
	stocktest.Expect(t, told, "/server_info", "parallel.tp=4 parallel.pcp=1")
}

func TestAShellsScriptIsReadOnlyWhereItLeavesNoDoubt(t *testing.T) {
	getenv := func(name string) string { return map[string]string{"MODEL": "org/m", "FLAGS": "-tp 2"}[name] }
	const nixl = ` --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'`
	for script, facts := range map[string]string{
		"vllm serve m" + nixl: "role=prefill model.name=m",
		"exec vllm serve \"$MODEL\" \\\n  $FLAGS # a comment\n":      "model.name=org/m parallel.tp=2",
		"set -eux\nexport N=4 A=b\n/opt/bin/vllm serve m -tp ${N}":   "parallel.tp=4",
		"VLLM_PP_LAYER_PARTITION=1,2 vllm serve m -pp ${PP:-2} >log": "parallel.pp_layers=[1,2]",
		"python3 -m sglang.launch_server --model 'a b' --tp 2;":      "connector=sglang parallel.tp=2",
		"sglang serve m --tp 2":                                      "connector=sglang",

		"cd /models && vllm serve m": "", "source env.sh; vllm serve m": "", "vllm serve m --host $(hostname -i)": "",
		"vllm serve m --port $RANDOM": "", "vllm serve m & wait": "", "vllm serve m | tee log": "", "vllm serve m; echo done": "",
		"vllm serve 'm": "", "": "", "echo vllm serve m": "", "docker run image vllm serve m": "", "./start vllm serve m": "",
	} {
		for _, shell := range [][]string{{"sh", "-c"}, {"/bin/bash", "-euo", "pipefail", "-c"}, {"tini", "--", "bash", "-ec"}} {
			e, err := stocktest.Kinds.Read(append(shell, script), getenv)
			testkit.Check(t, err)
			if e.Recognized != (facts != "") || !e.Recognized && !e.InShell {
				t.Errorf("%q %q: got %+v", shell, script, e)
			}
			stocktest.Expect(t, e, script, facts)
		}
	}
	if e, _ := stocktest.Kinds.Read([]string{"bash", "-lc", "vllm serve m"}, getenv); e.Recognized {
		t.Error("a login shell's profile may set any variable")
	}
}
