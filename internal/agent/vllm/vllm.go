// Package vllm has all that the agent knows of a stock vLLM engine: its flags, routes, probes, load and bootstrap server.
package vllm

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/checkpoint"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/weights"
)

// Kind is vLLM, which tells its model and its cache over HTTP, but its role, connector and sizes only on its command line.
type Kind struct{}

const (
	defaultPort  = 8000
	hostVariable = "VLLM_HOST_IP"
)

var grammar = settings.Grammar{
	Single: []string{
		"model_path: --model", "--revision", "--load-format", "--download-dir", "--hf-config-path",
		settings.OverridesKey + ": --hf-overrides",
		"--host", "--port", "--uds", "--ssl-certfile", "--nnodes -n", "--node-rank -r", "--api-server-count -asc",
		"tp: --tensor-parallel-size -tp", "pp: --pipeline-parallel-size -pp", "dp: --data-parallel-size -dp",
		"pcp: --prefill-context-parallel-size -pcp", "dcp: --decode-context-parallel-size -dcp",
		"dp_local: --data-parallel-size-local -dpl", "dp_rank: --data-parallel-rank -dpn",
		"dp_start: --data-parallel-start-rank -dpr", "dp_backend: --data-parallel-backend -dpb", "--distributed-executor-backend",
		"--dtype", "--kv-cache-dtype", "--block-size", "--attention-backend", "--attention-config -ac",
		"--speculative-config -sc", "--spec-method", "--spec-model", "--kv-transfer-config",
		settings.ContextKey + ": --max-model-len", "--kv-offloading-size", stock.EventsFlag,
	},
	Lists: []string{"--served-model-name", "--api-key"},
	Switches: []string{
		"--headless", "--grpc", "hybrid_lb: --data-parallel-hybrid-lb -dph", "external_lb: --data-parallel-external-lb -dpe",
		"multi_port: --data-parallel-multi-port-external-lb -dpm", "--disable-hybrid-kv-cache-manager",
	},
}

// Arguments implements stock.Kind.
func (Kind) Arguments(words []string) ([]string, bool) {
	return stock.After(words, "vllm serve", "-m vllm.entrypoints.cli.main serve", "-m vllm.entrypoints.openai.api_server")
}

// HostVariables implements stock.Kind.
func (Kind) HostVariables() []string { return []string{hostVariable} }

// Read implements stock.Kind.
func (Kind) Read(read *stock.Engine, args []string) error {
	s, err := grammar.Parse(args)
	if err != nil {
		return err
	}
	expandRecipe(s)
	read.Settings = s
	e, err := withConnectors(read)
	if err != nil {
		return err
	}
	t := &e.transfer
	e.Launch = stock.Launch{
		Name: t.ours("name"), APIKey: cmp.Or(s.Text("api_key"), e.Getenv("VLLM_API_KEY")), NodeRank: e.nodeRank(),
		Endpoint: facts.Fact{Value: t.ours("endpoint"), Source: s.Source(transferKey)},
		Listener: stock.ListenerOf(s, "0.0.0.0", defaultPort), Connector: e.connector(),
		SelfRegisters:  t.Name != "" && (t.connector() == "" || t.connector() == engine.Generic && t.Module != ""),
		GuessesAddress: t.connector() != "" && t.connector() != engine.Generic && !e.usesNIXL() && !e.usesRay(),
	}
	e.Listener.DualStack = true // vLLM binds the socket itself, and leaves IPV6_V6ONLY off.
	if s.On("multi_port") {
		e.PortRanks = e.localRanks()
	}
	return nil
}

// Folder implements stock.Kind.
func (Kind) Folder(e *stock.Engine, model string) string {
	if e.Getenv("VLLM_MODEL_REDIRECT_PATH") != "" && e.Settings.Source(settings.ModelKey) != stock.ModelsRoute {
		return "" // The command line's model may stand for another.
	}
	return hubOf(e).Folder(model)
}

func hubOf(e *stock.Engine) checkpoint.Hub {
	hub := e.Hub()
	hub.UnknownRevision = !e.Recognized && !e.Settings.Has("revision") // vLLM does not tell it over HTTP.
	return hub
}

// Checkpoint implements stock.Kind. With --download-dir, vLLM resolves the revision in the usual cache,
// and leaves a ref in the other as it was.
func (k Kind) Checkpoint(e *stock.Engine, loadFormat string) weights.Checkpoint {
	hub, model, downloads := hubOf(e), e.Settings.Text(settings.ModelKey), e.Settings.Text("download_dir")
	folder := k.Folder(e, model)
	switch {
	case downloads == "" || !hub.Serves(model):
	case folder != "":
		folder = hub.Commit(downloads, model, filepath.Base(folder))
	default:
		folder = hub.Snapshot(downloads, model)
	}
	return weights.Checkpoint{Folder: folder, Consolidated: loadFormat == "mistral" || loadFormat == "auto"}
}

// HasSwitched implements stock.Kind. vLLM keeps its role.
func (Kind) HasSwitched(context.Context, probe.Server, settings.Settings) bool { return false }

