// Package facts holds a spec field by field, each with its source, so that several accounts of an engine can be merged.
package facts

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
)

// Fact is the value of one field of a spec, and where it came from.
type Fact struct {
	Value  any
	Source string
	// fits lists other values that do not contradict this one, such as a model's further names.
	fits []string
}

// String is the value as a person would type it.
func (f Fact) String() string {
	if v := reflect.ValueOf(f.Value); v.Kind() == reflect.String {
		return v.String()
	}
	text, _ := json.Marshal(f.Value) // Values are those of a spec.
	return string(text)
}

// Facts are a spec by its fields' paths, such as kv.block_size.
type Facts map[string]Fact

// Set ignores an empty text, list or number, which a spec takes for "not given".
func (f Facts) Set(field string, value any, source string) {
	if v := reflect.ValueOf(value); v.Kind() == reflect.Bool || v.IsValid() && !v.IsZero() {
		f[field] = Fact{Value: value, Source: source}
	}
}

// Text returns a field's value, or "" if it has none.
func (f Facts) Text(field string) string {
	if fact, ok := f[field]; ok {
		return fact.String()
	}
	return ""
}

// Allow names other values that do not contradict a field.
func (f Facts) Allow(field string, values ...string) {
	if fact, ok := f[field]; ok {
		fact.fits = values
		f[field] = fact
	}
}

// Take sets a field to a setting's text.
func (f Facts) Take(field string, s settings.Settings, key string) {
	f.Set(field, s.Text(key), s.Source(key))
}

// Drop removes the fields that begin with prefix.
func (f Facts) Drop(prefix string) {
	maps.DeleteFunc(f, func(field string, _ Fact) bool { return strings.HasPrefix(field, prefix) })
}

// AddFeature adds a feature if it holds.
func (f Facts) AddFeature(name string, holds bool, source string) {
	if holds {
		f.Set(featurePrefix+name, true, source)
	}
}

// featurePrefix makes each feature a field of its own, so that given and learned ones add up.
const featurePrefix = "features."

// Of lists the fields that a spec gives.
func Of(spec engine.Spec, source func(field string) string) Facts {
	f := Facts{}
	for _, name := range spec.Features {
		f.AddFeature(name, true, source("features"))
	}
	f.Set("extra", spec.Extra, source("extra"))
	spec.Features, spec.Extra = nil, nil
	var members map[string]json.RawMessage
	text, _ := json.Marshal(spec) // Without Extra it always encodes.
	_ = json.Unmarshal(text, &members)
	for key, member := range members {
		inner := map[string]json.RawMessage{}
		if json.Unmarshal(member, &inner) != nil {
			f.setJSON(key, member, source(key))
		}
		for name, value := range inner {
			f.setJSON(key+"."+name, value, source(key+"."+name))
		}
	}
	return f
}

func (f Facts) setJSON(field string, value json.RawMessage, source string) {
	var text string
	switch {
	case json.Unmarshal(value, &text) != nil:
		f.Set(field, value, source)
	case text != "" || strings.HasPrefix(field, "labels."):
		f[field] = Fact{Value: text, Source: source}
	}
}

// Spec is the inverse of Of.
func (f Facts) Spec() (spec engine.Spec, err error) {
	for _, field := range slices.Sorted(maps.Keys(f)) {
		if name, ok := strings.CutPrefix(field, featurePrefix); ok {
			spec.Features = append(spec.Features, name)
			continue
		}
		value := f[field].Value
		if extra, ok := value.(json.RawMessage); ok && field == "extra" { // Encoding would respell it.
			spec.Extra = extra
			continue
		}
		key, name, nested := strings.Cut(field, ".")
		if nested {
			value = map[string]any{name: value}
		}
		text, err := json.Marshal(map[string]any{key: value})
		if err == nil {
			err = json.Unmarshal(text, &spec)
		}
		if err != nil {
			return spec, fmt.Errorf("%s, from %s: %w", field, f[field].Source, err)
		}
	}
	return spec, nil
}

// Contradictions names each given value that the engine has otherwise.
func Contradictions(given, learned Facts) (all []string) {
	for _, field := range slices.Sorted(maps.Keys(given)) {
		ours := given[field]
		theirs, told := learned[field]
		if told && !same(field, ours.String(), theirs.String()) && !slices.Contains(theirs.fits, ours.String()) {
			all = append(all, fmt.Sprintf("%s is registered as %s (%s), but the engine has %s (%s): correct it, or leave it out",
				field, ours, ours.Source, theirs, theirs.Source))
		}
	}
	return all
}

func same(field, given, learned string) bool {
	switch field {
	case "kv.dtype", "kv.model_dtype":
		return engine.CanonicalDType(given) == "" || engine.CanonicalDType(given) == engine.CanonicalDType(learned)
	case "kv.attention_backend", "kv.draft":
		return strings.EqualFold(given, learned)
	case "bootstrap.host": // One machine has many names.
		return true
	}
	return given == learned
}
