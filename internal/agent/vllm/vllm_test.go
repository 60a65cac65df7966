package vllm_test

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

const (
	serve = "vllm serve m "
	kv    = serve + "--kv-transfer-config "
)

// connectors is a --kv-transfer-config of NAME:ROLE, with a MultiConnector around several.
func connectors(entries ...string) string {
	for i, entry := range entries {
		name, role, _ := strings.Cut(entry, ":")
		entries[i] = fmt.Sprintf(`{"kv_connector":%q,"kv_role":"kv_%s"}`, name, role)
	}
	if len(entries) == 1 {
		return " --kv-transfer-config " + entries[0]
	}
	return ` --kv-transfer-config {"kv_connector":"MultiConnector","kv_role":"kv_both","kv_connector_extra_config":{"connectors":[` +
		strings.Join(entries, ",") + "]}}"
}

// asked returns an engine after it has answered as a stand-in with the given options.
func asked(t *testing.T, e *stock.Engine, o enginetest.Options) *stock.Engine {
	t.Helper()
	o.Port = testkit.FreePort(t)
	defer enginetest.Start(t, o).Stop()
	told, err := e.Ask(t.Context(), probe.Server{Base: o.URL()})
	testkit.Check(t, err)
	return told
}

func TestTheConnectorBetweenEnginesGivesTheRole(t *testing.T) {
	for _, c := range []struct{ connectors, facts, warning string }{
		{"MooncakePullConnector:producer", "connector=mooncake-pull role=prefill kv.transfer_mode=", ""},
		{"MooncakeHybridConnector:consumer", "connector=ascend-hybrid role=decode", ""},
		{"AscendStoreConnector:both MooncakeHybridConnector:producer", "connector=ascend-hybrid role=prefill", ""},
		{"MooncakeStoreConnector:producer MooncakePullConnector:consumer", "connector=mooncake-pull role=decode", ""},
		{"MoRIIOConnector:producer", "connector=generic role=prefill", `"MoRIIOConnector", so it is served as generic`},
		{"nixlconnector:both", "connector=generic role=both", `"nixlconnector"`},
		{"OffloadingConnector:both LMCacheMPConnector:both NewConnector:consumer", "connector=generic role=decode", `"NewConnector"`},
		{"OffloadingConnector:both", "connector= role=both features.standalone=true", ""},
		{"DecodeBenchConnector:consumer", "connector= role=both", ""},
	} {
		e := stocktest.Read(t, serve+connectors(strings.Fields(c.connectors)...))
		stocktest.Expect(t, e, c.connectors, c.facts)
		report := e.Describe(&engine.Spec{})
		got := strings.Join(append(report.Warnings, report.StockWarnings...), "\n")
		if !strings.Contains(got, c.warning) || (got == "") != (c.warning == "") {
			t.Errorf("%s: got the warnings %q, want %q", c.connectors, got, c.warning)
		}
	}
	pull := serve + connectors("MooncakePullConnector:producer")
	stocktest.Expect(t, stocktest.Read(t, "env ASCEND_HOME_PATH=/opt/cann "+pull), "on Ascend", "connector=generic role=prefill")
	older := enginetest.Options{Recorded: map[string]any{"version": "0.35.0"}}
	stocktest.Expect(t, asked(t, stocktest.Read(t, pull), older), "in a vLLM that lacks it", "connector=generic role=prefill")
	given := &engine.Spec{Connector: engine.NIXL}
	if got := stocktest.Read(t, serve+connectors("MyNixl:producer")).Describe(given); got.Facts.Text("connector") != "" ||
		len(got.StockWarnings) > 0 {
		t.Errorf("with --connector: got %+v", got)
	}
	replaced := stocktest.Read(t, serve+"--kv-offloading-size 8"+connectors("NixlConnector:producer")).Describe(&engine.Spec{})
	if len(replaced.Warnings) != 1 || !strings.Contains(replaced.Warnings[0], "replace NixlConnector") {
		t.Errorf("with --kv-offloading-size: got %q", replaced.Warnings)
	}
}

