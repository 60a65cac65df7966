package plan

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// specGroup is the ready engines that are equal in all that the rules read.
type specGroup struct {
	key   string
	spec  *engine.Spec
	names []string
}

// groupByModel returns each model's groups, the largest first.
func groupByModel(engines []*engine.Summary) map[string][]*specGroup {
	byKey, byModel := map[string]*specGroup{}, map[string][]*specGroup{}
	var key []byte
	for _, e := range engines {
		if e.State != engine.Ready {
			continue
		}
		key = appendKey(key[:0], &e.Spec)
		g := byKey[string(key)]
		if g == nil {
			g = &specGroup{key: string(key), spec: &e.Spec}
			byKey[g.key], byModel[e.Model.Name] = g, append(byModel[e.Model.Name], g)
		}
		g.names = append(g.names, e.Name)
	}
	for _, groups := range byModel {
		for _, g := range groups {
			slices.Sort(g.names)
		}
		slices.SortFunc(groups, func(a, b *specGroup) int { return cmp.Or(len(b.names)-len(a.names), strings.Compare(a.key, b.key)) })
	}
	return byModel
}

// appendKey writes a line "field=value" for each value that the rules read. Pool
// ids are digests of this, so absent values are left out: a new field then changes no id.
func appendKey(key []byte, s *engine.Spec) []byte {
	text := func(field, value string) {
		if value != "" {
			key = append(append(append(append(key, field...), '='), value...), '\n')
		}
	}
	number := func(field string, value, absent int) {
		if value > absent {
			text(field, strconv.Itoa(value))
		}
	}
	text("role", string(s.Role))
	text("connector", string(cmp.Or(s.Connector, engine.Generic)))
	text("name", s.Model.Name)
	text("revision", s.Model.Revision)
	number("layers", s.Model.Layers, 0)
	number("kv_heads", s.Model.KVHeads, 0)
	if s.Model.MLA != nil {
		text("mla", strconv.FormatBool(*s.Model.MLA))
	}
	if s.Model.Hybrid != nil {
		text("hybrid", strconv.FormatBool(*s.Model.Hybrid))
	}
	text("dtype", s.KV.DType)
	number("block_size", s.KV.BlockSize, 0)
	text("layout", s.KV.Layout)
	text("hash", s.KV.Hash)
	text("fabric", s.KV.Fabric)
	text("dtype_setting", s.KV.DTypeSetting)
	text("transfer_backend", s.KV.TransferBackend)
	text("engine_version", s.KV.EngineVersion)
	text("model_path", s.KV.ModelPath)
	text("model_dtype", s.KV.ModelDType)
	text("attention_backend", s.KV.AttentionBackend)
	text("draft", s.KV.Draft)
	number("pp", s.Parallel.PP, 1)
	number("tp", s.Parallel.TP, 1)
	number("pcp", s.Parallel.PCP, 1)
	number("dcp", s.Parallel.DCP, 1)
	for _, layers := range s.Parallel.PPLayers {
		number("pp_layers", layers, 0)
	}
	for _, feature := range s.Features {
		text("feature", feature)
	}
	return key
}

// meets reports whether a router could pair an engine of g with one of other.
func (g *specGroup) meets(other *specGroup) bool {
	return g.spec.Role.Produces() && other.spec.Role.Consumes() || other.spec.Role.Produces() && g.spec.Role.Consumes()
}

// failuresWith returns why g fails as other's producer, or else as its consumer.
func (g *specGroup) failuresWith(other *specGroup) []engine.Mismatch {
	for _, pair := range [...][2]*engine.Spec{{g.spec, other.spec}, {other.spec, g.spec}} {
		if !pair[0].Role.Produces() || !pair[1].Role.Consumes() {
			continue
		}
		if failures := Failures(pair[0], pair[1]); len(failures) > 0 {
			return failures
		}
	}
	return nil
}

// fits reports whether g fails with none of the others.
func (g *specGroup) fits(others ...*specGroup) bool {
	return !slices.ContainsFunc(others, func(other *specGroup) bool { return len(g.failuresWith(other)) > 0 })
}
