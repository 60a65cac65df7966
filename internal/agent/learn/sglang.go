package learn

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

// sglang tells nearly everything in /server_info, under the names of its flags.
type sglang struct{}

const (
	sglangPort = 30000
	// startModeKey is the mode at the start, and modeNowKey the one after any switch of role.
	startModeKey, modeNowKey = "disaggregation_mode", "mode_now"
)

func (sglang) grammar() grammar {
	return grammar{
		single: []string{
			"--model-path --model", "--served-model-name", "--revision", "--json-model-override-args", "--load-format", "--download-dir",
			"--host", "--port", "--api-key", "--ssl-certfile", "--node-rank",
			"--tp-size --tensor-parallel-size", "--pp-size --pipeline-parallel-size", "--dp-size --data-parallel-size",
			"--attn-dp-size --attention-data-parallel-size", "--attn-cp-size --attention-context-parallel-size",
			"--dcp-size --decode-context-parallel-size",
			"--context-length", "--dtype", "--kv-cache-dtype", "--page-size", "--speculative-algorithm",
			"--disaggregation-mode", "--disaggregation-transfer-backend", "--disaggregation-bootstrap-port",
		},
		switches: []string{
			"grpc: --grpc-mode", "--enable-dp-attention", "--enable-pd-role-switch",
			"--enable-kv-cache-sharding", "--enable-dsa-cache-layer-split",
		},
	}
}

func (sglang) arguments(words []string) ([]string, bool) {
	return after(words, "-m sglang.launch_server", "-msglang.launch_server", "sglang serve")
}

func (k sglang) read(e *Engine, args []string) error {
	s, positional, err := k.grammar().parse(args)
	if err != nil {
		return err
	}
	s.setModel(positional)
	if isTrue(e.getenv("SGLANG_RUST_SERVER")) { // It serves the bootstrap routes on the API's port.
		s.set("disaggregation_bootstrap_port", "SGLANG_RUST_SERVER", Fact{Value: s.port(sglangPort)}.String())
	}
	e.settings, e.Launch = s, Launch{Registrar: Agent, APIKey: s.text("api_key"), NodeRank: s.number("node_rank")}
	return nil
}

func (sglang) listener(e *Engine) listener {
	s := e.settings
	return listener{cmp.Or(s.text("host"), "127.0.0.1"), s.port(sglangPort), s.has("ssl_certfile"), "SGLANG_HOST_IP"}
}

func (k sglang) ask(ctx context.Context, at Server, s settings) error {
	var info map[string]json.RawMessage
	err := at.getJSON(ctx, "/server_info", &info)
	if err != nil || info["tp_size"] == nil {
		return cmp.Or(err, errOtherKind)
	}
	s.set(versionKey, "/server_info")
	keys := []string{versionKey, "enable_cp_tp_group_sharing"} // These have no flag.
	for _, o := range k.grammar().options() {
		keys = append(keys, o.key)
	}
	for _, key := range keys {
		text := string(info[key])
		if text != "" && text != "null" {
			_ = json.Unmarshal(info[key], &text) // A number or a truth value stays as it is written.
			s.set(key, "/server_info", text)
		}
	}
	mode, err := k.modeNow(ctx, at, s)
	if mode != "" {
		s.set(modeNowKey, "/model_info", mode)
	}
	_, modelsErr := at.models(ctx, s)
	return cmp.Or(err, optional(modelsErr))
}

// modeNow is empty for an engine that cannot switch its role. /server_info does not follow a switch.
func (sglang) modeNow(ctx context.Context, at Server, s settings) (string, error) {
	if !s.on("enable_pd_role_switch") {
		return "", nil
	}
	var info struct {
		Mode string `json:"disaggregation_mode"`
	}
	err := at.getJSON(ctx, "/model_info", &info)
	return info.Mode, optional(err)
}

