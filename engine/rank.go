package engine

import "fmt"

// Rank is a worker's place in its engine.
type Rank struct {
	DP  int `json:"dp"`
	PP  int `json:"pp"`
	TP  int `json:"tp"`
	PCP int `json:"pcp"`
}

func (r Rank) String() string {
	return fmt.Sprintf("(dp %d, pp %d, tp %d, pcp %d)", r.DP, r.PP, r.TP, r.PCP)
}

// Parallel gives an engine's sizes. A zero size means 1.
type Parallel struct {
	DP  int `json:"dp,omitzero"`
	PP  int `json:"pp,omitzero"`
	TP  int `json:"tp,omitzero"`
	PCP int `json:"pcp,omitzero"`
	// DCP shards the cache among existing ranks, and adds none.
	DCP int `json:"dcp,omitzero"`
	// PPLayers gives the layers per stage, where they are not vLLM's default split.
	PPLayers []int `json:"pp_layers,omitempty"`
	// DPOffset is the first DP rank of an engine that is part of a larger server.
	DPOffset int `json:"dp_offset,omitzero"`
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
