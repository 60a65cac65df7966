package weights

import (
	"cmp"
	"fmt"
	"iter"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// maxKinds is over ten times the kinds of tensor in the layers of a quantized hybrid with experts.
const maxKinds = 1024

// sample is one tensor of one layer.
type sample struct {
	name  string
	layer int
	// kind is the name after the layer's number, such as self_attn.k_proj.weight.
	kind string
	tensor
	data []byte
}

var (
	// auxiliary matches the stacks of layers that are not the language model.
	auxiliary = regexp.MustCompile(`(?i)vision|visual|vit|image|audio|speech|talker|token2wav|code2wav|mtp|nextn|draft`)
	// draftLayer matches what only a draft layer has, where that follows the model's own layers.
	draftLayer = regexp.MustCompile(`^(eh_proj|enorm|hnorm)\.`)
	// buffer matches the masks and tables that some versions of transformers save, and others do not.
	buffer = regexp.MustCompile(`(^|\.)((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|cos_cached|sin_cached|_extra_state)$`)
)

// stack is a run of numbered layers, such as model.layers.
type stack struct {
	prefix  string
	samples []*sample
	layers  int
}

// choose takes each kind of tensor from the first, the middle and the last layer that has it. That
// includes the key and value projections under any name, also where only some layers have attention.
func choose(names iter.Seq[string], layers int) (chosen []*sample, err error) {
	stacks := stacksOf(names)
	if len(stacks) == 0 {
		return nil, ErrNoCheckpoint
	}
	model := slices.MinFunc(stacks, func(a, b *stack) int {
		return cmp.Or(slices.Compare(a.rank(layers), b.rank(layers)), cmp.Compare(a.prefix, b.prefix))
	})
	byKind := map[string][]*sample{}
	for _, s := range model.samples {
		if s.layer < min(model.layers, cmp.Or(layers, model.layers)) {
			byKind[s.kind] = append(byKind[s.kind], s)
		}
	}
	if len(byKind) == 0 {
		return nil, ErrNoCheckpoint
	}
	if len(byKind) > maxKinds {
		return nil, fmt.Errorf("%s has %d kinds of tensor: want at most %d", model.prefix, len(byKind), maxKinds)
	}
	for _, kind := range slices.Sorted(maps.Keys(byKind)) {
		all := byKind[kind]
		slices.SortFunc(all, func(a, b *sample) int { return cmp.Or(cmp.Compare(a.layer, b.layer), cmp.Compare(a.name, b.name)) })
		chosen = append(chosen, slices.Compact([]*sample{all[0], all[len(all)/2], all[len(all)-1]})...)
	}
	return chosen, nil
}

// rank is lowest for the language model: the stack whose length fits config.json best, or else the longest.
func (s *stack) rank(layers int) []int {
	rank := []int{0, 1, -s.layers}
	if auxiliary.MatchString(s.prefix) {
		rank[0] = 1
	}
	if layers > 0 && s.layers >= layers {
		rank[1], rank[2] = 0, s.layers
	}
	return rank
}

func stacksOf(names iter.Seq[string]) []*stack {
	byPrefix := map[string]*stack{}
	for name := range names {
		prefix, layer, kind, ok := cutNumber(name)
		// Two of a layer's experts stand for all.
		if _, expert, _, _ := cutNumber(kind); !ok || expert > 1 || buffer.MatchString(kind) {
			continue
		}
		s := cmp.Or(byPrefix[prefix], &stack{prefix: prefix})
		s.samples, s.layers = append(s.samples, &sample{name: name, layer: layer, kind: kind}), max(s.layers, layer+1)
		byPrefix[prefix] = s
	}
	for _, s := range byPrefix {
		for _, t := range s.samples {
			if draftLayer.MatchString(t.kind) {
				s.layers = min(s.layers, t.layer)
			}
		}
	}
	return slices.Collect(maps.Values(byPrefix))
}

// cutNumber cuts a dotted name around its first number.
func cutNumber(name string) (before string, n int, after string, ok bool) {
	for rest := name; rest != ""; rest = after {
		var part string
		part, after, _ = strings.Cut(rest, ".")
		if part == "" || part[0] > '9' {
			continue
		}
		if n, err := strconv.ParseUint(part, 10, 16); err == nil {
			return strings.TrimSuffix(name[:len(name)-len(rest)], "."), int(n), after, true
		}
	}
	return "", 0, "", false
}
