package registry

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/diagnose"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

const censusInterval = 3 * time.Second

// censusTaker looks for lost members of etcd.
type censusTaker struct {
	conn *etcd.Conn
	// lost is nil unless two rounds in a row were short, as an election makes one so.
	lost atomic.Pointer[engine.Finding]
}

func (c *censusTaker) run(ctx context.Context) {
	var since time.Time
	for retry.Sleep(ctx, censusInterval) {
		switch census := c.conn.Census(ctx); {
		case !census.Short():
			since = time.Time{}
			c.lost.Store(nil)
		case since.IsZero():
			since = store.Now()
		default:
			c.lost.Store(new(diagnose.LostMembers(census, since)))
		}
	}
}
