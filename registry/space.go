package registry

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	spaceInterval = 250 * time.Millisecond
	manyRevisions = 1_000_000
)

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
	usage := admission.StoreUsage{Compacted: m.store.SizeCompacted()}
	if free, known := m.store.DiskFree(); known {
		usage.Disk, usage.OnDisk = free-m.minFree, true
	}
	holdings := map[string]admission.Holding{}
	m.view.Read(func(s *view.EtcdState) {
		for namespace, log := range s.Events {
			holdings[namespace] = admission.Holding{Events: log.Bytes}
			usage.Live += log.Bytes
		}
		for namespace, n := range s.Namespaces {
			holdings[namespace] = admission.Holding{Data: n.Bytes, Events: holdings[namespace].Events}
			usage.Live += n.Bytes
		}
	})
	switch status, err := m.store.Status(ctx); {
	case err == nil:
		usage.Quota, usage.InUse = status.DbSizeQuota, status.DbSizeInUse
		// A young etcd has had no reason to compact.
		if !m.store.Embedded && (usage.InUse-usage.Live > usage.Quota/4 && usage.Quota > 0 || status.Header.Revision > manyRevisions) {
			compacted, err := m.store.Compacted(ctx, 1)
			usage.Uncompacted = err == nil && !compacted
		}
	case errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied): // etcd 3.6.0 to 3.6.10 tell only root.
		usage.Quota, usage.InUse, usage.Estimated = cmp.Or(m.store.StatedQuota, store.DefaultQuota), usage.Live, true
	}
	refused := m.space.Measured(usage, holdings)
	m.store.Crowded(refused || usage.LowOnDisk())
	if refused {
		_ = m.store.Recount(ctx) // The next refusal asks again.
	}
}
