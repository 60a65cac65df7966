package learn

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/kvregistry/kvregistry/engine"
)

// vllm tells its model and its cache over HTTP, but its role, connector and sizes only on its command line.
type vllm struct{}

const (
	vllmPort  = 8000
	cacheInfo = "vllm:cache_config_info"
)

func (vllm) grammar() grammar {
	return grammar{
		single: []string{
			"model_path: --model", "--revision", "--load-format", "--download-dir", "--hf-config-path", overridesKey + ": --hf-overrides",
			"--host", "--port", "--uds", "--ssl-certfile", "--nnodes -n", "--node-rank -r",
			"tp: --tensor-parallel-size -tp", "pp: --pipeline-parallel-size -pp", "dp: --data-parallel-size -dp",
			"pcp: --prefill-context-parallel-size -pcp", "dcp: --decode-context-parallel-size -dcp",
			"dp_local: --data-parallel-size-local -dpl", "dp_rank: --data-parallel-rank -dpn",
			"dp_start: --data-parallel-start-rank -dpr", "dp_backend: --data-parallel-backend -dpb", "--distributed-executor-backend",
			"--dtype", "--kv-cache-dtype", "--block-size", "--attention-backend", "--attention-config -ac",
			"--speculative-config -sc", "--spec-method", "--spec-model", "--kv-transfer-config",
			contextKey + ": --max-model-len", "--kv-offloading-size",
		},
		lists: []string{"--served-model-name", "--api-key"},
		switches: []string{
			"--headless", "--grpc", "hybrid_lb: --data-parallel-hybrid-lb -dph", "external_lb: --data-parallel-external-lb -dpe",
			"multi_port: --data-parallel-multi-port-external-lb -dpm", "--disable-hybrid-kv-cache-manager",
		},
	}
}

func (vllm) arguments(words []string) ([]string, bool) {
	return after(words, "vllm serve", "-m vllm.entrypoints.cli.main serve", "-m vllm.entrypoints.openai.api_server")
}

func (k vllm) read(e *Engine, args []string) error {
	s, positional, err := k.grammar().parse(args)
	if err != nil {
		return err
	}
	s.setModel(positional)
	s.expandRecipe()
	e.settings, e.APIKey = s, cmp.Or(s.text("api_key"), e.getenv("VLLM_API_KEY"))
	if s.on("headless") {
		e.NodeRank = s.size("node_rank")
	}
	return e.readTransfer()
}

func (vllm) listener(e *Engine) listener {
	s := e.settings
	return listener{s.text("host"), s.port(vllmPort), s.has("ssl_certfile"), "VLLM_HOST_IP"}
}

func (k vllm) ask(ctx context.Context, at Server, s settings) error {
	var reply struct{ Version string }
	if err := at.getJSON(ctx, "/version", &reply); err != nil || reply.Version == "" {
		return cmp.Or(err, errOtherKind)
	}
	modelErr := k.askModel(ctx, at, s)
	if errors.Is(modelErr, errOtherKind) {
		return modelErr
	}
	s.set(versionKey, "/version", reply.Version)
	return cmp.Or(optional(k.askCache(ctx, at, s)), modelErr)
}

func (vllm) askModel(ctx context.Context, at Server, s settings) error {
	models, err := at.models(ctx, s)
	if err != nil || !slices.Contains([]string{"vllm", "vllm-frontend-rs"}, models[0].Owner) {
		return cmp.Or(err, errOtherKind)
	}
	var names []string
	for _, m := range models {
		if m.Parent == "" { // The others are LoRA adapters.
			names = append(names, m.ID)
		}
	}
	s.set("served_model_name", modelsRoute, names...)
	if root := models[0].Root; root != "" {
		s.set(modelKey, modelsRoute, root)
	}
	return nil
}