func TestTheWithdrawnClassIsFoundInEverySpelling(t *testing.T) {
	const class = `{"kv_connector":"NixlConnector","kv_connector_module_path":"kvregistry.vllm"}`
	for _, line := range []string{
		kv + class,
		kv + `{"kv_connector":"MultiConnector","kv_connector_extra_config":{"connectors":[` + class + `]}}`,
		serve + "--kv-transfer-config.kv_connector NixlConnector --kv-transfer-config.kv_connector_module_path=kvregistry.vllm",
		serve + "--config " + testkit.WriteFile(t, t.TempDir(), "c.yaml", "kv-transfer-config: "+class),
	} {
		if _, err := stocktest.Kinds.Read(strings.Fields(line), stocktest.NoVariables); !errors.Is(err, stock.ErrCannotStart) {
			t.Errorf("%s: got %v", line, err)
		}
	}
}

func TestHandshakeSettingsAreSpelledAsVLLMResolvesThem(t *testing.T) {
	nixl := connectors("NixlConnector:producer")
	const (
		eagle     = ` -sc {"method":"eagle3","model":"org/draft"}`
		layerwise = ` --kv-transfer-config {"kv_connector":"MooncakeConnector","kv_connector_extra_config":{"transfer_mode":"layerwise"}}`
	)
	plain, chunked := stocktest.WithConfig(t, `{"num_hidden_layers": 8}`),
		stocktest.WithConfig(t, `{"num_hidden_layers": 8, "attention_chunk_size": 8192}`)
	// Without a version, the engine has not answered yet.
	for _, c := range []struct{ version, model, flags, facts string }{
		{"", plain, eagle, "kv.draft=eagle3 kv.draft_model=org/draft"},
		{"", plain, ` -sc {"method":"dfly","model":"/d","revision":"v2"}`, "kv.draft=dfly kv.draft_model=/d@v2"},
		{"", plain, ` -sc {"method":"eagle","model":"/d","revision":"main"}`, "kv.draft_model=/d"},
		{"", plain, " --spec-method dflash --spec-model /d", "kv.draft=dflash kv.draft_model=/d"},
		{"", plain, " -sc.method mtp -sc.revision v2", "kv.draft=mtp kv.draft_model="},
		{"", plain, " -sc.method mtp -sc.model " + plain, "kv.draft=mtp kv.draft_model="},
		{"", plain, " -sc.method draft_model -sc.model /d", "kv.draft=none kv.draft_model="},
		{"", plain, " -sc.model /d", "kv.draft= kv.draft_model="},
		{"", stocktest.WithConfig(t, `{"speculators_config": {}}`), "", "kv.draft="},

		{"", plain, nixl, "kv.hybrid_manager= kv.transfer_mode="},
		{"", plain, nixl + " --disable-hybrid-kv-cache-manager", "kv.hybrid_manager=false"},
		{"", plain, nixl + " --no-disable-hybrid-kv-cache-manager", "kv.hybrid_manager=true"},
		{"0.36.0", "absent", nixl + eagle, "kv.hybrid_manager=true"},
		{"0.32.0+cpu", plain, nixl + eagle, "kv.hybrid_manager=true"},
		{"0.32.0", chunked, nixl + eagle, "kv.hybrid_manager="},
		{"0.36.0", chunked, nixl + eagle, "kv.hybrid_manager=true"},
		{"0.20.0", plain, nixl, "kv.hybrid_manager="},
		{"0.36.0", plain, connectors("NixlConnector:producer", "OffloadingConnector:both"), "kv.hybrid_manager=true"},
		{"0.36.0", plain, connectors("NixlConnector:producer", "LMCacheConnectorV1:both"), "kv.hybrid_manager=false"},
		{"0.37.0", plain, connectors("NixlConnector:producer", "LMCacheConnectorV1:both"), "kv.hybrid_manager="},
		{"0.36.0", plain, connectors("NixlConnector:producer", "NewConnector:both"), "kv.hybrid_manager="},

		{"", plain, " --kv-cache-dtype nvfp4_4over6_swa_fp8", "kv.dtype_setting=nvfp4_4over6 kv.sliding_window_dtype=fp8"},
		{"", plain, " --kv-cache-dtype fp8", "kv.dtype_setting=fp8 kv.sliding_window_dtype=none"},
		{"", "absent", "", "kv.sliding_window_dtype="},
		{"0.32.0", "absent", "", "kv.sliding_window_dtype=none"},

		{"0.36.0", plain, connectors("MooncakeConnector:consumer"), "kv.transfer_mode=request"},
		{"0.36.0", plain, layerwise, "kv.transfer_mode=layerwise"},
		{"0.35.0", plain, layerwise, "kv.transfer_mode=request"},

		{"", plain, " --max-model-len 4096", "model.context_length=4096"},
		{"", plain, " --max-model-len -1", "model.context_length="},
		{"0.36.0", plain, " --max-model-len 4096", "model.context_length=1024"},
	} {
		e := stocktest.Read(t, "vllm serve "+c.model+c.flags)
		if c.version != "" {
			e = asked(t, e, enginetest.Options{Recorded: map[string]any{"version": c.version, "root": c.model}})
		}
		stocktest.Expect(t, e, c.version+c.flags, c.facts)
	}
	recipe := map[string]any{"cache_dtype": "nvfp4", "sliding_window_cache_dtype": "fp8"}
	told := asked(t, stocktest.Kinds.Unknown(stocktest.NoVariables), enginetest.Options{Rust: true, Recorded: recipe})
	stocktest.Expect(t, told, "a start script", "kv.dtype_setting=nvfp4 kv.sliding_window_dtype=fp8 kv.hybrid_manager= kv.draft=")
}

