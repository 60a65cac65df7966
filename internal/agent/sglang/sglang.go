// Package sglang has all that the agent knows of a stock SGLang engine: its flags, routes, probes, load and bootstrap server.
package sglang

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/weights"
)

// Kind is SGLang, which tells nearly everything in /server_info, under the names of its flags.
type Kind struct{}

const (
	defaultPort = 30000
	// startModeKey is the mode at the start, and modeNowKey the one after any switch of role.
	startModeKey, modeNowKey = "disaggregation_mode", "mode_now"
)

var grammar = settings.Grammar{
	Single: []string{
		"--model-path --model", "--served-model-name", "--revision", "--json-model-override-args", "--load-format", "--download-dir",
		"--host", "--port", "--api-key", "--ssl-certfile", "--node-rank", "--nnodes", stock.EventsFlag,
		"--tp-size --tensor-parallel-size", "--pp-size --pipeline-parallel-size", "--dp-size --data-parallel-size",
		"--attn-dp-size --attention-data-parallel-size", "--attn-cp-size --attention-context-parallel-size",
		"--dcp-size --decode-context-parallel-size",
		"--context-length", "--dtype", "--kv-cache-dtype", "--page-size", "--speculative-algorithm",
		"--disaggregation-mode", "--disaggregation-transfer-backend", "--disaggregation-bootstrap-port",
	},
	Switches: []string{
		"grpc: --grpc-mode", "--enable-dp-attention", "--enable-pd-role-switch",
		"--enable-kv-cache-sharding", "--enable-dsa-cache-layer-split",
	},
}

// Arguments implements stock.Kind.
func (Kind) Arguments(words []string) ([]string, bool) {
	return stock.After(words, "-m sglang.launch_server", "-msglang.launch_server", "sglang serve")
}

// HostVariables implements stock.Kind.
func (Kind) HostVariables() []string { return []string{"SGLANG_HOST_IP", "HOST_IP"} }

// Read implements stock.Kind.
func (Kind) Read(e *stock.Engine, args []string) error {
	s, err := grammar.Parse(args)
	if err != nil {
		return err
	}
	listener := stock.ListenerOf(s, "127.0.0.1", defaultPort)
	if settings.IsTrue(e.Getenv("SGLANG_RUST_SERVER")) { // It serves the bootstrap routes on the API's port.
		s.Set("disaggregation_bootstrap_port", "SGLANG_RUST_SERVER", strconv.Itoa(listener.Port))
	}
	e.Settings, e.Launch = s, stock.Launch{
		APIKey: s.Text("api_key"), NodeRank: s.Number("node_rank"), Listener: listener, Connector: engine.SGLang,
		GuessesAddress: e.Getenv("SGLANG_LOCAL_IP_NIC") == "", GuessesByHostname: true,
	}
	return nil
}

// Variables implements stock.Kind. SGLang needs none.
func (Kind) Variables(*stock.Engine, string) map[string]string { return nil }

// Folder implements stock.Kind.
func (Kind) Folder(e *stock.Engine, model string) string { return e.Hub().Folder(model) }

// Checkpoint implements stock.Kind. SGLang takes a complete snapshot from --download-dir or the usual cache, and asks the hub nothing.
func (Kind) Checkpoint(e *stock.Engine, loadFormat string) weights.Checkpoint {
	hub, model, downloads := e.Hub(), e.Settings.Text(settings.ModelKey), e.Settings.Text("download_dir")
	folder := hub.Folder(model)
	if downloads != "" && hub.Serves(model) {
		inUsual, _ := filepath.Glob(filepath.Join(folder, "*.safetensors"))
		if downloaded := hub.Snapshot(downloads, model); downloaded != "" || len(inUsual) == 0 {
			folder = downloaded
		}
	}
	return weights.Checkpoint{Folder: folder, Consolidated: loadFormat == "mistral"}
}

// Ask implements stock.Kind.
func (Kind) Ask(ctx context.Context, at probe.Server, s settings.Settings) error {
	var info map[string]json.RawMessage
	if err := stock.AskJSON(ctx, at, "/server_info", &info); err != nil {
		return err
	}
	if info["tp_size"] == nil {
		return stock.ErrOtherKind
	}
	s.Set(settings.VersionKey, "/server_info")
	withoutFlag := []string{settings.VersionKey, stock.EventSourcesKey, "enable_cp_tp_group_sharing"}
	for _, key := range append(grammar.Keys(), withoutFlag...) {
		text := string(info[key])
		if text != "" && text != "null" {
			_ = json.Unmarshal(info[key], &text) // Anything but a string stays as it is written.
			s.Set(key, "/server_info", text)
		}
	}
	mode, err := modeNow(ctx, at, s)
	if mode != "" {
		s.Set(modeNowKey, "/model_info", mode)
	}
	_, modelsErr := stock.AskModels(ctx, at, s)
	return errors.Join(err, stock.Optional(modelsErr))
}

