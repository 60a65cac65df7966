package learn

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// modelConfig is a model's config.json, with the language model's part laid over the rest.
// It is empty if the file is not on this machine.
type modelConfig struct {
	members map[string]any
	path    string
	// quantized says that the checkpoint may choose the cache's dtype.
	quantized bool
	problem   error
}

// notJSON matches the numbers that Python writes and JSON lacks, as in Mamba's time_step_limit.
var notJSON = regexp.MustCompile(`([:,\[]\s*)(-?Infinity|NaN)\b`)

func (e *Engine) readModelConfig() modelConfig {
	m, err := within(fileTimeout, func() (modelConfig, error) {
		return readConfig(e.folderOf(cmp.Or(e.settings.text("hf_config_path"), e.settings.text(modelKey)))), nil
	})
	var overrides map[string]any
	if m.members == nil || e.settings.decode(overridesKey, &overrides) != nil {
		return modelConfig{path: m.path, problem: cmp.Or(err, m.problem)}
	}
	merged(m.members, overrides)
	m = m.flattened()
	m.quantized = m.quantized || m.members["quantization_config"] != nil
	return m
}

func readConfig(folder string) modelConfig {
	m := modelConfig{path: filepath.Join(folder, "config.json")}
	text, err := os.ReadFile(m.path)
	if folder == "" || err != nil {
		return modelConfig{}
	}
	if err := json.Unmarshal(notJSON.ReplaceAll(textfile.ToUTF8(text), []byte("${1}null")), &m.members); err != nil {
		return modelConfig{path: m.path, problem: fmt.Errorf("%s is not a JSON object: %w", m.path, err)}
	}
	_, err = os.Stat(filepath.Join(folder, "hf_quant_config.json"))
	m.quantized = err == nil
	return m
}

// flattened lays the language model's part over the rest.
func (m modelConfig) flattened() modelConfig {
	m.members = maps.Clone(m.members)
	for _, key := range []string{"thinker_config", "text_config", "llm_config", "language_config"} {
		inner, _ := m.members[key].(map[string]any)
		maps.Copy(m.members, inner)
	}
	return m
}

// number returns the first of the members that is a number.
func (m modelConfig) number(keys ...string) int {
	for _, key := range keys {
		if n, ok := m.members[key].(float64); ok {
			return int(n)
		}
	}
	return 0
}

func (m modelConfig) layers() int { return m.number("num_hidden_layers", "n_layer") }
func (m modelConfig) mla() bool {
	return m.number("kv_lora_rank") > 0 || m.members["compress_ratios"] != nil
}

var (
	hybridMember = regexp.MustCompile(`^(mamba_|ssm_|linear_(attn|conv|num)_|hybrid_override_pattern|full_attention_interval|attn_type_list|conv_L_cache)`)
	hybridLayer  = regexp.MustCompile(`mamba|linear|conv|recurrent|hybrid`)
)

func (m modelConfig) hybrid() bool {
	for key, value := range m.members {
		if value != nil && hybridMember.MatchString(key) {
			return true
		}
	}
	layers, _ := json.Marshal([]any{m.members["layer_types"], m.members["layers_block_type"], m.members["block_types"]})
	return hybridLayer.Match(layers)
}

func (m modelConfig) describe(r *Report) {
	if m.problem != nil {
		r.warn("the model's layers and heads stay unknown, as %v", m.problem)
	}
	if m.layers() == 0 { // The file has another form, or leaves the sizes to the model's code.
		return
	}
	f := r.Facts
	f.Set("model.layers", m.layers(), m.path)
	f.Set("model.mla", m.mla(), m.path)
	f.Set("model.hybrid", m.hybrid(), m.path)
	if m.members["multi_query"] != true { // There the count depends on the architecture.
		f.Set("model.kv_heads", m.number("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num",
			"num_attention_groups", "num_attention_heads", "n_head"), m.path)
	}
}

// describeWeights has what both engines spell alike.
func (e *Engine) describeWeights(f Facts) {
	s := e.settings
	f.take("model.name", s, modelKey)
	f.take("model.name", s, "served_model_name")
	f.allow("model.name", s["served_model_name"].values...)
	if s.text("revision") != "main" { // That is also what no revision means.
		f.take("model.revision", s, "revision")
	}
	f.take("kv.model_path", s, modelKey)
	f.take("kv.engine_version", s, versionKey)
}

// describeDTypes gives only what is certain. settled says that the engine has already
// replaced a cache dtype of "auto" where its checkpoint asks for that.
func (e *Engine) describeDTypes(f Facts, settled bool) {
	s, m := e.settings, e.model
	saved, _ := cmp.Or(m.members["dtype"], m.members["torch_dtype"]).(string)
	// What an engine makes of float32 depends on the device.
	if (e.recognized || s.has("dtype")) && saved != "float32" {
		f.Set("kv.model_dtype", engine.CanonicalDType(saved), m.path)
	}
	f.Set("kv.model_dtype", engine.CanonicalDType(s.text("dtype")), s.source("dtype"))

	const key = "kv_cache_dtype"
	switch setting := cmp.Or(s.text(key), "auto"); {
	case !e.recognized && !s.has(key):
	case setting != "auto":
		f.take("kv.dtype_setting", s, key)
		f.take("kv.dtype", s, key)
	case settled || m.members != nil && !m.quantized:
		f.Set("kv.dtype_setting", setting, s.source(key))
		if dtype, known := f["kv.model_dtype"]; known {
			f["kv.dtype"] = dtype
		}
	}
}
