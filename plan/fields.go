package plan

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Field is a field of a spec that the rules read.
type Field struct {
	// Name is its path in a spec's JSON, such as kv.dtype.
	Name string `json:"name"`
	// Equal says that a pair fails if both sides give the field and differ in it. The others have rules of their own.
	Equal bool `json:"equal"`
	// Connectors are those whose handshake compares it. With none, Equal holds for every connector.
	Connectors []engine.Connector `json:"connectors,omitempty"`

	form form
	// corrupts says that nothing upstream stops a difference, so all the members of a pool must agree.
	corrupts bool
	value    func(*engine.Spec) string
}

// A form says how a field's values are compared and shown.
type form string

const (
	asText     form = "text"
	asCaseless form = "caseless"
	asDType    form = "dtype"
	// asLiteral is a number or a boolean.
	asLiteral form = "literal"
	// asSize is a number whose default is 1.
	asSize form = "size"
	asList form = "list"
)

var (
	byNIXL      = []engine.Connector{engine.NIXL, engine.NIXLPush}
	byNIXLAndSG = []engine.Connector{engine.NIXL, engine.NIXLPush, engine.SGLang}
)

// The order is that of a pool's key, so moving a row changes the ids of pools.
var fields = []Field{
	own("role", asText, func(s *engine.Spec) string { return string(s.Role) }),
	own("connector", asText, func(s *engine.Spec) string { return string(cmp.Or(s.Connector, engine.Generic)) }),
	own("model.name", asText, func(s *engine.Spec) string { return s.Model.Name }),
	own("model.revision", asText, func(s *engine.Spec) string { return s.Model.Revision }),
	own("model.weights", asText, func(s *engine.Spec) string { return s.Model.Weights }),
	shape("model.layers", asLiteral, func(s *engine.Spec) string { return count(s.Model.Layers) }),
	shape("model.kv_heads", asLiteral, func(s *engine.Spec) string { return count(s.Model.KVHeads) }),
	shape("model.mla", asLiteral, func(s *engine.Spec) string { return flag(s.Model.MLA) }),
	shape("model.hybrid", asLiteral, func(s *engine.Spec) string { return flag(s.Model.Hybrid) }),
	own("model.context_length", asLiteral, func(s *engine.Spec) string { return count(s.Model.ContextLength) }),
	shape("kv.dtype", asDType, func(s *engine.Spec) string { return s.KV.DType }),
	own("kv.block_size", asLiteral, func(s *engine.Spec) string { return count(s.KV.BlockSize) }),
	own("kv.layout", asText, func(s *engine.Spec) string { return s.KV.Layout }),
	equal("kv.hash", asText, func(s *engine.Spec) string { return s.KV.Hash }),
	equal("kv.fabric", asText, func(s *engine.Spec) string { return s.KV.Fabric }),
	equal("kv.dtype_setting", asText, func(s *engine.Spec) string { return s.KV.DTypeSetting }, byNIXLAndSG...),
	equal("kv.transfer_backend", asText, func(s *engine.Spec) string { return s.KV.TransferBackend }, engine.SGLang),
	equal("kv.engine_version", asText, func(s *engine.Spec) string { return s.KV.EngineVersion }, byNIXL...),
	equal("kv.model_path", asText, func(s *engine.Spec) string { return s.KV.ModelPath }, byNIXL...),
	equal("kv.model_dtype", asDType, func(s *engine.Spec) string { return s.KV.ModelDType }, byNIXL...),
	equal("kv.attention_backend", asCaseless, func(s *engine.Spec) string { return s.KV.AttentionBackend }, byNIXL...),
	equal("kv.draft", asCaseless, func(s *engine.Spec) string { return s.KV.Draft }, byNIXLAndSG...),
	equal("kv.draft_model", asText, func(s *engine.Spec) string { return s.KV.DraftModel }, byNIXL...),
	equal("kv.hybrid_manager", asLiteral, func(s *engine.Spec) string { return flag(s.KV.HybridManager) }, byNIXL...),
	equal("kv.sliding_window_dtype", asCaseless, func(s *engine.Spec) string { return s.KV.SlidingWindowDType }, byNIXL...),
	equal("kv.transfer_mode", asCaseless, func(s *engine.Spec) string { return s.KV.TransferMode }, engine.Mooncake),
	own("parallel.pp", asSize, func(s *engine.Spec) string { return count(max(s.Parallel.PP, 1)) }),
	own("parallel.tp", asSize, func(s *engine.Spec) string { return count(max(s.Parallel.TP, 1)) }),
	own("parallel.pcp", asSize, func(s *engine.Spec) string { return count(max(s.Parallel.PCP, 1)) }),
	own("parallel.dcp", asSize, func(s *engine.Spec) string { return count(max(s.Parallel.DCP, 1)) }),
	own("parallel.pp_layers", asList, func(s *engine.Spec) string { return counts(s.Parallel.PPLayers) }),
	own("features", asList, func(s *engine.Spec) string { return strings.Join(s.Features, ",") }),
}

