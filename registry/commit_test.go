package registry_test

import (
	"context"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/registry"
)

// lostReply passes calls to real etcd. After the next guarded transaction has been
// stored, it runs meanwhile and never answers, as a member that freezes would.
type lostReply struct {
	clientv3.KV
	meanwhile atomic.Pointer[func()]
	// ran holds up the hedged second try until meanwhile is over.
	ran chan struct{}
}

func (l *lostReply) Do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	resp, err := l.KV.Do(ctx, op)
	if guards, _, _ := op.Txn(); len(guards) == 0 {
		return resp, err
	}
	if meanwhile := l.meanwhile.Swap(nil); meanwhile != nil {
		(*meanwhile)()
		close(l.ran)
		<-ctx.Done()
		return clientv3.OpResponse{}, ctx.Err()
	}
	<-l.ran
	return resp, err
}

func TestAWriteWhoseReplyIsLostIsNeitherAppliedAgainNorRefused(t *testing.T) {
	admin := registry.Caller{Admin: true}
	drain := func(r *rig) error {
		_, err := r.Drain(r.t.Context(), "default", "p", engine.DrainRequest{}, admin)
		return err
	}
	drainBoot := func(r *rig) error {
		_, err := r.Drain(r.t.Context(), "default", "p", engine.DrainRequest{BootID: r.get("p").Summary().BootID}, admin)
		return err
	}
	undrain := func(r *rig) error {
		_, err := r.Undrain(r.t.Context(), "default", "p", engine.DrainRequest{}, admin)
		return err
	}
	cordon := func(r *rig) error {
		_, err := r.Cordon(r.t.Context(), "default", "node", engine.CordonRequest{}, admin)
		return err
	}
	uncordon := func(r *rig) error { return r.Uncordon(r.t.Context(), "default", "node", admin) }
	evict := func(r *rig) error { return r.Evict(r.t.Context(), "default", "p", engine.EvictRequest{}, admin) }
	restart := func(r *rig) error { return r.try("p", boot(1, 0)) }
	nothing := func(*rig) error { return nil }
	for name, c := range map[string]struct {
		before, write, later func(*rig) error
		code                 engine.Code
		state                engine.State
	}{
		"a drain, then an undrain":       {nothing, drain, undrain, engine.CodeUnavailable, engine.Ready},
		"an undrain, then a drain":       {drain, undrain, drain, engine.CodeUnavailable, engine.Draining},
		"an uncordon, then a cordon":     {cordon, uncordon, cordon, engine.CodeUnavailable, engine.Draining},
		"an eviction, then a restart":    {nothing, evict, restart, engine.CodeUnavailable, engine.Ready},
		"a pinned drain, then a restart": {nothing, drainBoot, restart, engine.CodeUnavailable, engine.Ready},
		"a drain alone":                  {nothing, drain, nothing, "", engine.Draining},
		"a registration alone":           {nothing, restart, nothing, "", engine.Ready},
	} {
		t.Run(name, func(t *testing.T) {
			other := newRig(t, etcd.EmbedOptions{})
			other.conn.Profile = etcd.ExternalProfile() // Two replicas share it.
			other.open(registry.Options{})
			other.check(restart(other))
			other.check(c.before(other))
			kv, conn := &lostReply{KV: other.conn.KV, ran: make(chan struct{})}, *other.conn
			conn.KV = kv
			r := (&rig{t: t, conn: &conn}).open(registry.Options{})
			kv.meanwhile.Store(new(func() { other.check(c.later(other)) }))
			err := c.write(r)
			if state := other.get("p").Summary().State; engine.CodeOf(err) != c.code || state != c.state {
				t.Errorf("the write got %v, and the engine is %s", err, state)
			}
		})
	}
}
