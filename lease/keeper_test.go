package lease_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/lease"
)

const ttl = 10

// slowEtcd stands in for etcd, on a fake clock. Like etcd, it answers each stream in order.
type slowEtcd struct {
	pb.LeaseClient
	// latency is the network's, and so overlaps. work holds up the stream, and gives the answer.
	latency time.Duration
	work    func(life context.Context, stream int64, id lease.ID) (ttl int64)

	opened, sent atomic.Int64
}

type request struct {
	id  lease.ID
	due time.Time
}

type slowStream struct {
	pb.Lease_LeaseKeepAliveClient
	etcd     *slowEtcd
	life     context.Context
	number   int64
	requests chan request
}

func (e *slowEtcd) LeaseGrant(_ context.Context, r *pb.LeaseGrantRequest, _ ...grpc.CallOption) (*pb.LeaseGrantResponse, error) {
	return &pb.LeaseGrantResponse{TTL: r.TTL}, nil
}

func (e *slowEtcd) LeaseKeepAlive(life context.Context, _ ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	return &slowStream{etcd: e, life: life, number: e.opened.Add(1), requests: make(chan request, 4096)}, nil
}

func (s *slowStream) Send(r *pb.LeaseKeepAliveRequest) error {
	s.etcd.sent.Add(1)
	s.requests <- request{lease.ID(r.ID), time.Now().Add(s.etcd.latency)}
	return nil
}

func (s *slowStream) Recv() (*pb.LeaseKeepAliveResponse, error) {
	answer := &pb.LeaseKeepAliveResponse{TTL: ttl}
	select {
	case r := <-s.requests:
		if retry.Sleep(s.life, time.Until(r.due)) && s.etcd.work != nil {
			answer.TTL = s.etcd.work(s.life, s.number, r.id)
		}
	case <-s.life.Done():
	}
	return answer, s.life.Err()
}

func onFakeClock(t *testing.T, etcd *slowEtcd, test func(*testing.T, *lease.Leases)) {
	synctest.Test(t, func(t *testing.T) {
		leases := lease.New(etcd, func(time.Duration) {})
		defer leases.Close()
		test(t, leases)
	})
}

func renewWithin(ctx context.Context, leases *lease.Leases, id lease.ID, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := leases.Renew(ctx, id, ttl)
	return err
}

func TestLatencyCostsNoRenewalAndAddsNoWork(t *testing.T) {
	etcd := &slowEtcd{latency: 550 * time.Millisecond}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		const owners, rounds = 1700, 6
		var renewing sync.WaitGroup
		var failed atomic.Int64
		for i := range owners * rounds {
			renewing.Go(func() {
				if renewWithin(t.Context(), leases, lease.ID(i%owners), 2*time.Second) != nil || leases.Behind() {
					failed.Add(1)
				}
			})
			time.Sleep(3 * time.Second / owners)
		}
		renewing.Wait()
		// Until the first answer has shown the latency, a silent stream may be a frozen member's.
		if failed.Load() > 0 || etcd.opened.Load() > 24 || etcd.sent.Load() > owners*rounds*11/10 {
			t.Errorf("%d renewals failed, and %d were sent on %d streams", failed.Load(), etcd.sent.Load(), etcd.opened.Load())
		}
	})
}

func TestRetriesShareARenewal(t *testing.T) {
	etcd := &slowEtcd{latency: 100 * time.Millisecond}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		for range 1000 {
			leases.Hear(1, ttl)
			time.Sleep(time.Millisecond)
		}
		time.Sleep(time.Second)
		if sent := etcd.sent.Load(); sent < 10 || sent > 12 {
			t.Errorf("ten round trips took %d renewals", sent)
		}
	})
}

// Only such an answer shows that the lease was not revoked before the caller came.
func TestAnAnswerIsToARenewalThatWasSentAfterTheCall(t *testing.T) {
	var revoked atomic.Bool
	etcd := &slowEtcd{work: func(life context.Context, _ int64, _ lease.ID) int64 {
		if revoked.Load() {
			return 0
		}
		retry.Sleep(life, 100*time.Millisecond)
		return ttl
	}}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		leases.Hear(1, ttl)
		time.Sleep(50 * time.Millisecond)
		revoked.Store(true)
		if err := renewWithin(t.Context(), leases, 1, time.Second); !errors.Is(err, lease.ErrNotFound) {
			t.Errorf("got %v", err)
		}
	})
}