func TestRanksThatFollowFromTheCommandLine(t *testing.T) {
	const flagCX, push = `{"kv_connector":"FlagCXConnector","kv_role":"kv_producer"}`,
		`{"kv_connector":"NixlPushConnector","kv_role":"kv_producer"`
	for line, want := range map[string][]string{
		kv + flagCX + " -dp 2 -tp 2":                {"8998", "8999", "9000", "9001"},
		kv + push + `,"engine_id":"e"} -dp 2 -tp 2`: {"e_dp05600", "e_dp05600", "e_dp15601", "e_dp15601"},
		kv + push + "}":                             nil,
		kv + flagCX + " -tp 16 --nnodes 2":          nil,
	} {
		report := stocktest.Read(t, line).Describe(&engine.Spec{Endpoint: "http://127.0.0.1:8000"})
		var got []string
		for _, w := range report.Workers {
			got = append(got, w.EngineID+strconv.Itoa(w.Ports["side_channel"]))
		}
		if !slices.Equal(got, want) || (len(report.StockWarnings) > 0) != (want == nil) {
			t.Errorf("%s: got %v and %q, want %v", line, got, report.StockWarnings, want)
		}
	}
}

func TestEachNodeKnowsItsRankAndItsSideChannels(t *testing.T) {
	for flags, want := range map[string]string{
		"":                                      "0 [5600]",
		"-dp 2":                                 "0 [5600 5601]",
		"-dp 4 -dpn 3":                          "0 [5603]",
		"-dp 6 -dpl 2":                          "0 [5600 5601]",
		"-dp 6 -dpl 2 -dpr 2 --headless":        "1 [5602 5603]",
		"-dp 6 -dpl 2 -dpr 4 -asc 0":            "2 [5604 5605]",
		"-dp 4 -n 2 -r 1 --headless":            "1 [5602 5603]",
		"-tp 16 -n 2 -r 1 --api-server-count=0": "1 []",
		"-tp 16 -n 2 --api-server-count 4":      "0 [5600]",
		"-dp 2 -dpb ray":                        "0 []",
	} {
		e := stocktest.Read(t, serve+flags+connectors("NixlConnector:producer"))
		var ports []int
		for _, at := range e.Describe(&engine.Spec{}).SideChannels {
			ports = append(ports, at.Port)
		}
		if got := fmt.Sprint(e.NodeRank, ports); got != want {
			t.Errorf("%s: got %s, want %s", flags, got, want)
		}
	}
}
