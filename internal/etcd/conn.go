// Package etcd opens the registry's store: an embedded etcd, or an external cluster.
package etcd

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/rs/zerolog"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
)

// Conn is an open store. Leases and watches are the bare gRPC clients, since
// clientv3's own hide a broken stream, and a break is how a restore shows.
type Conn struct {
	KV          clientv3.KV
	Lease       pb.LeaseClient
	Watch       pb.WatchClient
	Cluster     pb.ClusterClient
	Maintenance pb.MaintenanceClient
	Profile
	// Close releases the store.
	Close func()

	// upkeep is nil for an external etcd.
	upkeep *upkeep
	// client is nil for the embedded one.
	client *clientv3.Client
}

// Followed says how far the registry's watch has come. The embedded etcd may compact up to there at any time.
func (c *Conn) Followed(revision int64) {
	if c.upkeep != nil {
		c.upkeep.followed.Store(revision)
	}
}

// Crowded says whether room is short. The embedded etcd then compacts as often as it can afford to.
func (c *Conn) Crowded(crowded bool) {
	if c.upkeep != nil {
		c.upkeep.crowded.Store(crowded)
	}
}

// SizeCompacted returns what the embedded etcd's last compaction left in use. It is 0 for an external one.
func (c *Conn) SizeCompacted() int64 {
	if c.upkeep == nil {
		return 0
	}
	return c.upkeep.compacted.Load()
}

// DiskFree returns what is free on the embedded etcd's disk.
func (c *Conn) DiskFree() (bytes int64, known bool) {
	if c.upkeep == nil {
		return 0, false
	}
	return diskFree(c.upkeep.dir)
}

// Recount makes a write that leaves nothing behind. etcd counts the space that a compaction
// has freed only at its next write, which may never come while writes are refused for want of space.
func (c *Conn) Recount(ctx context.Context) error {
	granted, err := c.Lease.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 2})
	if err == nil {
		_, err = c.Lease.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: granted.ID})
	}
	return err
}

// DialOptions say how to reach an external etcd.
type DialOptions struct {
	Endpoints          []string
	TLS                *tls.Config
	Username, Password string
	Log                zerolog.Logger
}

// Dial connects to an external etcd. It does not need etcd to be up.
func Dial(ctx context.Context, opts DialOptions) (*Conn, error) {
	config := clientv3.Config{
		Endpoints:            opts.Endpoints,
		TLS:                  opts.TLS,
		DialKeepAliveTime:    10 * time.Second, // gRPC's minimum
		DialKeepAliveTimeout: 3 * time.Second,
		// The client logs each failed call; the registry logs the outage once.
		Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{
			// With the default backoff, leases lapse after a long outage before gRPC redials.
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
				MinConnectTimeout: 3 * time.Second,
			}),
			// With fixed windows, gRPC does not follow each reply with a ping to size them.
			grpc.WithStaticStreamWindowSize(4 << 20), grpc.WithStaticConnWindowSize(16 << 20),
			grpc.WithStreamInterceptor(nil), // clientv3's only logs in and retries.
			grpc.WithChainUnaryInterceptor(logConnectionErrors(opts.Log)),
		},
	}
	auth := &login{user: opts.Username, password: opts.Password, mutex: semaphore.NewWeighted(1)}
	if opts.Username != "" {
		config.DialOptions = append(config.DialOptions, grpc.WithPerRPCCredentials(auth), grpc.WithChainUnaryInterceptor(auth.intercept))
	}
	c, err := clientv3.New(config)
	if err != nil {
		return nil, fmt.Errorf("connecting to etcd at %v: %w", opts.Endpoints, err)
	}
	conn := c.ActiveConnection()
	if opts.Username != "" {
		// A wrong password ends the start. If etcd is away, a later call logs in.
		ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
		defer cancel()
		if err := rpctypes.Error(auth.replace(ctx, conn, nil)); errors.Is(err, rpctypes.ErrAuthFailed) {
			_ = c.Close()
			return nil, fmt.Errorf("logging in to etcd at %v: %w", opts.Endpoints, err)
		}
	}
	return &Conn{
		KV:          c.KV,
		Lease:       clientv3.RetryLeaseClient(c),
		Watch:       pb.NewWatchClient(conn),
		Cluster:     clientv3.RetryClusterClient(c),
		Maintenance: clientv3.RetryMaintenanceClient(c, conn),
		Profile:     ExternalProfile(),
		Close:       func() { _ = c.Close() },
		client:      c,
	}, nil
}

// logConnectionErrors says why no member can be reached, such as a bad
// certificate. clientv3 reports only that the deadline passed.
func logConnectionErrors(log zerolog.Logger) grpc.UnaryClientInterceptor {
	log = log.Sample(&zerolog.BurstSampler{Burst: 1, Period: 30 * time.Second})
	return func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker,
		opts ...grpc.CallOption) error {
		err := invoke(ctx, method, req, reply, conn, opts...)
		if err != nil && conn.GetState() == connectivity.TransientFailure {
			log.Warn().Err(err).Msg("cannot connect to etcd")
		}
		return err
	}
}
