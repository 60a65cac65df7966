// Package lease grants, renews and revokes the etcd leases behind workers'
// leases. It keeps no lease alive by itself: each renewal is a worker's.
package lease

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const writeHedge = time.Second

// ErrNotFound means that the lease has lapsed or was never granted.
var ErrNotFound = errors.New("lease not found")

// ID is an etcd lease id.
type ID int64

// Derive maps a worker's secret to its etcd lease. Every replica gets the same
// id, which makes a repeated grant harmless, and etcd never sees the secret.
func Derive(namespace, secret string) ID {
	sum := sha256.Sum256([]byte(namespace + "/" + secret))
	return max(ID(binary.BigEndian.Uint64(sum[:])>>1), 1)
}

// Leases is a handle on one etcd cluster's leases, with the keeper that renews them.
type Leases struct {
	keeper
	client  pb.LeaseClient
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a handle, which must be closed. observe takes the time that etcd took over each renewal.
func New(client pb.LeaseClient, observe func(time.Duration)) *Leases {
	life, stop := context.WithCancel(context.Background())
	l := &Leases{keeper: keeper{entries: map[ID]*entry{}, active: map[*entry]struct{}{}}, client: client, stop: stop}
	l.alive = lane{keeper: &l.keeper, client: client, life: life, running: &l.running, observe: observe}
	l.doubtful = l.alive
	l.running.Go(func() { l.run(life) })
	return l
}

// Close ends the keeper. It revokes nothing.
func (l *Leases) Close() {
	l.mu.Lock()
	l.stop() // Under the lock, so that no stream is being opened.
	l.mu.Unlock()
	l.running.Wait()
}

// Grant makes sure that the lease exists and has its whole TTL ahead. It
// returns that TTL in seconds, which for an existing lease is the first grant's.
func (l *Leases) Grant(ctx context.Context, id ID, ttl int) (int, error) {
	for {
		sent := time.Now()
		resp, err := retry.Hedge(ctx, writeHedge, func(ctx context.Context) (*pb.LeaseGrantResponse, error) {
			return l.client.LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: int64(id), TTL: int64(ttl)})
		})
		if err == nil {
			l.granted(id, int(resp.TTL), sent)
			return int(resp.TTL), nil
		}
		err = rpctypes.Error(err)
		if !errors.Is(err, rpctypes.ErrLeaseExist) {
			return 0, fmt.Errorf("granting a lease: %w", err)
		}
		if granted, err := l.Renew(ctx, id, ttl); !errors.Is(err, ErrNotFound) {
			return granted, err
		}
	}
}

// Revoke ends the lease and deletes its keys. A lapsed lease is no error.
func (l *Leases) Revoke(ctx context.Context, id ID) error {
	l.withdraw(id)
	_, err := retry.Hedge(ctx, writeHedge, func(ctx context.Context) (*pb.LeaseRevokeResponse, error) {
		return l.client.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: int64(id)})
	})
	err = rpctypes.Error(err)
	if err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return fmt.Errorf("revoking a lease: %w", err)
	}
	return nil
}

// Remaining returns the whole seconds until the lease lapses.
func (l *Leases) Remaining(ctx context.Context, id ID) (int, error) {
	resp, err := l.client.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: int64(id)})
	if err != nil {
		return 0, fmt.Errorf("reading a lease's time: %w", rpctypes.Error(err))
	}
	return max(int(resp.TTL), 0), nil
}
