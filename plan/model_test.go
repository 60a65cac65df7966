package plan_test

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// A cache says by enumeration which pieces of the KV cache each worker of an
// engine holds. It shares no code or formula with the package's links.
type cache struct {
	*engine.Spec
	size                  engine.Parallel
	layers, heads, tokens int
	// sharesTokens says that SGLang's CP ranks each send a part.
	sharesTokens bool
}

type piece struct{ layer, head, token int }

func caches(p, c *engine.Spec) (from, to cache) {
	from = cache{Spec: p, size: p.Parallel.WithDefaults()}
	to = cache{Spec: c, size: c.Parallel.WithDefaults()}
	// Without counts, take ones that every rank gets its own share of.
	layers := cmp.Or(p.Model.Layers, c.Model.Layers, max(from.size.PP, to.size.PP))
	heads := cmp.Or(p.Model.KVHeads, max(from.size.TP, to.size.TP))
	if p.Model.MLA != nil && *p.Model.MLA {
		heads = 1
	}
	from.sharesTokens = slices.Contains(p.Features, "all_cp_ranks") || slices.Contains(p.Features, "kv_sharding")
	tokens := from.tokenPeriod() * p.KV.BlockSize
	for tokens%(to.tokenPeriod()*c.KV.BlockSize) != 0 {
		tokens += from.tokenPeriod() * p.KV.BlockSize
	}
	from.layers, from.heads, from.tokens = layers, heads, tokens
	to.layers, to.heads, to.tokens = layers, heads, tokens
	return from, to
}

// tokenShard gives a worker's place in the round robin of blocks, and its length.
func (c cache) tokenShard(r engine.Rank) (shard, period int) {
	switch s := c.size; {
	case c.Connector == engine.Ascend && (slices.Contains(c.Features, "pcp_replicas") || c.KV.EngineVersion != ""):
		return (r.TP*s.PCP + r.PCP) % s.DCP, s.DCP
	case c.Connector == engine.Ascend || c.Connector == engine.AscendLayerwise:
		return r.PCP*s.DCP + r.TP%s.DCP, s.PCP * s.DCP
	case c.Connector != engine.SGLang:
		return (r.TP*s.PCP + r.PCP) % s.DCP, s.DCP
	case c.sharesTokens && s.PCP > 1:
		return r.PCP, s.PCP
	case c.sharesTokens && slices.Contains(c.Features, "kv_sharding") && c.Model.MLA != nil:
		return r.TP, s.TP
	default:
		return r.TP % s.DCP, s.DCP
	}
}

func (c cache) tokenPeriod() int {
	_, period := c.tokenShard(engine.Rank{})
	return period
}

func (c cache) layerRange(stage int) (from, to int) {
	split := c.size.PPLayers
	if split == nil {
		split = slices.Repeat([]int{c.layers / c.size.PP}, c.size.PP)
		for i := range c.layers % c.size.PP {
			split[c.size.PP-2-i]++
		}
	}
	for _, n := range split[:stage] {
		from += n
	}
	return from, from + split[stage]
}

func (c cache) held(r engine.Rank) map[piece]bool {
	pieces := map[piece]bool{}
	shard, period := c.tokenShard(r)
	firstHead := r.TP * c.heads / c.size.TP
	first, end := c.layerRange(r.PP)
	if c.Connector == engine.SGLang && c.size.PCP > 1 && slices.Contains(c.Features, "layer_split") {
		first, end = 0, 0
		for layer := range c.layers { // Dealing them out in turn gives each rank's count.
			if layer%c.size.PCP < r.PCP {
				first++
			}
			if layer%c.size.PCP <= r.PCP {
				end++
			}
		}
	}
	for layer := first; layer < end; layer++ {
		for head := firstHead; head == firstHead || head < (r.TP+1)*c.heads/c.size.TP; head++ {
			for token := range c.tokens {
				if token/c.KV.BlockSize%period == shard {
					pieces[piece{layer, head, token}] = true
				}
			}
		}
	}
	return pieces
}

// workers maps each rank that must register to the pieces that it holds.
func (c cache) workers() map[engine.Rank]map[piece]bool {
	all := map[engine.Rank]map[piece]bool{}
	for i := range c.size.Size() {
		if r := c.size.RankAt(i); c.Needs(r) {
			all[r] = c.held(r)
		}
	}
	return all
}

// checkDelivery returns the first way in which the links fail to deliver each piece exactly once.
func checkDelivery(p, c *engine.Spec, links []plan.Link) error {
	from, to := caches(p, c)
	producers, consumers := from.workers(), to.workers()
	lacking, linked := to.workers(), map[engine.Rank]bool{}
	for _, l := range links {
		if producers[l.Producer] == nil || consumers[l.Consumer] == nil {
			return fmt.Errorf("%+v has an end that does not register", l)
		}
		linked[l.Producer] = true
		if l.Action == plan.ActionNotify {
			continue
		}
		var layers []int
		for piece := range consumers[l.Consumer] {
			if !producers[l.Producer][piece] {
				continue
			}
			if !lacking[l.Consumer][piece] {
				return fmt.Errorf("%s gets %+v twice", l.Consumer, piece)
			}
			delete(lacking[l.Consumer], piece)
			layers = append(layers, piece.layer)
			for _, candidate := range l.Candidates {
				if !producers[candidate][piece] {
					return fmt.Errorf("the candidate %s lacks %+v", candidate, piece)
				}
			}
		}
		if len(layers) == 0 {
			return fmt.Errorf("%+v transfers nothing", l)
		}
		want := [2]int{slices.Min(layers), slices.Max(layers) + 1}
		if p.Model.Layers+c.Model.Layers == 0 {
			want = [2]int{}
		}
		if l.Layers != want {
			return fmt.Errorf("%+v carries the layers %v", l, want)
		}
	}
	for rank, pieces := range lacking {
		if len(pieces) > 0 {
			return fmt.Errorf("%s never gets %d of its pieces", rank, len(pieces))
		}
	}
	if len(linked) != len(producers) {
		return errors.New("a publishing producer worker has no link")
	}
	return nil
}
