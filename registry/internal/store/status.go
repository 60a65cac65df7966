package store

import (
	"cmp"
	"context"
	"errors"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// DefaultQuota is etcd's own.
const DefaultQuota = 2 << 30

// Status asks one member of etcd about itself. A quota that it reports wins over StatedQuota,
// and that over the default, unless etcd has outgrown it.
func (s *Store) Status(ctx context.Context) (*pb.StatusResponse, error) {
	return retry.Hedge(ctx, s.Timeouts.QuickHedge, func(ctx context.Context) (*pb.StatusResponse, error) {
		status, err := s.Maintenance.Status(ctx, &pb.StatusRequest{})
		if err != nil {
			return nil, err
		}
		status.DbSizeQuota = cmp.Or(status.DbSizeQuota, s.StatedQuota)
		if status.DbSizeQuota == 0 && (status.DbSize <= DefaultQuota || len(status.Errors) > 0) {
			status.DbSizeQuota = DefaultQuota
		}
		return status, nil
	})
}

// Describe fills in what etcd says about itself, as far as it answers.
func (s *Store) Describe(ctx context.Context, out *engine.EtcdStatus) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Probe)
	defer cancel()
	status, err := s.Status(ctx)
	if err != nil {
		return err
	}
	out.Version, out.Revision = status.Version, status.Header.Revision
	out.SizeBytes, out.InUseBytes, out.QuotaBytes, out.Alarms = status.DbSize, status.DbSizeInUse, status.DbSizeQuota, status.Errors
	members, err := retry.Hedge(ctx, s.Timeouts.QuickHedge, func(ctx context.Context) (*pb.MemberListResponse, error) {
		return s.Cluster.MemberList(ctx, &pb.MemberListRequest{})
	})
	if err != nil {
		return err
	}
	out.Members = len(members.Members)
	// etcd does not say where it was compacted, but it refuses to read below that.
	oldest := 1 + sort.Search(int(out.Revision), func(i int) bool {
		compacted, readErr := s.Compacted(ctx, int64(i+1))
		if readErr != nil {
			err = readErr
		}
		return !compacted
	})
	if err == nil && oldest > 1 {
		out.CompactedRevision = int64(oldest)
	}
	return err
}

// Compacted reports whether etcd has discarded a revision.
func (s *Store) Compacted(ctx context.Context, revision int64) (bool, error) {
	read := clientv3.OpGet(s.Keys.Head(), clientv3.WithRev(revision), clientv3.WithCountOnly(), clientv3.WithSerializable())
	_, err := s.Do(ctx, "list", s.Timeouts.QuickHedge, read)
	if errors.Is(err, rpctypes.ErrCompacted) || errors.Is(err, rpctypes.ErrFutureRev) {
		return errors.Is(err, rpctypes.ErrCompacted), nil
	}
	return false, err
}