// Ask implements stock.Kind.
func (Kind) Ask(ctx context.Context, at probe.Server, s settings.Settings) error {
	var reply struct{ Version string }
	if err := stock.AskJSON(ctx, at, "/version", &reply); err != nil {
		return err
	}
	modelErr := askModel(ctx, at, s)
	if reply.Version == "" || errors.Is(modelErr, stock.ErrOtherKind) {
		return stock.ErrOtherKind
	}
	s.Set(settings.VersionKey, "/version", reply.Version)
	return errors.Join(stock.Optional(askCache(ctx, at, s)), stock.Optional(askEvents(ctx, at, s)), modelErr)
}

func askModel(ctx context.Context, at probe.Server, s settings.Settings) error {
	models, err := stock.AskModels(ctx, at, s)
	if err != nil {
		return err
	}
	if !slices.Contains([]string{"vllm", "vllm-frontend-rs"}, models[0].Owner) {
		return stock.ErrOtherKind
	}
	var names []string
	for _, m := range models {
		if m.Parent == "" { // The others are LoRA adapters.
			names = append(names, m.ID)
		}
	}
	s.Set("served_model_name", stock.ModelsRoute, names...)
	if root := models[0].Root; root != "" {
		s.Set(settings.ModelKey, stock.ModelsRoute, root)
	}
	return nil
}

// askCache reads the labels of one metric, which has a series for each DP rank. --disable-log-stats removes it.
func askCache(ctx context.Context, at probe.Server, s settings.Settings) error {
	body, err := stock.Ask(ctx, at, "/metrics")
	if err != nil {
		return err
	}
	keys := map[string]string{
		"block_size": "block_size", "cache_dtype": settings.CacheDTypeKey, "kv_cache_layout": "layout", slidingWindowKey: slidingWindowKey,
	}
	ranks := map[string]bool{}
	for _, metric := range metrics(body).series("vllm:cache_config_info") {
		for _, label := range metric.GetLabel() {
			if key, wanted := keys[label.GetName()]; wanted && label.GetValue() != "None" {
				s.Set(key, "/metrics", label.GetValue())
			}
			if label.GetName() == "engine" {
				ranks[label.GetValue()] = true
			}
		}
	}
	if len(ranks) > 0 {
		s.Set("dp_served", "/metrics", strconv.Itoa(len(ranks)))
	}
	return nil
}

// Describe implements stock.Kind.
func (Kind) Describe(read *stock.Engine, given *engine.Spec, r *stock.Report) {
	e, _ := withConnectors(read) // Read has refused what fails.
	s, f := e.Settings, r.Facts
	if f.Text("model.mla") == "true" && !e.Model.ListedAsMLA() { // vLLM may expand its latent cache.
		delete(f, "model.mla")
	}
	e.DescribeModel(f)
	e.DescribeDTypes(f, s.Has("dp_served"))
	if s.Has("dp_served") || !e.Model.Found() || f.Text("model.hybrid") == "false" { // vLLM enlarges a hybrid's blocks as it starts.
		f.Set("kv.block_size", s.Number("block_size"), s.Source("block_size"))
	}
	f.Take("kv.layout", s, "layout")
	describeSlidingWindow(s, f)
	if e.Recognized {
		e.describeSizes(f)
		describeBackend(s, f)
		e.describeDraft(f)
		e.describeHybridManager(f)
		if settings.IsTrue(e.Getenv("VLLM_MLA_DISABLE")) {
			f.Set("model.mla", false, "VLLM_MLA_DISABLE")
		}
	} else {
		r.NoRole = "vLLM does not tell its role over HTTP"
		if given.Role != "" && given.Model.Name == "" && (given.Connector == "" || given.Parallel.TP == 0) {
			r.Warn("vLLM does not tell its connector and sizes over HTTP: give --connector and --tp, or they count as generic and 1")
		}
	}
	f.Set("parallel.dp", s.Number("dp_served"), s.Source("dp_served"))
	e.describeTransfer(given, r)
	e.describeEvents(given, r)
}

func (e *instance) describeSizes(f facts.Facts) {
	s := e.Settings
	for _, axis := range []string{"dp", "pp", "tp", "pcp", "dcp"} {
		f.Set("parallel."+axis, s.Size(axis), s.Source(axis))
	}
	// An API server numbers only the DP ranks behind it.
	for _, key := range []string{"hybrid_lb", "dp_start"} {
		if s.Has(key) && s.Text(key) != "false" {
			f.Set("parallel.dp", s.Number("dp_local"), s.Source("dp_local"))
		}
	}
	for _, key := range []string{"external_lb", "dp_rank", "multi_port"} {
		if s.Has(key) && s.Text(key) != "false" {
			f.Set("parallel.dp", 1, s.Source(key))
		}
	}
	if s.Size("pp") > 1 {
		f.Set("parallel.pp_layers", settings.Numbers(e.Getenv("VLLM_PP_LAYER_PARTITION")), "VLLM_PP_LAYER_PARTITION")
	}
}
