package registry

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

const renewTimeout = 2 * time.Second

// Renew restarts a lease's TTL. CodeLeaseNotFound means "register again". It
// queues behind no other request, and writes no etcd revision.
func (r *Registry) Renew(ctx context.Context, namespace, secret string) (engine.Renewed, error) {
	id := lease.Derive(namespace, secret)
	h, counts, err := r.find(ctx, id)
	if err != nil {
		return engine.Renewed{}, err
	}
	if counts {
		ctx, cancel := context.WithTimeout(ctx, renewTimeout)
		defer cancel()
		sent := time.Now()
		ttl, err := r.leases.Renew(ctx, id)
		r.metrics.timeEtcd("renew", sent)
		if err == nil {
			r.vouchFor(id, sent, ttl)
			return engine.Renewed{TTLSeconds: ttl, Seq: h.Seq}, nil
		}
		if !errors.Is(err, lease.ErrNotFound) {
			return engine.Renewed{}, refusal(err)
		}
	}
	return engine.Renewed{}, engine.Errorf(engine.CodeLeaseNotFound, "this lease holds nothing of a current boot in namespace %s: register again", namespace)
}

// find returns a lease's holding. It asks etcd before it says that there is none.
func (r *Registry) find(ctx context.Context, id lease.ID) (h *holding, counts bool, err error) {
	look := func() bool {
		r.view.mu.RLock()
		defer r.view.mu.RUnlock()
		h, counts = r.view.held(id)
		return counts
	}
	if !look() {
		if err := r.sync(ctx); err != nil {
			return nil, false, refusal(err)
		}
		look()
	}
	return h, counts, nil
}

// vouchFor notes that etcd promised the lease a TTL, so that an earlier end is
// known to be etcd's fault.
func (r *Registry) vouchFor(id lease.ID, asked time.Time, ttl int) {
	v := r.view
	v.mu.RLock()
	defer v.mu.RUnlock()
	if h := v.holdings[id]; h != nil {
		// The margin allows for the rates of two clocks.
		h.safeUntil.Store(v.health.sinceStart(asked.Add(time.Duration(ttl) * 950 * time.Millisecond)))
	}
}

// Release gives up a lease's workers. A crash ends the boot; a stop ends it
// when no lease is left. For a lapsed or superseded lease it does nothing.
func (r *Registry) Release(ctx context.Context, namespace, secret string, crashed bool) error {
	id := lease.Derive(namespace, secret)
	h, counts, err := r.find(ctx, id)
	if !counts {
		return err
	}
	done, err := r.admit(ctx)
	if err != nil {
		return err
	}
	defer done()
	_, err = r.commit(ctx, h.ref(), func(v *view, e *entry) (*change, error) {
		h, counts := v.held(id)
		if !counts || h.ref() != e.ref {
			return nil, nil
		}
		key := r.store.keys.holding(id)
		c := &change{
			guards: []clientv3.Cmp{clientv3.Compare(clientv3.ModRevision(key), "=", h.revision)},
			ops:    []clientv3.Op{clientv3.OpDelete(key)},
		}
		if crashed {
			c.record = e.boot.ended(engine.ReasonCrashed)
		} else if e.lastLease(id) {
			c.record = e.boot.ended(engine.ReasonStopped)
		}
		return c, nil
	})
	// A full etcd cannot record the end, but it can still let the workers go.
	if err == nil || errors.Is(err, rpctypes.ErrNoSpace) {
		ctx, cancel := context.WithTimeout(ctx, stepTimeout)
		defer cancel()
		r.vouchFor(id, time.Time{}, 0)
		_ = r.revoke(ctx, id) // Unrenewed, it lapses by itself.
	}
	return refusal(err)
}

func (e *entry) lastLease(id lease.ID) bool {
	for h := range e.current {
		if h.id != id && !h.lapsed {
			return false
		}
	}
	return true
}
