package registry

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const spaceInterval = 250 * time.Millisecond

// spaceGauge tells admission how full etcd and its disk are.
type spaceGauge struct {
	store   *store.Store
	view    *view.View
	space   *admission.Space
	minFree int64
}

func (g *spaceGauge) run(ctx context.Context) {
	for more := true; more; more = retry.Sleep(ctx, spaceInterval) {
		g.measure(ctx)
	}
}

func (g *spaceGauge) measure(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, g.store.Timeouts.Step)
	defer cancel()
	var room admission.Room
	if status, err := g.store.Status(ctx); err == nil {
		room.Quota, room.InUse = status.DbSizeQuota, status.DbSizeInUse
	}
	if free, known := g.store.DiskFree(); known {
		room.Disk, room.OnDisk = free-g.minFree, true
	}
	g.view.Read(func(s *view.EtcdState) {
		for _, n := range s.Namespaces {
			room.Live += n.Bytes
		}
	})
	if g.space.Measured(room) {
		_ = g.store.Recount(ctx) // The next refusal asks again.
	}
}
