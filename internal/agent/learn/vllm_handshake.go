package learn

import (
	"cmp"
	"slices"
	"strings"
)

// This file has the settings that vLLM's connectors hash or compare, spelled as vLLM resolves them.

const slidingWindowKey = "sliding_window_cache_dtype"

// expandRecipe splits a --kv-cache-dtype such as nvfp4_swa_fp8, as vLLM does.
func (s settings) expandRecipe() {
	if full, sliding, ok := strings.Cut(s.text(cacheDTypeKey), "_swa_"); ok {
		s.set(slidingWindowKey, s.source(cacheDTypeKey), sliding)
		s.set(cacheDTypeKey, s.source(cacheDTypeKey), full)
	}
}

func (vllm) describeSlidingWindow(s settings, f Facts) {
	if setting, known := f["kv.dtype_setting"]; known {
		f.Set("kv.sliding_window_dtype", "none", setting.Source)
	}
	f.take("kv.sliding_window_dtype", s, slidingWindowKey)
}

// describeBackend leaves out an attention backend that vLLM is left to choose.
func (vllm) describeBackend(s settings, f Facts) {
	var attention struct{ Backend string }
	_ = s.decode("attention_config", &attention) // vLLM refuses a bad one itself.
	for key, backend := range map[string]string{"attention_config": attention.Backend, "attention_backend": s.text("attention_backend")} {
		if !strings.EqualFold(backend, "auto") {
			f.Set("kv.attention_backend", backend, s.source(key))
		}
	}
}

// describeDraft leaves out a speculative method that vLLM takes from a checkpoint.
func (vllm) describeDraft(e *Engine, f Facts) {
	s := e.settings
	var speculation struct{ Method, Model, Revision string }
	_ = s.decode("speculative_config", &speculation) // vLLM refuses a bad one itself.
	method := cmp.Or(s.text("spec_method"), speculation.Method)
	source := cmp.Or(s["spec_method"].source, s.source("speculative_config"))
	if strings.HasSuffix(method, "mtp") { // vLLM renames deepseek_mtp and its like.
		method = "mtp"
	}
	switch {
	case e.model.members["speculators_config"] != nil: // The model is a draft, and names its own target and method.
	case method == "" && !s.has("speculative_config") && !s.has("spec_model"),
		slices.Contains([]string{"ngram", "[ngram]", "ngram_gpu", "suffix", "draft_model", "single_forward", "double_forward"}, method):
		f.Set("kv.draft", "none", source)
	case slices.Contains([]string{"mtp", "eagle", "eagle3", "dflash", "dfly", "dspark"}, method):
		f.Set("kv.draft", method, source)
		model := cmp.Or(s.text("spec_model"), speculation.Model)
		if model == "" || model == s.text(modelKey) {
			return
		}
		if speculation.Revision != "" && speculation.Revision != "main" {
			model += "@" + speculation.Revision
		}
		f.Set("kv.draft_model", model, cmp.Or(s["spec_model"].source, s.source("speculative_config")))
	}
}

// describeHybridManager works out vLLM's default: on, unless a connector or the model's chunked attention cannot do with it.
func (vllm) describeHybridManager(e *Engine, f Facts) {
	const field, flag = "kv.hybrid_manager", "disable_hybrid_kv_cache_manager"
	s := e.settings
	if s.has(flag) {
		f.Set(field, !s.on(flag), s.source(flag))
		return
	}
	if !s.atLeast(0, 32) || len(e.connectors) == 0 || s.has("kv_offloading_size") {
		return
	}
	lacksSupport := func(t transfer) bool {
		return t.Module == "" && slices.Contains([]string{"LMCacheConnectorV1", "HF3FSKVConnector"}, t.Name) && !s.atLeast(0, 37)
	}
	mayLackSupport := func(t transfer) bool { return t.Module != "" || !slices.Contains(withHybridManager, t.Name) }
	mayChunk := e.model.members == nil || e.model.members["attention_chunk_size"] != nil
	chunksForbid := e.getenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE") == "0" || f.Text("kv.draft") != "none" && !s.atLeast(0, 35)
	switch {
	case slices.ContainsFunc(e.connectors, lacksSupport):
		f.Set(field, false, byDefault)
	case !slices.ContainsFunc(e.connectors, mayLackSupport) && (!mayChunk || !chunksForbid):
		f.Set(field, true, byDefault)
	}
}

// withHybridManager are the connectors that support it, from vLLM 0.32 on or in vllm-ascend 0.35.
var withHybridManager = strings.Fields(`NixlConnector NixlPullConnector NixlPushConnector MooncakeConnector MooncakePullConnector
	MooncakeStoreConnector OffloadingConnector SimpleCPUOffloadConnector HiSparseConnector
	MooncakeConnectorV1 MooncakeConnectorV2 MooncakeLayerwiseConnector MooncakeHybridConnector AscendStoreConnector`)

// describeTransferMode is for MooncakeConnector, which ignores the setting before vLLM 0.36.
func (e *Engine) describeTransferMode(f Facts) {
	const field = "kv.transfer_mode"
	switch mode := e.transfer.Extra.Mode; {
	case mode == "" || e.Answered() && !e.settings.atLeast(0, 36):
		f.Set(field, "request", byDefault)
	default:
		f.Set(field, mode, e.settings.source(transferKey))
	}
}
