package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy/adapter"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
)

// DefaultQuota is the embedded etcd's size limit. 160,000 workers of 4 KiB take 1 GiB.
const DefaultQuota = 4 << 30

// ErrDirInUse means that another process holds the data directory's lock.
var ErrDirInUse = errors.New("another kvregistry is using the data directory")

// EmbedOptions configure the embedded etcd. Only Dir is required.
type EmbedOptions struct {
	Dir        string
	QuotaBytes int64
	// Upkeep is the longest time between compactions. The default is 30 s.
	Upkeep time.Duration
	Log    zerolog.Logger
}

// Embed starts a one-member etcd that opens no ports and looks after its own space.
func Embed(ctx context.Context, opts EmbedOptions) (*Conn, error) {
	lock, err := lockDir(opts.Dir)
	if err != nil {
		return nil, err
	}
	if err := checkDir(opts.Dir); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	config := embed.NewConfig()
	config.Dir = opts.Dir
	config.ListenClientUrls, config.ListenPeerUrls = nil, nil
	config.QuotaBackendBytes = cmp.Or(opts.QuotaBytes, DefaultQuota)
	// Once its raft loop is three ticks late, etcd makes a linearizable read for each renewal, and so falls further behind.
	// This is the slowest tick that still grants a TTL of 2 s, which must be one and a half election timeouts of five ticks.
	config.TickMs, config.ElectionMs = 250, 1250
	// The log is kept back to the last snapshot, and an entry can have half a MiB. Raft
	// also keeps entries in memory for followers, and there are none.
	config.SnapshotCount, config.SnapshotCatchUpEntries = 512, 16
	config.MaxWalFiles = 0 // etcd would remove old ones only every 30 s, so upkeep does it.
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.New(logBridge{opts.Log}))
	isNew := !wal.Exist(datadir.ToWALDir(opts.Dir))
	e, err := embed.StartEtcd(config)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("starting the embedded etcd in %s: %w", opts.Dir, err), lock.Close())
	}
	s := e.Server
	if err := awaitElection(ctx, s, isNew); err != nil {
		s.Stop()
		e.Close()
		return nil, errors.Join(fmt.Errorf("starting the embedded etcd in %s: %w", opts.Dir, err), lock.Close())
	}

	life, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	conn := &Conn{
		KV:          clientv3.NewKVFromKVClient(adapter.KvServerToKvClient(v3rpc.NewQuotaKVServer(s)), nil),
		Lease:       adapter.LeaseServerToLeaseClient(v3rpc.NewQuotaLeaseServer(s)),
		Watch:       adapter.WatchServerToWatchClient(v3rpc.NewWatchServer(s)),
		Cluster:     adapter.ClusterServerToClusterClient(v3rpc.NewClusterServer(s)),
		Maintenance: adapter.MaintenanceServerToMaintenanceClient(v3rpc.NewMaintenanceServer(s, nil)),
		Profile:     embeddedProfile(),
		Close: func() {
			stop()
			running.Wait()
			e.Close()
			_ = lock.Close()
		},
	}
	conn.upkeep = &upkeep{server: s, recount: conn.Recount, dir: opts.Dir, period: cmp.Or(opts.Upkeep, 30*time.Second), log: opts.Log}
	running.Go(func() { conn.upkeep.run(life) })
	running.Go(func() { keepDisk(life, opts.Dir, opts.Log) })
	return conn, nil
}

// awaitElection returns when the lone member serves. A new one need not wait out an election
// timeout. An old one must, since raft panics if it campaigns while its replayed log is being compacted.
func awaitElection(ctx context.Context, s *etcdserver.EtcdServer, isNew bool) error {
	for self := uint64(s.MemberID()); ; {
		if isNew { // Raft ignores this until it has read its own membership, and again once it leads.
			_ = s.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self})
		}
		select {
		case <-s.ReadyNotify():
			return nil
		case <-s.StopNotify():
			return errors.New("it stopped")
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// lockDir refuses a second server, which etcd would leave waiting in silence.
func lockDir(dir string) (*fileutil.LockedFile, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("making the data directory: %w", err)
	}
	lock, err := fileutil.TryLockFile(filepath.Join(dir, "lock"), os.O_WRONLY|os.O_CREATE, 0o600)
	if errors.Is(err, fileutil.ErrLocked) {
		return nil, fmt.Errorf("%w %s", ErrDirInUse, dir)
	}
	if err != nil {
		return nil, fmt.Errorf("locking the data directory: %w", err)
	}
	return lock, nil
}