// HasSwitched reports whether the engine has taken another role since Ask. Only SGLang can.
func (e *Engine) HasSwitched(ctx context.Context, at Server) bool {
	mode, _ := sglang{}.modeNow(ctx, at, e.settings) // The next probe asks again.
	return mode != "" && mode != cmp.Or(e.settings.text(modeNowKey), e.settings.text(startModeKey))
}

func (k sglang) describe(e *Engine, _ *engine.Spec, r *Report) {
	s, f := e.settings, r.Facts
	for _, key := range []string{startModeKey, modeNowKey} {
		if mode := engine.Role(s.text(key)); mode == engine.Prefill || mode == engine.Decode {
			f.take("role", s, key)
		}
	}
	r.Switched = s.has(modeNowKey) && s.text(modeNowKey) != s.text(startModeKey)
	if f.Text("role") == "" {
		r.NoRole = "SGLang runs without --disaggregation-mode prefill or decode"
	}
	f.Set("connector", engine.SGLang, "the kind of engine")
	const bootstrap, backend, draft = "disaggregation_bootstrap_port", "disaggregation_transfer_backend", "speculative_algorithm"
	f.Set("bootstrap.port", cmp.Or(s.number(bootstrap), mirror.DefaultPort), s.source(bootstrap))
	e.describeModel(f)
	e.describeDTypes(f, false)
	f.Set("kv.block_size", s.number("page_size"), s.source("page_size"))
	if e.Answered() || s.text(backend) != "mooncake_tcp" { // SGLang renames that one as it starts.
		f.Set("kv.transfer_backend", cmp.Or(s.text(backend), "mooncake"), s.source(backend))
	}
	f.Set("kv.draft", "none", s.source(draft))
	if slices.Contains([]string{"DFLASH", "DSPARK"}, strings.ToUpper(s.text(draft))) {
		f.take("kv.draft", s, draft)
	}
	k.describeSizes(e, f)
	k.describeFeatures(e, f)
}

// describeSizes gives the sizes of attention, which holds the cache. --tp-size counts all of a stage's ranks.
func (sglang) describeSizes(e *Engine, f Facts) {
	s := e.settings
	dpKey, groups := "dp_size", 1
	if s.size("attn_dp_size") > 1 {
		dpKey = "attn_dp_size"
	}
	if s.size("attn_dp_size") > 1 || s.on("enable_dp_attention") {
		groups = s.size(dpKey)
	}
	cp := s.size("attn_cp_size")
	tp := s.size("tp_size") / groups / cp
	if s.on("enable_cp_tp_group_sharing") { // Each CP rank then transfers as a TP rank.
		tp, cp = cp, 1
	}
	f.Set("parallel.dp", s.size(dpKey), s.source(dpKey))
	f.Set("parallel.tp", tp, s.source("tp_size"))
	f.Set("parallel.pcp", cp, s.source("attn_cp_size"))
	f.Set("parallel.dcp", s.size("dcp_size"), s.source("dcp_size"))
	stages, layers := s.size("pp_size"), e.model.layers()
	f.Set("parallel.pp", stages, s.source("pp_size"))
	if stages == 1 {
		return
	}
	if layers > stages && layers%stages != 0 { // The last stages get the spare layers, unlike in vLLM.
		split := make([]int, stages)
		for i := range split {
			split[i] = (layers + i) / stages
		}
		f.Set("parallel.pp_layers", split, byDefault)
	}
	f.Set("parallel.pp_layers", numbers(e.getenv("SGLANG_PP_LAYER_PARTITION")), "SGLANG_PP_LAYER_PARTITION")
}

func (sglang) describeFeatures(e *Engine, f Facts) {
	s := e.settings
	for feature, key := range map[string]string{"kv_sharding": "enable_kv_cache_sharding", "layer_split": "enable_dsa_cache_layer_split"} {
		f.addFeature(feature, s.on(key), s.source(key))
	}
	const allRanks = "SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER"
	f.addFeature("all_cp_ranks", f.Text("model.hybrid") == "true" && f.Text("model.mla") == "true", e.model.path)
	f.addFeature("all_cp_ranks", isTrue(e.getenv(allRanks)), allRanks)
}
