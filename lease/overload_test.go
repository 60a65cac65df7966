package lease_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
)

// slowEtcd stands in for etcd, on a fake clock. Each stream takes its own time over every renewal.
type slowEtcd struct {
	pb.LeaseClient
	delay                  func(stream int64) time.Duration
	opened, sent, answered atomic.Int64
}

type slowStream struct {
	pb.Lease_LeaseKeepAliveClient
	etcd  *slowEtcd
	life  context.Context
	delay time.Duration
}

func (e *slowEtcd) LeaseKeepAlive(life context.Context, _ ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	return &slowStream{etcd: e, life: life, delay: e.delay(e.opened.Add(1))}, nil
}

func (s *slowStream) Send(*pb.LeaseKeepAliveRequest) error {
	s.etcd.sent.Add(1)
	return nil
}

func (s *slowStream) Recv() (*pb.LeaseKeepAliveResponse, error) {
	if !retry.Sleep(s.life, s.delay) {
		return nil, s.life.Err()
	}
	s.etcd.answered.Add(1)
	return &pb.LeaseKeepAliveResponse{TTL: 10}, nil
}

func renewWithin(ctx context.Context, leases *lease.Leases, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := leases.Renew(ctx, 1)
	return err
}

// Under overload, a renewal gets its slot when its caller is about to give up.
func TestAnOverloadWastesNoRenewalAndNoStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		etcd := &slowEtcd{delay: func(int64) time.Duration { return 400 * time.Millisecond }}
		leases := lease.New(etcd)
		defer leases.Close()
		var workers sync.WaitGroup
		for range 10_000 {
			workers.Go(func() { _ = renewWithin(t.Context(), leases, 2*time.Second) })
			time.Sleep(time.Millisecond)
		}
		workers.Wait()
		time.Sleep(time.Second)
		if etcd.opened.Load() > 256 || etcd.answered.Load() != etcd.sent.Load() {
			t.Errorf("%d streams were opened, and %d of %d renewals answered", etcd.opened.Load(), etcd.answered.Load(), etcd.sent.Load())
		}
	})
}

func TestARenewalGetsPastAFrozenMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		leases := lease.New(&slowEtcd{delay: func(stream int64) time.Duration { return time.Duration(stream%2) * time.Hour }})
		defer leases.Close()
		if err := renewWithin(t.Context(), leases, time.Second); err != nil {
			t.Error(err)
		}
	})
}

func TestRenewalsThatAreNeverAnsweredGiveUpTheirTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var frozenFor atomic.Int64
		frozenFor.Store(int64(time.Hour))
		leases := lease.New(&slowEtcd{delay: func(int64) time.Duration { return time.Duration(frozenFor.Load()) }})
		defer leases.Close()
		var workers sync.WaitGroup
		for range 1000 {
			workers.Go(func() { _ = renewWithin(t.Context(), leases, time.Second) })
		}
		workers.Wait()
		synctest.Wait()
		frozenFor.Store(0)
		if err := renewWithin(t.Context(), leases, 2*time.Second); err != nil {
			t.Error(err)
		}
	})
}
