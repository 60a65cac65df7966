// Package operate holds the operator's tasks that take more than one request.
package operate

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Description is all that the registry shows of an engine, except addresses and payloads.
type Description struct {
	Engine engine.Summary      `json:"engine"`
	Ranks  []engine.RankStatus `json:"ranks"`
	Boots  []engine.Boot       `json:"boots"`
	// PairsWith names the ready engines that can pair with it.
	PairsWith []string `json:"pairs_with"`
	// Conflicts are what it claims along with another live engine.
	Conflicts []plan.Conflict `json:"conflicts,omitempty"`
}

// Describe gathers an engine's description.
func Describe(ctx context.Context, c *client.Client, name string) (*Description, client.Freshness, error) {
	for attempt := 1; ; attempt++ {
		ranks, freshness, err := c.Ranks(ctx, name)
		if err != nil {
			return nil, freshness, err
		}
		history, _, err := c.History(ctx, name)
		if err != nil {
			return nil, freshness, err
		}
		// The engine restarted between the two reads.
		if attempt < 3 && len(history.Boots) > 0 && history.Boots[0].BootID != ranks.Engine.BootID {
			continue
		}
		d := &Description{Engine: ranks.Engine, Ranks: ranks.Ranks, Boots: history.Boots}
		if d.Engine.State == engine.Down {
			return d, freshness, nil
		}
		d.Conflicts, err = Conflicts(ctx, c, name)
		if err != nil {
			return nil, freshness, err
		}
		partners, _, err := c.List(ctx, client.ListQuery{PairsWith: name})
		if err != nil {
			return nil, freshness, err
		}
		for _, s := range partners.Engines {
			d.PairsWith = append(d.PairsWith, s.Name)
		}
		return d, freshness, nil
	}
}

// SplitBoot reports the signs that the processes of one engine use two boot ids:
// the engine is incomplete, and its boot superseded one that had only just started.
func (d *Description) SplitBoot() bool {
	return d.Engine.State == engine.Incomplete && len(d.Boots) > 1 && d.Boots[1].Reason == engine.ReasonSuperseded &&
		d.Boots[0].StartedAt.Sub(d.Boots[1].StartedAt) < time.Minute
}
