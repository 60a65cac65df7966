package engine

import "fmt"

// Rank is a worker's place in its engine.
type Rank struct {
	// DP is the data-parallel rank.
	DP int `json:"dp" jsonschema:"minimum=0,maximum=1048576,default=0"`
	// PP is the pipeline stage.
	PP int `json:"pp" jsonschema:"minimum=0,maximum=1048576,default=0"`
	// TP is the tensor-parallel rank.
	TP int `json:"tp" jsonschema:"minimum=0,maximum=1048576,default=0"`
	// PCP is the prefill context-parallel rank.
	PCP int `json:"pcp" jsonschema:"minimum=0,maximum=1048576,default=0"`
}

func (r Rank) String() string {
	return fmt.Sprintf("(dp %d, pp %d, tp %d, pcp %d)", r.DP, r.PP, r.TP, r.PCP)
}

// Parallel gives an engine's sizes. An absent size means 1, as does a zero in Go.
type Parallel struct {
	// DP is the data-parallel size.
	DP int `json:"dp,omitzero" jsonschema:"minimum=1,maximum=1048576,default=1"`
	// PP is the number of pipeline stages.
	PP int `json:"pp,omitzero" jsonschema:"minimum=1,maximum=1048576,default=1"`
	// TP is the tensor-parallel size.
	TP int `json:"tp,omitzero" jsonschema:"minimum=1,maximum=1048576,default=1"`
	// PCP is the prefill context-parallel size.
	PCP int `json:"pcp,omitzero" jsonschema:"minimum=1,maximum=1048576,default=1"`
	// DCP is the decode context-parallel size. It divides tp x pcp, and adds no ranks.
	DCP int `json:"dcp,omitzero" jsonschema:"minimum=1,maximum=1048576,default=1"`
	// PPLayers gives the layers per stage, where they are not vLLM's default split.
	PPLayers []int `json:"pp_layers,omitempty" jsonschema:"minimum=1,maximum=1048576"`
	// DPOffset is the first DP rank of an engine that is part of a larger server.
	DPOffset int `json:"dp_offset,omitzero" jsonschema:"minimum=0,maximum=1048576"`
}

// WithDefaults returns p with each zero size set to 1.
func (p Parallel) WithDefaults() Parallel {
	for _, size := range [...]*int{&p.DP, &p.PP, &p.TP, &p.PCP, &p.DCP} {
		if *size == 0 {
			*size = 1
		}
	}
	return p
}

// Size is the number of ranks. Like Index, RankAt and Contains, it needs the
// defaults filled in, as they are in everything that the registry returns.
func (p Parallel) Size() int { return p.DP * p.PP * p.TP * p.PCP }

// Index is r's position in rank order: by dp, then pp, tp and pcp.
func (p Parallel) Index(r Rank) int { return ((r.DP*p.PP+r.PP)*p.TP+r.TP)*p.PCP + r.PCP }

// RankAt is the inverse of Index.
func (p Parallel) RankAt(i int) Rank {
	return Rank{DP: i / p.PCP / p.TP / p.PP, PP: i / p.PCP / p.TP % p.PP, TP: i / p.PCP % p.TP, PCP: i % p.PCP}
}

// Contains reports whether the layout has the rank.
func (p Parallel) Contains(r Rank) bool {
	return min(r.DP, r.PP, r.TP, r.PCP) >= 0 && r.DP < p.DP && r.PP < p.PP && r.TP < p.TP && r.PCP < p.PCP
}