// own is a field with rules of its own.
func own(name string, f form, value func(*engine.Spec) string) Field {
	return Field{Name: name, form: f, value: value}
}

// equal is a field that must be equal for the given connectors, or for all.
func equal(name string, f form, value func(*engine.Spec) string, connectors ...engine.Connector) Field {
	return Field{Name: name, Equal: true, Connectors: connectors, form: f, value: value}
}

// shape is a field that decides what the cache's bytes mean.
func shape(name string, f form, value func(*engine.Spec) string) Field {
	return Field{Name: name, Equal: true, form: f, corrupts: true, value: value}
}

func count(n int) string {
	if n == 0 {
		return ""
	}
	return strconv.Itoa(n)
}

func counts(list []int) string {
	texts := make([]string, len(list))
	for i, n := range list {
		texts[i] = count(n)
	}
	return strings.Join(texts, ",")
}

func flag(b *bool) string {
	if b == nil {
		return ""
	}
	return strconv.FormatBool(*b)
}

// Fields returns every field that the rules read. Two specs that agree in all of them get the same verdicts.
func Fields() []Field { return slices.Clone(fields) }

// Value returns the field as a spec gives it, or "" if it does not. A list is joined by commas.
func (f *Field) Value(s *engine.Spec) string { return f.value(s) }

// compared returns the value that the rules compare, or "".
func (f *Field) compared(s *engine.Spec) string {
	switch {
	case f.Name == "model.layers":
		return count(layerCount(s))
	case f.form == asCaseless:
		return strings.ToLower(f.value(s))
	case f.form == asDType:
		return engine.CanonicalDType(f.value(s))
	}
	return f.value(s)
}

// difference returns the field's two values, and whether both specs give it and differ in it.
func (f *Field) difference(a, b *engine.Spec) (subject, bool) {
	x, y := f.compared(a), f.compared(b)
	switch {
	case !differ(x, y):
		return subject{}, false
	case f.form == asLiteral:
		return subject{f.Name, literal(x), literal(y)}, true
	}
	return subject{f.Name, f.value(a), f.value(b)}, true
}

func (f *Field) code() string {
	if strings.HasPrefix(f.Name, "model.") {
		return ModelMismatch
	}
	return KVMismatch
}

// appendKey writes a line "field=value" for each value that the rules read. Pool ids are
// digests of this, so absent values and defaults are left out: a new field then changes no id.
func appendKey(key []byte, s *engine.Spec) []byte {
	for i := range fields {
		f := &fields[i]
		value := f.value(s)
		if value == "" || f.form == asSize && value == "1" {
			continue
		}
		name := f.Name[strings.IndexByte(f.Name, '.')+1:]
		if name == "features" {
			name = "feature"
		}
		if f.form == asList {
			value = strings.ReplaceAll(value, ",", "\n"+name+"=")
		}
		key = append(append(append(append(key, name...), '='), value...), '\n')
	}
	return key
}
