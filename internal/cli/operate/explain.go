package operate

import (
	"context"
	"fmt"
	"slices"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// Explanation says whether two engines can pair right now.
type Explanation struct {
	// CanPair needs specs that do not fail, and two current boots with all their ranks.
	CanPair  bool  `json:"can_pair"`
	Producer Match `json:"producer"`
	Consumer Match `json:"consumer"`
	// Differences may be harmless.
	Differences []fleet.FieldValues `json:"differences"`
	Plan        plan.Plan           `json:"plan"`
	// Conflicts are what either engine claims along with another live engine.
	Conflicts []plan.Conflict `json:"conflicts,omitempty"`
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
	planned, freshness, err := c.Plan(ctx, from.Engine.Name, to.Engine.Name)
	if err != nil {
		return nil, freshness, err
	}
	e := Explanation{Producer: from, Consumer: to, Plan: *planned}
	e.CanPair = planned.Verdict != plan.Fails && e.Producer.usable() && e.Consumer.usable()
	e.Conflicts, err = Conflicts(ctx, c, from.Engine.Name, to.Engine.Name)
	if err != nil {
		return nil, freshness, err
	}
	e.Differences = slices.DeleteFunc(fleet.Compare(&from.Engine.Spec, &to.Engine.Spec), func(v fleet.FieldValues) bool {
		return v.Producer == v.Consumer || v.Field == "role"
	})
	return &e, freshness, nil
}

func (m *Match) usable() bool {
	return m.EarlierBoot == nil && m.Engine.Complete()
}
