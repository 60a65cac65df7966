package plan_test

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// specs builds a producer and a consumer from words such as "tp=4 heads=8
// +feature". The shared words apply to both, and each side's own come last.
func specs(shared, producer, consumer string) (p, c *engine.Spec) {
	return spec("role=prefill " + shared + " " + producer), spec("role=decode " + shared + " " + consumer)
}

func spec(words string) *engine.Spec {
	s := &engine.Spec{Model: engine.Model{Name: "m"}}
	numbers := map[string]*int{
		"dp": &s.Parallel.DP, "pp": &s.Parallel.PP, "tp": &s.Parallel.TP, "pcp": &s.Parallel.PCP, "dcp": &s.Parallel.DCP,
		"offset": &s.Parallel.DPOffset, "layers": &s.Model.Layers, "heads": &s.Model.KVHeads, "block": &s.KV.BlockSize,
		"context": &s.Model.ContextLength,
	}
	texts := map[string]*string{
		"role": (*string)(&s.Role), "name": &s.Model.Name, "revision": &s.Model.Revision,
		"dtype": &s.KV.DType, "layout": &s.KV.Layout, "hash": &s.KV.Hash, "fabric": &s.KV.Fabric,
		"setting": &s.KV.DTypeSetting, "backend": &s.KV.TransferBackend, "version": &s.KV.EngineVersion, "path": &s.KV.ModelPath,
		"compute": &s.KV.ModelDType, "attention": &s.KV.AttentionBackend, "draft": &s.KV.Draft,
		"weights": &s.Model.Weights, "drafter": &s.KV.DraftModel, "window": &s.KV.SlidingWindowDType, "mode": &s.KV.TransferMode,
	}
	for word := range strings.FieldsSeq(words) {
		key, value, assigns := strings.Cut(word, "=")
		switch {
		case numbers[key] != nil:
			*numbers[key] = number(value)
		case texts[key] != nil:
			*texts[key] = value
		case key == "split":
			for n := range strings.SplitSeq(value, ",") {
				s.Parallel.PPLayers = append(s.Parallel.PPLayers, number(n))
			}
		case key == "mla":
			s.Model.MLA = new(value != "false")
		case key == "hybrid":
			s.Model.Hybrid = new(value != "false")
		case key == "manager":
			s.KV.HybridManager = new(value != "false")
		case word[0] == '+':
			s.Features = append(s.Features, word[1:])
		case assigns:
			panic("unknown word " + word)
		default:
			s.Connector = engine.Connector(word)
		}
	}
	return s
}

func number(s string) int {
	n, err := strconv.Atoi(s)
	if err != nil {
		panic(err)
	}
	return n
}

// registrable reports whether the registry would accept the spec.
func registrable(s *engine.Spec) bool {
	r := engine.Registration{
		BootID: "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11", Lease: "c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42", Spec: *s,
	}
	r.Workerless = true
	return r.Normalize(engine.Limits{}) == nil
}

// formatLinks writes links as "producer>consumer", or with "~" for a notification.
// A rank is its TP rank, after "pp:" and before ".pcp" where those are not 0.
func formatLinks(links []plan.Link) string {
	rank := func(r engine.Rank) string {
		text := strconv.Itoa(r.TP)
		if r.PP > 0 {
			text = fmt.Sprintf("%d:%s", r.PP, text)
		}
		if r.PCP > 0 {
			text = fmt.Sprintf("%s.%d", text, r.PCP)
		}
		return text
	}
	words := make([]string, len(links))
	for i, l := range links {
		words[i] = rank(l.Producer) + map[plan.Action]string{plan.ActionTransfer: ">", plan.ActionNotify: "~"}[l.Action] + rank(l.Consumer)
		if l.Layers != [2]int{} {
			words[i] += fmt.Sprintf("[%d,%d)", l.Layers[0], l.Layers[1])
		}
	}
	return strings.Join(words, " ")
}
