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

// usageMonitor tells admission how full etcd and its disk are.
type usageMonitor struct {
	store   *store.Store
	view    *view.View
	space   *admission.Space
	minFree int64
}

func (m *usageMonitor) run(ctx context.Context) {
	for more := true; more; more = retry.Sleep(ctx, spaceInterval) {
		m.measure(ctx)
	}
}

func (m *usageMonitor) measure(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, m.store.Timeouts.Step)
	defer cancel()
	var usage admission.StoreUsage
	if status, err := m.store.Status(ctx); err == nil {
		usage.Quota, usage.InUse = status.DbSizeQuota, status.DbSizeInUse
	}
	if free, known := m.store.DiskFree(); known {
		usage.Disk, usage.OnDisk = free-m.minFree, true
	}
	m.view.Read(func(s *view.EtcdState) {
		for _, n := range s.Namespaces {
			usage.Live += n.Bytes
		}
	})
	if m.space.Measured(usage) {
		_ = m.store.Recount(ctx) // The next refusal asks again.
	}
}
