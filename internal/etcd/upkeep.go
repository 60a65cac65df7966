package etcd

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// Defragmenting stops etcd for as long as the live data takes to copy. Up to
	// this much, that is well under the shortest TTL.
	quickDefragBytes = 128 << 20
	// A compaction reads every key, so a large store waits for more growth than minGrowth.
	minGrowth      = 32 << 20
	upkeepInterval = 100 * time.Millisecond
)

// upkeep compacts the embedded etcd, gives free space back, and clears
// the alarm of a quota that is no longer full.
type upkeep struct {
	server  *etcdserver.EtcdServer
	recount func(context.Context) error
	dir     string
	period  time.Duration
	log     zerolog.Logger
	// followed is a revision that the registry's watch has passed.
	followed atomic.Int64
	// crowded is set while the registry is short of room.
	crowded atomic.Bool
	// compacted is the space in use after the last compaction.
	compacted atomic.Int64

	// A store that is filling is compacted again from backoffUntil on, whether or not it has grown.
	backoffUntil time.Time
}

func (u *upkeep) run(ctx context.Context) {
	previous, due := u.server.KV().Rev(), time.Now().Add(u.period)
	u.compacted.Store(u.server.Backend().SizeInUse())
	for retry.Sleep(ctx, upkeepInterval) {
		var err error
		switch {
		case time.Now().After(due):
			err = errors.Join(u.compact(ctx, previous), u.reclaim(ctx))
			previous, due = u.server.KV().Rev(), time.Now().Add(u.period)
		case u.underPressure():
			err = u.compact(ctx, u.followed.Load())
		}
		if err != nil && ctx.Err() == nil {
			u.log.Error().Err(err).Msg("the embedded etcd's upkeep failed")
			retry.Sleep(ctx, time.Second)
		}
	}
}

// underPressure reports whether old revisions may take too much space to wait for the period's end.
func (u *upkeep) underPressure() bool {
	used, quota := u.server.Backend().SizeInUse(), u.server.Cfg.QuotaBackendBytes
	compacted, filling := u.compacted.Load(), used > quota/2 || u.crowded.Load()
	return used-compacted > min(max(compacted/4, minGrowth), quota/16) || filling && time.Now().After(u.backoffUntil)
}

func (u *upkeep) compact(ctx context.Context, revision int64) error {
	s, began := u.server, time.Now()
	if revision <= max(s.KV().FirstRev(), 1) {
		return nil
	}
	if _, err := s.Compact(ctx, &pb.CompactionRequest{Revision: revision, Physical: true}); err != nil {
		return fmt.Errorf("compacting: %w", err)
	}
	s.Backend().ForceCommit()
	_ = u.recount(ctx) // A full etcd refuses it, and is defragmented instead.
	s.Backend().ForceCommit()
	u.compacted.Store(s.Backend().SizeInUse())
	u.backoffUntil = time.Now().Add(max(10*time.Since(began), time.Second))
	return nil
}

func (u *upkeep) reclaim(ctx context.Context) error {
	s := u.server
	var full *pb.AlarmMember
	for _, alarm := range s.Alarms() {
		if alarm.Alarm == pb.AlarmType_NOSPACE {
			full = alarm
		}
	}
	s.Backend().ForceCommit()
	quota := s.Cfg.QuotaBackendBytes
	size, used := s.Backend().Size(), s.Backend().SizeInUse()
	roomy := quota / 10 * 8
	wasteful := size > 16<<20 && used < size/2 && used < quickDefragBytes
	nearQuota := (full != nil || size > roomy) && used < size/10*9
	// Defragmenting makes a copy first, which must not be what fills the disk.
	free, known := diskFree(u.dir)
	if (wasteful || nearQuota) && (!known || free > used+ballastBytes) {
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
