package learn

import (
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func noVariables(string) string { return "" }

func read(t *testing.T, line string) *Engine {
	t.Helper()
	e, err := Read(strings.Fields(line), noVariables)
	testkit.Check(t, err)
	return e
}

// expect checks facts that are written as field=value, with no value for one that must be unknown.
func expect(t *testing.T, e *Engine, what, facts string) {
	t.Helper()
	got := e.Describe(&engine.Spec{Endpoint: "http://127.0.0.1:8000"}).Facts
	for _, fact := range strings.Fields(facts) {
		if field, want, _ := strings.Cut(fact, "="); got.Text(field) != want {
			t.Errorf("%s: %s is %q, want %q", what, field, got.Text(field), want)
		}
	}
}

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
		expect(t, read(t, line), line, facts)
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
		expect(t, read(t, "vllm serve -pp 2 --config "+testkit.WriteFile(t, t.TempDir(), "c.yaml", text)), text, facts)
	}
}

func TestABadConfigFileIsNamedWithoutItsKey(t *testing.T) {
	for _, text := range []string{"secret-key", "api-key: *secret-key", "api-key: 'secret-key", "api-key: [secret-key", "- secret-key"} {
		_, err := Read([]string{"vllm", "serve", "--config", testkit.WriteFile(t, t.TempDir(), "c.yaml", text)}, noVariables)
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
		if got := read(t, line).APIKey; got != want {
			t.Errorf("%s: got %q, want %q", line, got, want)
		}
	}
}

func TestEndpoints(t *testing.T) {
	for line, want := range map[string]string{
		launch:                "http://127.0.0.1:30000",
		launch + "--host ::1": "http://[::1]:30000",
		serve + "--host a --ssl-certfile c --port=1":             "https://a:1",
		"env VLLM_HOST_IP=192.0.2.1 " + serve:                    "http://192.0.2.1:8000",
		"env SGLANG_HOST_IP=2001:db8::1 " + launch + "--host ::": "http://[2001:db8::1]:30000",
		kv + `{"kv_connector":"NixlConnector",` +
			`"kv_connector_extra_config":{"kvregistry":{"endpoint":"http://b:2"}}}`: "http://b:2",
	} {
		if got, err := read(t, line).Endpoint(); err != nil || got.String() != want {
			t.Errorf("%s: got %s and %v, want %s", line, got, err, want)
		}
	}
}

func TestTheMachinesAddress(t *testing.T) {
	const routes = `Iface Destination Gateway Flags RefCnt Use Metric Mask
ib0 0002A8C0 00000000 0001 0 0 0 00FFFFFF
eth1 00000000 010200C0 0003 0 0 200 00000000
eth0 00000000 010200C0 0003 0 0 100 00000000
`
	if got := defaultInterface(routes); got != "eth0" {
		t.Errorf("the default route is on %q", got)
	}
	for interfaces, want := range map[string]string{
		"lo=127.0.0.1 ib0=198.51.100.1 eth0=fe80::1 eth0=192.0.2.1": "192.0.2.1",
		"lo=127.0.0.1 ib0=198.51.100.1":                             "198.51.100.1",
		"lo=::1 ib0=2001:db8::1":                                    "2001:db8::1",
		"lo=127.0.0.1":                                              "127.0.0.1",
		"ib0=198.51.100.1 ib1=198.51.100.2":                         "",
	} {
		byInterface := map[string][]netip.Addr{}
		for _, entry := range strings.Fields(interfaces) {
			name, address, _ := strings.Cut(entry, "=")
			byInterface[name] = append(byInterface[name], netip.MustParseAddr(address))
		}
		if got, err := chooseAddress(byInterface, "eth0"); got != want || (err != nil) != (want == "") {
			t.Errorf("%s: got %q and %v, want %q", interfaces, got, err, want)
		}
	}
}

func TestRanksThatFollowFromTheCommandLine(t *testing.T) {
	const flagCX, push = `{"kv_connector":"FlagCXConnector","kv_role":"kv_producer"}`, `{"kv_connector":"NixlPushConnector","kv_role":"kv_producer"`
	for line, want := range map[string][]string{
		kv + flagCX + " -dp 2 -tp 2":                {"8998", "8999", "9000", "9001"},
		kv + push + `,"engine_id":"e"} -dp 2 -tp 2`: {"e_dp05600", "e_dp05600", "e_dp15601", "e_dp15601"},
		kv + push + "}":                             nil,
		kv + flagCX + " -tp 16 --nnodes 2":          nil,
	} {
		report := read(t, line).Describe(&engine.Spec{Endpoint: "http://127.0.0.1:8000"})
		var got []string
		for _, w := range report.Workers {
			got = append(got, w.EngineID+Fact{Value: w.Ports["side_channel"]}.String())
		}
		if !slices.Equal(got, want) || (len(report.Warnings) > 0) != (want == nil) {
			t.Errorf("%s: got %v and %q, want %v", line, got, report.Warnings, want)
		}
	}
}

func TestAServerOfAnotherKindTellsNothing(t *testing.T) {
	for _, body := range []string{"OK", "{}", `{"version": "1.2.3", "data": [{"id": "m", "owned_by": "other"}]}`} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(body)) }))
		told, err := Unknown(noVariables).Ask(t.Context(), Server{Client: server.Client(), Endpoint: server.URL})
		server.Close()
		if err != nil || told.Known() {
			t.Errorf("%s: got %+v and %v", body, told, err)
		}
	}
}

func TestFactsKeepAWholeSpec(t *testing.T) {
	want := engine.Spec{
		Role: engine.Prefill, Model: engine.Model{Name: "m", MLA: new(false)}, Parallel: engine.Parallel{PP: 2, PPLayers: []int{1, 2}},
		Labels: map[string]string{"example.com/zone": "a", "empty": ""}, Bootstrap: &engine.HostPort{Host: "h", Port: 1},
		Features: []string{"a", "b.c"}, Workerless: true, Extra: []byte(`{"big":18446744073709551615,"text":"<a&b>"}`),
	}
	got, err := FactsOf(want, func(string) string { return "" }).Spec()
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
}

func TestOtherSpellingsContradictNothing(t *testing.T) {
	learned := read(t, kv+`{"kv_connector":"NixlConnector","kv_role":"kv_both"} --served-model-name a b --kv-cache-dtype bfloat16`).Describe(&engine.Spec{}).Facts
	given := engine.Spec{Role: engine.Decode, Model: engine.Model{Name: "b"}, KV: engine.KV{DType: "BF16"}, Parallel: engine.Parallel{TP: 2}}
	got := Contradictions(FactsOf(given, func(string) string { return "a flag" }), learned)
	if len(got) != 1 || !strings.HasPrefix(got[0], "parallel.tp ") {
		t.Errorf("got %q", got)
	}
}

func TestCPRanksThatShareTheTPGroupCountAsTPRanks(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write([]byte(`{"tp_size": 4, "attn_cp_size": 4, "enable_cp_tp_group_sharing": true}`))
	}))
	defer server.Close()
	told, err := Unknown(noVariables).Ask(t.Context(), Server{Client: server.Client(), Endpoint: server.URL})
	testkit.Check(t, err)
	expect(t, told, "/server_info", "parallel.tp=4 parallel.pcp=1")
}
