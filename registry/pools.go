package registry

import (
	"crypto/sha256"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// poolCache shares the pools of a set of engines among all who ask. Its key is a
// digest of all that pools depend on, so an entry is never out of date.
type poolCache struct {
	entries *lru.Cache[[sha256.Size]byte, func() plan.Pools]
}

func newPoolCache() poolCache {
	const size = 16
	entries, _ := lru.New[[sha256.Size]byte, func() plan.Pools](size) // It fails only for a size under 1.
	return poolCache{entries}
}

// of takes boots in the order of their names.
func (c poolCache) of(boots []*view.Boot) plan.Pools {
	var ready []*engine.Summary
	sum := sha256.New()
	for _, b := range boots {
		if b.Summary.State == engine.Ready {
			spec := b.SpecDigest()
			sum.Write(append(append(spec[:], b.Summary.Name...), 0))
			ready = append(ready, &b.Summary)
		}
	}
	key := [sha256.Size]byte(sum.Sum(nil))
	pools := sync.OnceValue(func() plan.Pools { return plan.NewPools(ready) })
	if earlier, found, _ := c.entries.PeekOrAdd(key, pools); found {
		return earlier()
	}
	return pools()
}

// Pools divides engines, which Engines has returned. What it returns is shared, and must not be changed.
func (r *Registry) Pools(engines []Engine) plan.Pools {
	boots := make([]*view.Boot, len(engines))
	for i, e := range engines {
		boots[i] = e.boot
	}
	return r.diagnoses.pools.of(boots)
}
