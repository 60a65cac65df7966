// Package checkpoint finds a model's files on this machine, and reads its config.json as the engines do.
package checkpoint

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"

	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// Config is a model's config.json, with the language model's part laid over the rest.
// It is empty if the file is not on this machine.
type Config struct {
	members map[string]any
	Path    string
	// Quantized says that the checkpoint may choose the cache's dtype.
	Quantized bool
	// nested says that the language model has a part of its own.
	nested  bool
	problem error
}

// notJSON matches the numbers that Python writes and JSON lacks, as in Mamba's time_step_limit.
var notJSON = regexp.MustCompile(`([:,\[]\s*)(-?Infinity|NaN)\b`)

// ReadConfig reads the config in the folder that find returns, with the engine's overrides.
func ReadConfig(find func() string, overrides map[string]any) Config {
	m, err := within(fileTimeout, func() (Config, error) { return readConfig(find()), nil })
	if m.members == nil {
		return Config{Path: m.Path, problem: errors.Join(err, m.problem)}
	}
	settings.Merged(m.members, overrides)
	m = m.flattened()
	m.Quantized = m.Quantized || m.members["quantization_config"] != nil
	return m
}

func readConfig(folder string) Config {
	m := Config{Path: filepath.Join(folder, "config.json")}
	if folder == "" {
		return Config{}
	}
	text, err := readSmallFile(m.Path)
	if errors.Is(err, errTooLarge) {
		return Config{Path: m.Path, problem: err}
	}
	if err != nil {
		return Config{}
	}
	if err := json.Unmarshal(notJSON.ReplaceAll(textfile.ToUTF8(text), []byte("${1}null")), &m.members); err != nil {
		return Config{Path: m.Path, problem: fmt.Errorf("%s is not a JSON object: %w", m.Path, err)}
	}
	_, err = os.Stat(filepath.Join(folder, "hf_quant_config.json"))
	m.Quantized = err == nil
	return m
}

// flattened lays the language model's part over the rest.
func (m Config) flattened() Config {
	outer := m
	m.members = maps.Clone(m.members)
	for _, key := range []string{"thinker_config", "text_config", "llm_config", "language_config"} {
		if inner, ok := m.members[key].(map[string]any); ok {
			m.nested = true
			maps.Copy(m.members, inner)
		}
	}
	// Where the two parts disagree, vLLM takes the outer dtype and SGLang the inner.
	switch inner := m.DType(); {
	case outer.DType() == "":
	case inner == "":
		m.members["dtype"] = outer.DType()
	case inner != outer.DType():
		m.members["dtype"], m.members["torch_dtype"] = nil, nil
	}
	return m
}

// Found reports whether the file was read.
func (m Config) Found() bool { return m.members != nil }

// Has reports whether the config gives a member.
func (m Config) Has(key string) bool { return m.members[key] != nil }

// DType is the dtype in which the model was saved.
func (m Config) DType() string {
	saved, _ := m.members["dtype"].(string)
	older, _ := m.members["torch_dtype"].(string)
	return cmp.Or(saved, older)
}
