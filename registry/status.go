package registry

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/version"
)

// Status describes the replica and its etcd. It answers without etcd too,
// and when Cached it does not ask.
func (r *Registry) Status(ctx context.Context, c Consistency) engine.Status {
	if c == Cached {
		s := r.ownStatus()
		s.Etcd = engine.EtcdStatus{Embedded: r.store.Embedded, Quorum: s.StaleSeconds == 0}
		return s
	}
	err := r.sync(ctx)
	s := r.ownStatus()
	s.Etcd = engine.EtcdStatus{Embedded: r.store.Embedded, Quorum: err == nil}
	if err == nil {
		err = r.askEtcd(ctx, &s.Etcd)
	}
	if err != nil {
		s.Etcd.Error = err.Error()
	}
	return s
}

func (r *Registry) ownStatus() engine.Status {
	v := r.view
	v.mu.RLock()
	defer v.mu.RUnlock()
	s := engine.Status{
		Version: version.String(), Format: format, StartedAt: r.started.UTC(),
		Settled: v.settled(), UnsettledReason: v.health.why, StaleSeconds: v.trust(false).Stale.Seconds(),
		Replicas: max(len(v.replicas), 1), Engines: countStates(slices.Collect(maps.Values(v.spaces))...),
		Watchers: v.feed.size(), Cache: r.cache.status(),
	}
	for namespace := range v.spaces {
		for b := range v.boots(namespace) {
			s.Workers += len(b.members)
			s.Leases += b.leases
		}
	}
	return s
}

func (r *Registry) askEtcd(ctx context.Context, s *engine.EtcdStatus) error {
	ctx, cancel := context.WithTimeout(ctx, 2*slowHedge)
	defer cancel()
	status, err := retry.Hedge(ctx, quickHedge, func(ctx context.Context) (*pb.StatusResponse, error) {
		return r.store.Maintenance.Status(ctx, &pb.StatusRequest{})
	})
	if err != nil {
		return err
	}
	s.Version, s.Revision = status.Version, status.Header.Revision
	s.SizeBytes, s.InUseBytes, s.QuotaBytes, s.Alarms = status.DbSize, status.DbSizeInUse, status.DbSizeQuota, status.Errors
	members, err := retry.Hedge(ctx, quickHedge, func(ctx context.Context) (*pb.MemberListResponse, error) {
		return r.store.Cluster.MemberList(ctx, &pb.MemberListRequest{})
	})
	if err != nil {
		return err
	}
	s.Members = len(members.Members)
	// etcd does not say where it was compacted, but it refuses to read below that.
	oldest := 1 + sort.Search(int(s.Revision), func(i int) bool {
		_, e := r.store.do(ctx, "list", quickHedge, clientv3.OpGet(r.store.keys.head(), clientv3.WithRev(int64(i+1)), clientv3.WithCountOnly(), clientv3.WithSerializable()))
		compacted := errors.Is(e, rpctypes.ErrCompacted)
		if e != nil && !compacted && !errors.Is(e, rpctypes.ErrFutureRev) {
			err = e
		}
		return !compacted
	})
	if err == nil && oldest > 1 {
		s.CompactedRevision = int64(oldest)
	}
	return err
}
