package etcd

import (
	"context"
	"fmt"
	"time"

	"github.com/rs/zerolog"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
)

// Defragmenting stops etcd for as long as the live data takes to copy. Up to
// this much, that is well under the shortest TTL.
const quickDefragBytes = 128 << 20

// keepUp compacts to the revision of one period ago, gives free space back,
// and clears the alarm of a quota that is no longer full.
func keepUp(ctx context.Context, s *etcdserver.EtcdServer, period time.Duration, log zerolog.Logger) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	previous := s.KV().Rev()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if err := reclaim(ctx, s, previous); err != nil && ctx.Err() == nil {
			log.Error().Err(err).Msg("the embedded etcd's upkeep failed")
		}
		previous = s.KV().Rev()
	}
}

func reclaim(ctx context.Context, s *etcdserver.EtcdServer, revision int64) error {
	if revision > max(s.KV().FirstRev(), 1) {
		if _, err := s.Compact(ctx, &pb.CompactionRequest{Revision: revision, Physical: true}); err != nil {
			return fmt.Errorf("compacting: %w", err)
		}
	}
	var full *pb.AlarmMember
	for _, alarm := range s.Alarms() {
		if alarm.Alarm == pb.AlarmType_NOSPACE {
			full = alarm
		}
	}
	// The count of free pages lags a commit behind.
	s.Backend().ForceCommit()
	quota := s.Cfg.QuotaBackendBytes
	size, used := s.Backend().Size(), s.Backend().SizeInUse()
	roomy := quota / 10 * 8
	wasteful := size > 16<<20 && used < size/2 && used < quickDefragBytes
	if pressed := (full != nil || size > roomy) && used < size/10*9; wasteful || pressed {
		if err := s.Defragment(); err != nil {
			return fmt.Errorf("defragmenting: %w", err)
		}
	}
	if full != nil && s.Backend().Size() < quota/10*9 {
		request := &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, MemberID: full.MemberID, Alarm: full.Alarm}
		if _, err := s.Alarm(ctx, request); err != nil {
			return fmt.Errorf("clearing the space alarm: %w", err)
		}
	}
	return nil
}
