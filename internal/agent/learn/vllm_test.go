package learn

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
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
func asked(t *testing.T, e *Engine, o enginetest.Options) *Engine {
	t.Helper()
	o.Port = testkit.FreePort(t)
	defer enginetest.Start(t, o).Stop()
	told, err := e.Ask(t.Context(), Server{Client: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}, Endpoint: o.URL()})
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
		{"OffloadingConnector:both", "connector= role=", `"OffloadingConnector" moves no KV between engines`},
		{"DecodeBenchConnector:consumer", "connector= role=", "moves no KV"},
	} {
		e := read(t, serve+connectors(strings.Fields(c.connectors)...))
		expect(t, e, c.connectors, c.facts)
		got := strings.Join(e.Describe(&engine.Spec{}).Warnings, "\n")
		if !strings.Contains(got, c.warning) || (got == "") != (c.warning == "") {
			t.Errorf("%s: got the warnings %q, want %q", c.connectors, got, c.warning)
		}
	}
	pull := serve + connectors("MooncakePullConnector:producer")
	expect(t, read(t, "env ASCEND_HOME_PATH=/opt/cann "+pull), "on Ascend", "connector=generic role=prefill")
	older := enginetest.Options{Recorded: map[string]any{"version": "0.35.0"}}
	expect(t, asked(t, read(t, pull), older), "in a vLLM that lacks it", "connector=generic role=prefill")
	given := &engine.Spec{Connector: engine.NIXL}
	if got := read(t, serve+connectors("MyNixl:producer")).Describe(given); got.Facts.Text("connector") != "" || len(got.Warnings) > 0 {
		t.Errorf("with --connector: got %+v", got)
	}
	replaced := read(t, serve+"--kv-offloading-size 8"+connectors("NixlConnector:producer")).Describe(&engine.Spec{})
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
		if _, err := Read(strings.Fields(line), noVariables); !errors.Is(err, ErrWithdrawnClass) {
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
	plain, chunked := withConfig(t, `{"num_hidden_layers": 8}`), withConfig(t, `{"num_hidden_layers": 8, "attention_chunk_size": 8192}`)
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
		{"", withConfig(t, `{"speculators_config": {}}`), "", "kv.draft="},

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
		e := read(t, "vllm serve "+c.model+c.flags)
		if c.version != "" {
			e = asked(t, e, enginetest.Options{Recorded: map[string]any{"version": c.version, "root": c.model}})
		}
		expect(t, e, c.version+c.flags, c.facts)
	}
	recipe := map[string]any{"cache_dtype": "nvfp4", "sliding_window_cache_dtype": "fp8"}
	told := asked(t, Unknown(noVariables), enginetest.Options{Rust: true, Recorded: recipe})
	expect(t, told, "a start script", "kv.dtype_setting=nvfp4 kv.sliding_window_dtype=fp8 kv.hybrid_manager= kv.draft=")
}
