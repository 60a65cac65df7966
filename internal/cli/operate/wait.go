package operate

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/plan"
)

const waitInterval = 250 * time.Millisecond

// Counts are numbers of ready engines.
type Counts struct {
	Prefill int `json:"prefill"`
	Decode  int `json:"decode"`
}

// Outcome is how near the fleet has come to a wanted pool.
type Outcome struct {
	Met bool `json:"met"`
	// Model, Revision and Weights are those of the nearest engines, and empty if there are none.
	Model    string      `json:"model,omitzero"`
	Revision string      `json:"revision,omitzero"`
	Weights  string      `json:"weights,omitzero"`
	Ready    Counts      `json:"ready"`
	Lacking  Counts      `json:"lacking"`
	Pools    *plan.Pools `json:",inline"`
}

// Wait asks until one pool has the wanted engines or the timeout has passed. It waits out an
// outage, and returns that error only if the registry is still away or stale at the end.
func Wait(ctx context.Context, c *client.Client, f client.Filter, want Counts, timeout time.Duration) (*Outcome, error) {
	deadline := time.Now().Add(timeout)
	// A question that is asked just before the deadline still gets time for its answer.
	ctx, cancel := context.WithDeadline(ctx, deadline.Add(2*time.Second))
	defer cancel()
	for {
		var outcome *Outcome
		pools, freshness, err := c.Pools(ctx, f)
		switch code := engine.CodeOf(err); {
		case err == nil && freshness.Stale:
			err = engine.Errorf(engine.CodeUnavailable, "the registry cannot reach etcd, so its list of ready engines may be out of date")
		case err == nil:
			outcome = nearest(pools, want)
		case ctx.Err() != nil:
			err = engine.Errorf(engine.CodeUnavailable, "the registry did not answer: %v", err)
		case code != engine.CodeUnavailable && code != engine.CodeRateLimited:
			return nil, err
		}
		left := time.Until(deadline)
		if err == nil && outcome.Met || left <= 0 || !retry.Sleep(ctx, min(left, waitInterval)) {
			return outcome, err
		}
	}
}

// nearest finds the engines that lack the fewest. Unpaired engines count as a pool
// with one side, so that a script can wait for the first side of a new revision.
func nearest(pools *plan.Pools, want Counts) *Outcome {
	best := &Outcome{Lacking: want, Pools: pools}
	consider := func(model engine.Model, ready Counts) {
		lacking := Counts{max(want.Prefill-ready.Prefill, 0), max(want.Decode-ready.Decode, 0)}
		if lacking.Prefill+lacking.Decode < best.Lacking.Prefill+best.Lacking.Decode {
			best = &Outcome{lacking == Counts{}, model.Name, model.Revision, model.Weights, ready, lacking, pools}
		}
	}
	for _, pool := range pools.Pools {
		consider(engine.Model{Name: pool.Model, Revision: pool.Revision, Weights: pool.Weights}, Counts{len(pool.Prefill), len(pool.Decode)})
	}
	type side struct {
		model engine.Model
		role  engine.Role
	}
	alike := map[side]int{}
	for _, u := range pools.Unpaired {
		s := side{engine.Model{Name: u.Model, Revision: u.Revision, Weights: u.Weights}, u.Role}
		alike[s]++
		if u.Role.Produces() {
			consider(s.model, Counts{Prefill: alike[s]})
		} else {
			consider(s.model, Counts{Decode: alike[s]})
		}
	}
	return best
}
