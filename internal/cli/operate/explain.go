package operate

import (
	"context"
	"fmt"
	"strings"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Explanation says whether two engines can pair right now.
type Explanation struct {
	// CanPair needs compatible specs, and two current boots with all their ranks.
	CanPair     bool         `json:"can_pair"`
	Producer    Match        `json:"producer"`
	Consumer    Match        `json:"consumer"`
	Differences []Difference `json:"differences"`
	Plan        plan.Plan    `json:"plan"`
	// Conflicts are what either engine claims along with another live engine.
	Conflicts []plan.Conflict `json:"conflicts,omitempty"`
}

// Difference is a field of the spec with two values, which may be harmless. An
// empty value is one that was not given.
type Difference struct {
	Field    string `json:"field"`
	Producer string `json:"producer"`
	Consumer string `json:"consumer"`
}

// Explain takes each engine as a name, an engine id, a host:port or a URL.
func Explain(ctx context.Context, c *client.Client, producer, consumer string) (*Explanation, client.Freshness, error) {
	from, err := resolve(ctx, c, producer, engine.Role.Produces)
	if err != nil {
		return nil, client.Freshness{Settled: true}, fmt.Errorf("finding the producer: %w", err)
	}
	to, err := resolve(ctx, c, consumer, engine.Role.Consumes)
	if err != nil {
		return nil, client.Freshness{Settled: true}, fmt.Errorf("finding the consumer: %w", err)
	}
	// The registry's plan, not this binary's: its rules decide the handshake.
	verdict, freshness, err := c.Plan(ctx, from.Engine.Name, to.Engine.Name)
	if err != nil {
		return nil, freshness, err
	}
	e := Explanation{Producer: from, Consumer: to, Plan: *verdict}
	e.CanPair = verdict.Compatible && e.Producer.usable() && e.Consumer.usable()
	e.Conflicts, err = Conflicts(ctx, c, from.Engine.Name, to.Engine.Name)
	if err != nil {
		return nil, freshness, err
	}
	theirs := comparedFields(&e.Consumer.Engine.Spec)
	for i, ours := range comparedFields(&e.Producer.Engine.Spec) {
		if ours.value != theirs[i].value {
			e.Differences = append(e.Differences, Difference{ours.name, ours.value, theirs[i].value})
		}
	}
	return &e, freshness, nil
}

func (m *Match) usable() bool {
	return m.EarlierBoot == nil && m.Engine.State != engine.Down && m.Engine.State != engine.Incomplete
}

type specField struct{ name, value string }

// comparedFields are the fields that pairing depends on, apart from the role.
func comparedFields(s *engine.Spec) []specField {
	number := func(n int) string { return strings.TrimPrefix(fmt.Sprint(n), "0") }
	flag := func(b *bool) string {
		if b == nil {
			return ""
		}
		return fmt.Sprint(*b)
	}
	p := s.Parallel
	return []specField{
		{"connector", string(s.Connector)},
		{"model.name", s.Model.Name}, {"model.revision", s.Model.Revision},
		{"model.layers", number(s.Model.Layers)}, {"model.kv_heads", number(s.Model.KVHeads)},
		{"model.mla", flag(s.Model.MLA)}, {"model.hybrid", flag(s.Model.Hybrid)},
		{"kv.dtype", s.KV.DType}, {"kv.block_size", number(s.KV.BlockSize)}, {"kv.layout", s.KV.Layout}, {"kv.hash", s.KV.Hash},
		{"kv.fabric", s.KV.Fabric}, {"kv.dtype_setting", s.KV.DTypeSetting}, {"kv.transfer_backend", s.KV.TransferBackend},
		{"kv.engine_version", s.KV.EngineVersion}, {"kv.model_path", s.KV.ModelPath}, {"kv.model_dtype", s.KV.ModelDType},
		{"kv.attention_backend", s.KV.AttentionBackend}, {"kv.draft", s.KV.Draft},
		{"parallel.dp", number(p.DP)}, {"parallel.pp", number(p.PP)}, {"parallel.tp", number(p.TP)},
		{"parallel.pcp", number(p.PCP)}, {"parallel.dcp", number(p.DCP)},
		{"parallel.pp_layers", strings.Trim(fmt.Sprint(p.PPLayers), "[]")},
		{"features", strings.Join(s.Features, ",")},
	}
}
