package registry

import (
	"cmp"
	"context"
	"errors"
	"slices"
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
	// statusPatience is how long the last measurement stands while etcd gives no other. A busy etcd
	// answers late, which is no time to admit everything and to forget whose churn it holds.
	statusPatience = 30 * time.Second
)

// usageMonitor tells admission how full etcd and its disk are.
type usageMonitor struct {
	store   *store.Store
	view    *view.View
	space   *admission.Space
	minFree int64

	answered time.Time
	// files are the last 5 s of file sizes. Any member may answer, and the largest raises the alarm for all.
	files [5 * time.Second / spaceInterval]int64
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
		copy(m.files[1:], m.files[:])
		m.files[0], m.answered = status.DbSize, time.Now()
		usage.Quota, usage.InUse, usage.File = status.DbSizeQuota, status.DbSizeInUse, slices.Max(m.files[:])
		// A young etcd has had no reason to compact.
		if !m.store.Embedded && (usage.InUse-usage.Live > usage.Quota/4 && usage.Quota > 0 || status.Header.Revision > manyRevisions) {
			compacted, err := m.store.Compacted(ctx, 1)
			usage.Uncompacted = err == nil && !compacted
		}
	case errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied): // etcd 3.6.0 to 3.6.10 tell only root.
		usage.Quota, usage.InUse, usage.Estimated = cmp.Or(m.store.StatedQuota, store.DefaultQuota), usage.Live, true
	case time.Since(m.answered) < statusPatience:
		return
	}
	refused := m.space.Measured(usage, holdings)
	m.store.Crowded(refused || usage.LowOnDisk())
	if refused {
		_ = m.store.Recount(ctx) // The next refusal asks again.
	}
}
