package client

import (
	"context"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Pools has the registry divide the ready engines that the filter selects into
// pools. Table.Pools does the same without the network.
func (c *Client) Pools(ctx context.Context, f Filter) (*plan.Pools, Freshness, error) {
	return decode[plan.Pools](c.do(ctx, c.read(c.path("/pools"), f.values())))
}

// Pools divides the table's ready engines into pools, in each of which any
// prefill can be paired with any decode. The status is that of the same moment.
func (t *Table) Pools() (plan.Pools, TableStatus) {
	var engines []*engine.Summary
	t.mu.RLock()
	status := t.status
	for _, s := range t.fleet.Live {
		engines = append(engines, s)
	}
	t.mu.RUnlock()
	return plan.NewPools(engines), status
}
