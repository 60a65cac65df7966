// Package store is the registry's data in etcd: its keys, its values, and the
// transactions that write them. It keeps nothing in memory.
package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/prometheus/client_golang/prometheus"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
)

const (
	// QuickHedge is how long a small call runs before a second try starts.
	QuickHedge = 200 * time.Millisecond
	// SlowHedge is the same for a large one.
	SlowHedge = time.Second
	// StepTimeout is how long etcd may take over one step of a write or a lookup.
	StepTimeout = 5 * time.Second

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
	return &Store{
		Conn: conn, Keys: Keys(strings.TrimRight(prefix, "/")), Leases: lease.New(conn.Lease),
		Durations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kvregistry_etcd_request_duration_seconds", Help: "Time of calls to etcd.", Buckets: prometheus.ExponentialBuckets(0.00025, 3, 10),
		}, []string{"operation"}),
	}
}

// Patience is how long a request still waits for an etcd that has not answered in time. An external
// one gets no more, as another replica may reach it. The embedded one is only slow, and there is no other.
func (s *Store) Patience() time.Duration {
	if s.Embedded {
		return StepTimeout
	}
	return 0
}

// Time records a call that has just ended.
func (s *Store) Time(operation string, began time.Time) {
	s.Durations.WithLabelValues(operation).Observe(time.Since(began).Seconds())
}

// Do runs an operation that is safe to repeat, hedged after the given delay.
func (s *Store) Do(ctx context.Context, name string, delay time.Duration, op clientv3.Op) (clientv3.OpResponse, error) {
	defer s.Time(name, time.Now())
	if s.Embedded {
		return s.KV.Do(ctx, op)
	}
	return retry.Hedge(ctx, delay, func(ctx context.Context) (clientv3.OpResponse, error) { return s.KV.Do(ctx, op) })
}

// ClaimPrefix checks the stored format, or writes the first one to an empty etcd,
// which older replicas may share.
func (s *Store) ClaimPrefix(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	key := s.Keys.Head()
	// Read first: a full etcd refuses any transaction that could write.
	resp, err := s.Do(ctx, "list", QuickHedge, clientv3.OpGet(key))
	if err != nil {
		return fmt.Errorf("reaching etcd: %w", err)
	}
	if kvs := resp.Get().Kvs; len(kvs) > 0 {
		return s.Keys.CheckHead(kvs[0].Value)
	}
	absent := []clientv3.Cmp{clientv3.Compare(clientv3.CreateRevision(key), "=", 0)}
	put := []clientv3.Op{clientv3.OpPut(key, pack(head{Format: 1, Epoch: uuid.NewString()}))}
	if _, err := s.Do(ctx, "commit", SlowHedge, clientv3.OpTxn(absent, put, nil)); err != nil {
		return fmt.Errorf("writing %s: %w", key, err)
	}
	return nil
}

// Revoke ends a lease, and deletes its keys.
func (s *Store) Revoke(ctx context.Context, id lease.ID) error {
	defer s.Time("revoke", time.Now())
	ctx, cancel := context.WithTimeout(ctx, StepTimeout)
	defer cancel()
	return s.Leases.Revoke(ctx, id)
}

// Refusal turns a failure of etcd into an answer for the caller.
func Refusal(err error) error {
	switch {
	case err == nil || engine.CodeOf(err) != "":
		return err
	case errors.Is(err, rpctypes.ErrNoSpace):
		return engine.OverLimit(engine.CodeStoreFull, "etcd's quota is full (--quota-bytes, or an external etcd's own), so nothing can be stored; reads and renewals go on. Compact and defragment etcd, then clear its NOSPACE alarm")
	default:
		return engine.Errorf(engine.CodeUnavailable, "etcd did not complete the request (%v): try again, here or on another replica", err)
	}
}