func TestALeaseIsSafeOnlyWhileItOutlastsTwoIntervals(t *testing.T) {
	onFakeClock(t, &slowEtcd{latency: time.Hour}, func(t *testing.T, leases *lease.Leases) {
		_, err := leases.Grant(t.Context(), 1, ttl)
		testkit.Check(t, err)
		var got [][3]bool
		for range 4 {
			time.Sleep(3 * time.Second)
			_, safe := leases.Hear(1, ttl)
			time.Sleep(2 * tickBound)
			got = append(got, [3]bool{safe, leases.Behind(), leases.Owed(1)})
		}
		time.Sleep(ttl*time.Second + time.Second)
		_, unknown := leases.Hear(2, ttl)
		got = append(got, [3]bool{unknown, leases.Behind(), leases.Owed(1)})
		want := [][3]bool{{true, false, true}, {false, true, true}, {false, true, true}, {false, true, true}, {}}
		if !slices.Equal(got, want) {
			t.Errorf("safe, behind and owed are %v, want %v", got, want)
		}
	})
}

// tickBound is longer than the keeper takes to look at its renewals.
const tickBound = 60 * time.Millisecond

func TestTheEarliestExpiryGoesFirst(t *testing.T) {
	const owners, urgent = 20_000, 0
	var before atomic.Int64
	etcd := &slowEtcd{work: func(life context.Context, _ int64, _ lease.ID) int64 {
		retry.Sleep(life, time.Millisecond)
		before.Add(1)
		return ttl
	}}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		for id := range lease.ID(owners) {
			_, err := leases.Grant(t.Context(), id, ttl)
			testkit.Check(t, err)
			time.Sleep(time.Microsecond)
		}
		for id := lease.ID(owners - 1); id > urgent; id-- {
			leases.Hear(id, ttl)
		}
		testkit.Check(t, renewWithin(t.Context(), leases, urgent, time.Minute))
		if before.Load() > owners/4 {
			t.Errorf("%d renewals went before the most urgent", before.Load())
		}
	})
}

func TestARenewalGetsPastAFrozenMember(t *testing.T) {
	etcd := &slowEtcd{work: func(life context.Context, stream int64, _ lease.ID) int64 {
		retry.Sleep(life, time.Duration(stream%2)*time.Hour)
		return ttl
	}}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		for id := range lease.ID(100) {
			testkit.Check(t, renewWithin(t.Context(), leases, id%10, time.Second))
			time.Sleep(100 * time.Millisecond)
		}
	})
}

// etcd answers for an expired lease only once it has revoked it, which takes long in a mass expiry.
func TestExpiredLeasesHoldUpNoLiveOne(t *testing.T) {
	etcd := &slowEtcd{work: func(life context.Context, _ int64, id lease.ID) int64 {
		if id == 0 {
			return ttl
		}
		retry.Sleep(life, time.Hour)
		return 0
	}}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		_, err := leases.Grant(t.Context(), 0, ttl)
		testkit.Check(t, err)
		for id := lease.ID(1); id < 5000; id++ {
			leases.Hear(id, ttl)
			if id%1000 == 0 {
				testkit.Check(t, renewWithin(t.Context(), leases, 0, time.Millisecond))
			}
			time.Sleep(time.Millisecond)
		}
	})
}

func TestRenewalsGoOnAfterALongFreeze(t *testing.T) {
	var frozenFor atomic.Int64
	frozenFor.Store(int64(time.Hour))
	etcd := &slowEtcd{work: func(life context.Context, _ int64, _ lease.ID) int64 {
		retry.Sleep(life, time.Duration(frozenFor.Load()))
		return ttl
	}}
	onFakeClock(t, etcd, func(t *testing.T, leases *lease.Leases) {
		for id := range lease.ID(3000) {
			leases.Hear(id%1000, ttl)
			time.Sleep(10 * time.Millisecond)
		}
		frozenFor.Store(0)
		testkit.Check(t, renewWithin(t.Context(), leases, 1, time.Second))
	})
}
