package registry_test

import (
	"context"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry"
)

// slowLog passes calls to real etcd. It stands in for a disk that holds up etcd's
// log: for a number of rounds, the barrier's read gets no answer.
type slowLog struct {
	clientv3.KV
	rounds atomic.Int64
}

func (s *slowLog) Do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	if op.IsGet() && s.rounds.Load() > 0 {
		<-ctx.Done()
		s.rounds.Add(-1)
		return clientv3.OpResponse{}, ctx.Err()
	}
	return s.KV.Do(ctx, op)
}

// stalled returns a stale registry on the embedded etcd, with an engine p that nobody has looked up.
func stalled(t *testing.T) (*rig, *slowLog) {
	r := newRig(t, etcd.EmbedOptions{})
	log, conn := &slowLog{KV: r.conn.KV}, *r.conn
	conn.KV, r.conn = log, &conn
	r.open(registry.Options{})
	r.check(r.try("p", boot(1, 0)))
	log.rounds.Store(1 << 30)
	testkit.Eventually(t, "the registry is stale", func() bool { return r.Status(t.Context(), registry.Cached).StaleSeconds > 0 })
	return r, log
}

func TestASlowEmbeddedEtcdStillGivesWhatTheCacheLacks(t *testing.T) {
	r, _ := stalled(t)
	found, freshness, err := r.Lookup(t.Context(), "default", "p", everyRank, registry.LookupOptions{})
	if err != nil || found.Engine.Summary().Name != "p" || freshness.Stale == 0 {
		t.Errorf("got %s, %+v, %v", found.Encoded, freshness, err)
	}
}

func TestAWriteWaitsForASlowEmbeddedEtcd(t *testing.T) {
	r, log := stalled(t)
	log.rounds.Store(2) // The one under way, and the first that the write can join.
	r.check(r.try("p", boot(2, 0)))
}

func TestAWriteGivesUpOnAnEmbeddedEtcdThatHangs(t *testing.T) {
	r, _ := stalled(t)
	if err := r.try("p", boot(2, 0)); engine.CodeOf(err) != engine.CodeUnavailable {
		t.Errorf("got %v", err)
	}
}
