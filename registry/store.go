package registry

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	quickHedge = 200 * time.Millisecond
	slowHedge  = time.Second

	// What one transaction may carry, inside etcd's default 128 operations and 1.5 MiB.
	txnOps   = 120
	txnBytes = 1400 << 10
)

// store makes the registry's calls to etcd's keys.
type store struct {
	*etcd.Conn
	keys    keyspace
	metrics *metrics
}

// do runs an operation that is safe to repeat, hedged after the given delay.
func (s *store) do(ctx context.Context, name string, delay time.Duration, op clientv3.Op) (clientv3.OpResponse, error) {
	defer s.metrics.timeEtcd(name, time.Now())
	if s.Embedded {
		return s.KV.Do(ctx, op)
	}
	return retry.Hedge(ctx, delay, func(ctx context.Context) (clientv3.OpResponse, error) { return s.KV.Do(ctx, op) })
}

// refusal turns a failure of etcd into an answer for the caller.
func refusal(err error) error {
	switch {
	case err == nil || engine.CodeOf(err) != "":
		return err
	case errors.Is(err, rpctypes.ErrNoSpace):
		return engine.Errorf(engine.CodeStoreFull, "etcd's quota is full, so nothing can be stored; reads and renewals go on. Compact and defragment etcd, then clear its NOSPACE alarm")
	default:
		return engine.Errorf(engine.CodeUnavailable, "etcd did not complete the request (%v): try again, here or on another replica", err)
	}
}
