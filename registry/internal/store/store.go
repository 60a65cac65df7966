// Package store is the registry's data in etcd: its keys, its values, and the
// transactions that write them. It keeps nothing in memory.
package store

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
)

const (
	// What one transaction may carry, inside etcd's default 128 operations and 1.5 MiB.
	txnOps   = 120
	txnBytes = 1400 << 10
)

// Store makes the registry's calls to etcd.
type Store struct {
	*etcd.Conn
	Keys   Keys
	Leases *lease.Leases
	// StatedQuota is what the operator says that etcd's quota is, or zero.
	StatedQuota int64
	// Durations has the time of each call, by operation.
	Durations *prometheus.HistogramVec
}

// New returns the store under a prefix. Its Leases must be closed.
func New(conn *etcd.Conn, prefix string) *Store {
	s := &Store{
		Conn: conn, Keys: Keys(strings.TrimRight(prefix, "/")),
		Durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kvregistry_etcd_request_duration_seconds", Help: "Time of calls to etcd.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 3, 10),
		}, []string{"operation"}),
	}
	renewals := s.Durations.WithLabelValues("renew")
	s.Leases = lease.New(conn.Lease, func(took time.Duration) { renewals.Observe(took.Seconds()) })
	return s
}

// Time records a call that has just ended.
func (s *Store) Time(operation string, began time.Time) {
	s.Durations.WithLabelValues(operation).Observe(time.Since(began).Seconds())
}

// Do runs an operation that is safe to repeat, hedged after the given delay.
func (s *Store) Do(ctx context.Context, name string, delay time.Duration, op clientv3.Op) (clientv3.OpResponse, error) {
	defer s.Time(name, time.Now())
	return retry.Hedge(ctx, delay, func(ctx context.Context) (clientv3.OpResponse, error) { return s.KV.Do(ctx, op) })
}

// Census returns the number of watched keys, and the revision of the last write that can have raised it.
// Each such write touches the head, the roster or a replica's presence.
func (s *Store) Census(ctx context.Context) (written, keys int64, err error) {
	resp, err := s.Do(ctx, "list", s.Timeouts.QuickHedge, clientv3.OpTxn(nil, []clientv3.Op{
		clientv3.OpGet(s.Keys.Watched(), clientv3.WithPrefix(), clientv3.WithCountOnly()),
		clientv3.OpGet(s.Keys.Head(), clientv3.WithKeysOnly()),
		clientv3.OpGet(s.Keys.roster(), clientv3.WithKeysOnly()),
		clientv3.OpGet(s.Keys.Watched()+KindPresence+"/", clientv3.WithPrefix(), clientv3.WithKeysOnly()),
	}, nil))
	if err != nil {
		return 0, 0, err
	}
	ranges := resp.Txn().Responses
	for _, r := range ranges {
		for _, kv := range r.GetResponseRange().Kvs {
			written = max(written, kv.ModRevision)
		}
	}
	return written, ranges[0].GetResponseRange().Count, nil
}

// Revoke ends a lease, and deletes its keys.
func (s *Store) Revoke(ctx context.Context, id lease.ID) error {
	defer s.Time("revoke", time.Now())
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Step)
	defer cancel()
	return s.Leases.Revoke(ctx, id)
}

// Refusal turns a failure of etcd into an answer for the caller.
func Refusal(err error) error {
	switch {
	case err == nil || engine.CodeOf(err) != "":
		return err
	case errors.Is(err, rpctypes.ErrNoSpace):
		return engine.OverLimit(engine.CodeStoreFull, engine.LimitQuota, "etcd's quota is full, so nothing can be stored; "+
			"reads and renewals go on. Compact and defragment etcd, then clear its NOSPACE alarm, or raise the quota: "+
			"an external etcd's own, or the embedded one's")
	default:
		return engine.Errorf(engine.CodeUnavailable, "etcd did not complete the request (%v): try again, here or on another replica", err)
	}
}
