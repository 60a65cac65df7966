package lease

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	renewHedge = 250 * time.Millisecond
	// renewalsAtOnce keeps the queue of an overloaded replica out of etcd. There each renewal would
	// open a stream and be hedged, which costs most when etcd is slowest, and makes it slower yet.
	renewalsAtOnce = 256
	// lateAnswer is how long a renewal at etcd outlives its caller. Under overload it gets its slot just
	// before the caller gives up. If it ended then, none would succeed, and each would cost a new stream.
	lateAnswer = time.Second
)

// Renew restarts the lease's TTL and returns it, or returns ErrNotFound.
func (l *Leases) Renew(ctx context.Context, id ID) (int, error) {
	select {
	case l.slots <- struct{}{}:
	case <-ctx.Done():
		return 0, fmt.Errorf("waiting for earlier renewals: %w", ctx.Err())
	}
	var tries atomic.Int32
	ttl, err := retry.Hedge(ctx, renewHedge, func(ctx context.Context) (int64, error) {
		if tries.Add(1) > 1 && !l.tryAcquire() {
			<-ctx.Done()
			return 0, ctx.Err()
		}
		return l.send(ctx, id)
	})
	if err != nil {
		return 0, fmt.Errorf("renewing a lease: %w", rpctypes.Error(err))
	}
	if ttl <= 0 {
		return 0, ErrNotFound
	}
	return int(ttl), nil
}

// tryAcquire gives a hedge a slot that no other renewal waits for.
func (l *Leases) tryAcquire() bool {
	select {
	case l.slots <- struct{}{}:
		return true
	default:
		return false
	}
}

// send makes one renewal in an acquired slot, and releases the slot when the renewal ends.
func (l *Leases) send(ctx context.Context, id ID) (int64, error) {
	type answer struct {
		ttl int64
		err error
	}
	answered := make(chan answer, 1)
	sending, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer giveUp()
		ttl, err := l.streams.renew(sending, id)
		<-l.slots
		answered <- answer{ttl, err}
	}()
	select {
	case a := <-answered:
		return a.ttl, a.err
	case <-ctx.Done():
		time.AfterFunc(lateAnswer, giveUp)
		return 0, ctx.Err()
	}
}
