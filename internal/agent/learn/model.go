package learn

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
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
	// nested says that the language model has a part of its own.
	nested  bool
	problem error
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
	if folder == "" {
		return modelConfig{}
	}
	text, err := readSmallFile(m.path)
	if errors.Is(err, errTooLarge) {
		return modelConfig{path: m.path, problem: err}
	}
	if err != nil {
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
	outer := m
	m.members = maps.Clone(m.members)
	for _, key := range []string{"thinker_config", "text_config", "llm_config", "language_config"} {
		if inner, ok := m.members[key].(map[string]any); ok {
			m.nested = true
			maps.Copy(m.members, inner)
		}
	}
	// Where the two parts disagree, vLLM takes the outer dtype and SGLang the inner.
	switch inner := m.dtype(); {
	case outer.dtype() == "":
	case inner == "":
		m.members["dtype"] = outer.dtype()
	case inner != outer.dtype():
		m.members["dtype"], m.members["torch_dtype"] = nil, nil
	}
	return m
}

func (m modelConfig) dtype() string {
	saved, _ := m.members["dtype"].(string)
	older, _ := m.members["torch_dtype"].(string)
	return cmp.Or(saved, older)
}

// describeModel has what both engines spell alike.
func (e *Engine) describeModel(f Facts) {
	s := e.settings
	f.take("model.name", s, modelKey)
	f.take("model.name", s, "served_model_name")
	f.allow("model.name", s["served_model_name"].values...)
	if s.text("revision") != "main" { // That is also what no revision means.
		f.take("model.revision", s, "revision")
	}
	if n := s.number(contextKey); n > 0 && n <= math.MaxInt32 { // vLLM's command line may also have 32k, or -1 for what fits.
		f.Set("model.context_length", n, s.source(contextKey))
	}
	f.take("kv.model_path", s, modelKey)
	f.take("kv.engine_version", s, versionKey)
}

// describeDTypes gives only what is certain. settled says that the engine has already
// replaced a cache dtype of "auto" where its checkpoint asks for that.
func (e *Engine) describeDTypes(f Facts, settled bool) {
	s, m := e.settings, e.model
	saved := m.dtype()
	// What an engine makes of float32 depends on the device.
	if (e.recognized || s.has("dtype")) && saved != "float32" {
		f.Set("kv.model_dtype", engine.CanonicalDType(saved), m.path)
	}
	f.Set("kv.model_dtype", engine.CanonicalDType(s.text("dtype")), s.source("dtype"))

	const key = cacheDTypeKey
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