// askCache reads the labels of one metric, which has a series for each DP rank. --disable-log-stats removes it.
func (vllm) askCache(ctx context.Context, at Server, s settings) error {
	body, err := at.get(ctx, "/metrics")
	if err != nil {
		return err
	}
	var series bytes.Buffer
	for line := range bytes.Lines(body) {
		if bytes.HasPrefix(line, []byte(cacheInfo+"{")) {
			series.Write(line)
		}
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(&series)
	keys := map[string]string{
		"block_size": "block_size", "cache_dtype": cacheDTypeKey, "kv_cache_layout": "layout", slidingWindowKey: slidingWindowKey,
	}
	ranks := map[string]bool{}
	for _, metric := range families[cacheInfo].GetMetric() {
		for _, label := range metric.GetLabel() {
			if key, wanted := keys[label.GetName()]; wanted && label.GetValue() != "None" {
				s.set(key, "/metrics", label.GetValue())
			}
			if label.GetName() == "engine" {
				ranks[label.GetValue()] = true
			}
		}
	}
	if len(ranks) > 0 {
		s.set("dp_served", "/metrics", strconv.Itoa(len(ranks)))
	}
	return err
}

func (k vllm) describe(e *Engine, given *engine.Spec, r *Report) {
	s, f := e.settings, r.Facts
	e.describeModel(f)
	e.describeDTypes(f, s.has("dp_served"))
	if s.has("dp_served") || e.model.members == nil || f.Text("model.hybrid") == "false" { // vLLM enlarges a hybrid's blocks as it starts.
		f.Set("kv.block_size", s.number("block_size"), s.source("block_size"))
	}
	f.take("kv.layout", s, "layout")
	k.describeSlidingWindow(s, f)
	if e.recognized {
		k.describeSizes(e, f)
		k.describeBackend(s, f)
		k.describeDraft(e, f)
		k.describeHybridManager(e, f)
		if isTrue(e.getenv("VLLM_MLA_DISABLE")) {
			f.Set("model.mla", false, "VLLM_MLA_DISABLE")
		}
	} else {
		r.NoRole = "vLLM does not tell its role over HTTP"
		if given.Role != "" && given.Model.Name == "" && (given.Connector == "" || given.Parallel.TP == 0) {
			r.warn("vLLM does not tell its connector and sizes over HTTP: give --connector and --tp, or they count as generic and 1")
		}
	}
	f.Set("parallel.dp", s.number("dp_served"), s.source("dp_served"))
	e.describeTransfer(given, r)
}

func (vllm) describeSizes(e *Engine, f Facts) {
	s := e.settings
	for _, axis := range []string{"dp", "pp", "tp", "pcp", "dcp"} {
		f.Set("parallel."+axis, s.size(axis), s.source(axis))
	}
	// An API server numbers only the DP ranks behind it.
	for _, key := range []string{"hybrid_lb", "dp_start"} {
		if s.has(key) && s.text(key) != "false" {
			f.Set("parallel.dp", s.number("dp_local"), s.source("dp_local"))
		}
	}
	for _, key := range []string{"external_lb", "dp_rank", "multi_port"} {
		if s.has(key) && s.text(key) != "false" {
			f.Set("parallel.dp", 1, s.source(key))
		}
	}
	if s.size("pp") > 1 {
		f.Set("parallel.pp_layers", numbers(e.getenv("VLLM_PP_LAYER_PARTITION")), "VLLM_PP_LAYER_PARTITION")
	}
}

// Ranks lists the DP ranks of an engine that serves each on a port of its own, from the endpoint's port upwards.
func (e *Engine) Ranks() (ranks []int) {
	s := e.settings
	if !s.on("multi_port") {
		return nil
	}
	first := s.number("node_rank") * s.size("dp_local")
	if s.has("dp_start") {
		first = s.number("dp_start")
	}
	for local := range min(s.size("dp_local"), engine.Limits{}.WithDefaults().Workers) {
		ranks = append(ranks, first+local)
	}
	return ranks
}