// modeNow is empty for an engine that cannot switch its role. /server_info does not follow a switch.
func modeNow(ctx context.Context, at probe.Server, s settings.Settings) (string, error) {
	if !s.On("enable_pd_role_switch") {
		return "", nil
	}
	var info struct {
		Mode string `json:"disaggregation_mode"`
	}
	err := stock.AskJSON(ctx, at, "/model_info", &info)
	return info.Mode, stock.Optional(err)
}

// HasSwitched implements stock.Kind.
func (Kind) HasSwitched(ctx context.Context, at probe.Server, s settings.Settings) bool {
	mode, _ := modeNow(ctx, at, s) // The next probe asks again.
	return mode != "" && mode != cmp.Or(s.Text(modeNowKey), s.Text(startModeKey))
}

// Describe implements stock.Kind.
func (Kind) Describe(e *stock.Engine, given *engine.Spec, r *stock.Report) {
	s, f := e.Settings, r.Facts
	if e.Model.IsA("zaya") { // SGLang counts that model's attention and experts as two layers.
		delete(f, "model.layers")
	}
	for _, key := range []string{startModeKey, modeNowKey} {
		if mode := engine.Role(s.Text(key)); mode == engine.Prefill || mode == engine.Decode {
			f.Take("role", s, key)
		}
	}
	r.Switched = s.Has(modeNowKey) && s.Text(modeNowKey) != s.Text(startModeKey)
	if f.Text("role") == "" {
		r.SetStandalone(given, "the lack of a --disaggregation-mode")
	}
	f.Set("connector", engine.SGLang, "the kind of engine")
	const bootstrap, backend, draft = "disaggregation_bootstrap_port", "disaggregation_transfer_backend", "speculative_algorithm"
	f.Set("bootstrap.port", cmp.Or(s.Number(bootstrap), stock.DefaultBootstrapPort), s.Source(bootstrap))
	e.DescribeModel(f)
	e.DescribeDTypes(f, false)
	f.Set("kv.block_size", s.Number("page_size"), s.Source("page_size"))
	if e.Answered() || s.Text(backend) != "mooncake_tcp" { // SGLang renames that one as it starts.
		f.Set("kv.transfer_backend", cmp.Or(s.Text(backend), "mooncake"), s.Source(backend))
	}
	f.Set("kv.draft", "none", s.Source(draft))
	if slices.Contains([]string{"DFLASH", "DSPARK"}, strings.ToUpper(s.Text(draft))) {
		f.Take("kv.draft", s, draft)
	}
	describeSizes(e, f)
	describeFeatures(e, f)
	describeEvents(e, given, r)
}

// describeSizes gives the sizes of attention, which holds the cache. --tp-size counts all of a stage's ranks.
func describeSizes(e *stock.Engine, f facts.Facts) {
	s := e.Settings
	dpKey, groups := "dp_size", 1
	if s.Size("attn_dp_size") > 1 {
		dpKey = "attn_dp_size"
	}
	if s.Size("attn_dp_size") > 1 || s.On("enable_dp_attention") {
		groups = s.Size(dpKey)
	}
	cp := s.Size("attn_cp_size")
	tp := s.Size("tp_size") / groups / cp
	if s.On("enable_cp_tp_group_sharing") { // Each CP rank then transfers as a TP rank.
		tp, cp = cp, 1
	}
	f.Set("parallel.dp", s.Size(dpKey), s.Source(dpKey))
	f.Set("parallel.tp", tp, s.Source("tp_size"))
	f.Set("parallel.pcp", cp, s.Source("attn_cp_size"))
	f.Set("parallel.dcp", s.Size("dcp_size"), s.Source("dcp_size"))
	stages, layers := s.Size("pp_size"), e.Model.Layers()
	f.Set("parallel.pp", stages, s.Source("pp_size"))
	if stages == 1 {
		return
	}
	if layers > stages && layers%stages != 0 { // The last stages get the spare layers, unlike in vLLM.
		split := make([]int, stages)
		for i := range split {
			split[i] = (layers + i) / stages
		}
		f.Set("parallel.pp_layers", split, settings.ByDefault)
	}
	f.Set("parallel.pp_layers", settings.Numbers(e.Getenv("SGLANG_PP_LAYER_PARTITION")), "SGLANG_PP_LAYER_PARTITION")
}

func describeFeatures(e *stock.Engine, f facts.Facts) {
	s := e.Settings
	for feature, key := range map[string]string{"kv_sharding": "enable_kv_cache_sharding", "layer_split": "enable_dsa_cache_layer_split"} {
		f.AddFeature(feature, s.On(key), s.Source(key))
	}
	const allRanks = "SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER"
	f.AddFeature("all_cp_ranks", f.Text("model.hybrid") == "true" && f.Text("model.mla") == "true", e.Model.Path)
	f.AddFeature("all_cp_ranks", settings.IsTrue(e.Getenv(allRanks)), allRanks)
}
