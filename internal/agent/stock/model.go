package stock

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/checkpoint"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/agent/weights"
)

// ModelsRoute lists the models of both kinds of engine.
const ModelsRoute = "/v1/models"

// ServedModel is an entry of ModelsRoute.
type ServedModel struct {
	ID, Root, Parent string
	Owner            string `json:"owned_by"`
	ContextLength    int    `json:"max_model_len"`
}

// AskModels returns at least one model, and notes the context length that the engine has resolved.
func AskModels(ctx context.Context, at probe.Server, into settings.Settings) ([]ServedModel, error) {
	var reply struct{ Data []ServedModel }
	if err := AskJSON(ctx, at, ModelsRoute, &reply); err != nil {
		return nil, err
	}
	if len(reply.Data) == 0 {
		return nil, ErrOtherKind
	}
	if n := reply.Data[0].ContextLength; n > 0 {
		into.Set(settings.ContextKey, ModelsRoute, strconv.Itoa(n))
	}
	return reply.Data, nil
}

func (e *Engine) readModelConfig() checkpoint.Config {
	var overrides map[string]any
	if e.Settings.Decode(settings.OverridesKey, &overrides) != nil {
		return checkpoint.Config{}
	}
	model := cmp.Or(e.Settings.Text("hf_config_path"), e.Settings.Text(settings.ModelKey))
	return checkpoint.ReadConfig(func() string { return e.kind.Folder(e, model) }, overrides)
}

// Hub is where the engine looks for a model that is no local folder.
func (e *Engine) Hub() checkpoint.Hub {
	return checkpoint.Hub{Getenv: e.Getenv, Revision: e.Settings.Text("revision")}
}

// Loading returns the engine with the kind and the checkpoint that a plug-in has reported, if the command line does not tell them.
func (e *Engine) Loading(kind Kind, model, revision, loadFormat, downloadDir string) *Engine {
	if e.Recognized {
		return e
	}
	loading := *e
	loading.kind, loading.Settings = kind, maps.Clone(e.Settings)
	reported := map[string]string{settings.ModelKey: model, "revision": revision, "load_format": loadFormat, "download_dir": downloadDir}
	for key, value := range reported {
		loading.Settings.Set(key, "a plug-in", value)
	}
	return &loading
}

// Weights returns model.weights, which is empty where the engine loads no checkpoint that is on this machine.
// The engine may download or update the checkpoint as it starts, so only a call after that is certain.
func (e *Engine) Weights() (facts.Fact, error) {
	format := strings.ToLower(cmp.Or(e.Settings.Text("load_format"), "auto"))
	if e.kind == nil || !slices.Contains(safetensorsFormats, format) {
		return facts.Fact{Value: ""}, nil
	}
	return checkpoint.Digest(func() (c weights.Checkpoint, configFolder string) {
		return e.kind.Checkpoint(e, format), e.kind.Folder(e, e.Settings.Text(settings.ModelKey))
	})
}

// safetensorsFormats are the values of --load-format with which an engine reads the model's safetensors files.
var safetensorsFormats = []string{
	"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral", "layered", "bitsandbytes",
}

// DescribeModel adds what both engines spell alike.
func (e *Engine) DescribeModel(f facts.Facts) {
	s := e.Settings
	f.Take("model.name", s, settings.ModelKey)
	f.Take("model.name", s, "served_model_name")
	f.Allow("model.name", s["served_model_name"].Values...)
	if s.Text("revision") != "main" { // That is also what no revision means.
		f.Take("model.revision", s, "revision")
	}
	// vLLM's command line may also have 32k, or -1 for what fits.
	if n := s.Number(settings.ContextKey); n > 0 && n <= math.MaxInt32 {
		f.Set("model.context_length", n, s.Source(settings.ContextKey))
	}
	f.Take("kv.model_path", s, settings.ModelKey)
	f.Take("kv.engine_version", s, settings.VersionKey)
}

// DescribeDTypes gives only what is certain. settled says that the engine has already
// replaced a cache dtype of "auto" where its checkpoint asks for that.
func (e *Engine) DescribeDTypes(f facts.Facts, settled bool) {
	s, m := e.Settings, e.Model
	saved := m.DType()
	// What an engine makes of float32 depends on the device.
	if (e.Recognized || s.Has("dtype")) && saved != "float32" {
		f.Set("kv.model_dtype", engine.CanonicalDType(saved), m.Path)
	}
	f.Set("kv.model_dtype", engine.CanonicalDType(s.Text("dtype")), s.Source("dtype"))

	const key = settings.CacheDTypeKey
	switch setting := cmp.Or(s.Text(key), "auto"); {
	case !e.Recognized && !s.Has(key):
	case setting != "auto":
		f.Take("kv.dtype_setting", s, key)
		f.Take("kv.dtype", s, key)
	case settled || m.Found() && !m.Quantized:
		f.Set("kv.dtype_setting", setting, s.Source(key))
		if dtype, known := f["kv.model_dtype"]; known {
			f["kv.dtype"] = dtype
		}
	}
}
