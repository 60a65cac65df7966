package vllm

import (
	"cmp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
)

// This file has the settings that vLLM's connectors hash or compare, spelled as vLLM resolves them.

const slidingWindowKey = "sliding_window_cache_dtype"

// expandRecipe splits a --kv-cache-dtype such as nvfp4_swa_fp8, as vLLM does.
func expandRecipe(s settings.Settings) {
	if full, sliding, ok := strings.Cut(s.Text(settings.CacheDTypeKey), "_swa_"); ok {
		s.Set(slidingWindowKey, s.Source(settings.CacheDTypeKey), sliding)
		s.Set(settings.CacheDTypeKey, s.Source(settings.CacheDTypeKey), full)
	}
}

func describeSlidingWindow(s settings.Settings, f facts.Facts) {
	if setting, known := f["kv.dtype_setting"]; known {
		f.Set("kv.sliding_window_dtype", "none", setting.Source)
	}
	f.Take("kv.sliding_window_dtype", s, slidingWindowKey)
}

// describeBackend leaves out an attention backend that vLLM is left to choose.
func describeBackend(s settings.Settings, f facts.Facts) {
	var attention struct{ Backend string }
	_ = s.Decode("attention_config", &attention) // vLLM refuses a bad one itself.
	for key, backend := range map[string]string{"attention_config": attention.Backend, "attention_backend": s.Text("attention_backend")} {
		if !strings.EqualFold(backend, "auto") {
			f.Set("kv.attention_backend", backend, s.Source(key))
		}
	}
}

// describeDraft leaves out a speculative method that vLLM takes from a checkpoint.
func (e *instance) describeDraft(f facts.Facts) {
	s := e.Settings
	var speculation struct{ Method, Model, Revision string }
	_ = s.Decode("speculative_config", &speculation) // vLLM refuses a bad one itself.
	method := cmp.Or(s.Text("spec_method"), speculation.Method)
	source := cmp.Or(s["spec_method"].Source, s.Source("speculative_config"))
	if strings.HasSuffix(method, "mtp") { // vLLM renames deepseek_mtp and its like.
		method = "mtp"
	}
	switch {
	case e.Model.Has("speculators_config"): // The model is a draft, and names its own target and method.
	case method == "" && !s.Has("speculative_config") && !s.Has("spec_model"),
		slices.Contains([]string{"ngram", "[ngram]", "ngram_gpu", "suffix", "draft_model", "single_forward", "double_forward"}, method):
		f.Set("kv.draft", "none", source)
	case slices.Contains([]string{"mtp", "eagle", "eagle3", "dflash", "dfly", "dspark"}, method):
		f.Set("kv.draft", method, source)
		model := cmp.Or(s.Text("spec_model"), speculation.Model)
		if model == "" || model == s.Text(settings.ModelKey) {
			return
		}
		if speculation.Revision != "" && speculation.Revision != "main" {
			model += "@" + speculation.Revision
		}
		f.Set("kv.draft_model", model, cmp.Or(s["spec_model"].Source, s.Source("speculative_config")))
	}
}

// describeHybridManager works out vLLM's default: on, unless a connector or the model's chunked attention cannot do with it.
func (e *instance) describeHybridManager(f facts.Facts) {
	const field, flag = "kv.hybrid_manager", "disable_hybrid_kv_cache_manager"
	s := e.Settings
	if s.Has(flag) {
		f.Set(field, !s.On(flag), s.Source(flag))
		return
	}
	if !s.AtLeast(0, 32) || len(e.connectors) == 0 || s.Has("kv_offloading_size") {
		return
	}
	lacksSupport := func(t transfer) bool {
		return t.Module == "" && slices.Contains([]string{"LMCacheConnectorV1", "HF3FSKVConnector"}, t.Name) && !s.AtLeast(0, 37)
	}
	mayLackSupport := func(t transfer) bool { return t.Module != "" || !slices.Contains(withHybridManager, t.Name) }
	mayChunk := !e.Model.Found() || e.Model.Has("attention_chunk_size")
	chunksForbid := e.Getenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE") == "0" ||
		f.Text("kv.draft") != "none" && !s.AtLeast(0, 35)
	switch {
	case slices.ContainsFunc(e.connectors, lacksSupport):
		f.Set(field, false, settings.ByDefault)
	case !slices.ContainsFunc(e.connectors, mayLackSupport) && (!mayChunk || !chunksForbid):
		f.Set(field, true, settings.ByDefault)
	}
}

// withHybridManager are the connectors that support it, from vLLM 0.32 on or in vllm-ascend 0.35.
var withHybridManager = strings.Fields(`NixlConnector NixlPullConnector NixlPushConnector MooncakeConnector MooncakePullConnector
	MooncakeStoreConnector OffloadingConnector SimpleCPUOffloadConnector HiSparseConnector
	MooncakeConnectorV1 MooncakeConnectorV2 MooncakeLayerwiseConnector MooncakeHybridConnector AscendStoreConnector`)

// describeTransferMode is for MooncakeConnector, which ignores the setting before vLLM 0.36.
func (e *instance) describeTransferMode(f facts.Facts) {
	const field = "kv.transfer_mode"
	switch mode := e.transfer.Extra.Mode; {
	case mode == "" || e.Answered() && !e.Settings.AtLeast(0, 36):
		f.Set(field, "request", settings.ByDefault)
	default:
		f.Set(field, mode, e.Settings.Source(transferKey))
	}
}
