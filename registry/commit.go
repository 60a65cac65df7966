package registry

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
)

const (
	// queueTimeout is how long a write may wait for its turn.
	queueTimeout = 10 * time.Second
	// stepTimeout is how long etcd may take over one step of a write.
	stepTimeout = 5 * time.Second
)

// change is what one commit does to a name.
type change struct {
	record *record // if it changes
	forget bool    // remove the name altogether
	// needs is a key that was written ahead; without it the commit fails with errRestage.
	needs  string
	guards []clientv3.Cmp
	ops    []clientv3.Op
}

// decision looks at the view, under its read lock, and returns a change, a
// refusal, or neither when there is nothing to do. e is never nil.
type decision func(v *view, e *entry) (*change, error)

// errLapsed means that the lease of the keys being written has just gone.
var errLapsed = rpctypes.ErrLeaseNotFound

// admit waits for a turn to write. The caller must call done.
func (r *Registry) admit(ctx context.Context) (done func(), err error) {
	r.view.mu.RLock()
	doubtful := r.view.health.away || r.view.revision == 0
	r.view.mu.RUnlock()
	if doubtful {
		if err := r.sync(ctx); err != nil {
			return nil, refusal(err)
		}
	}
	if !r.writers.TryAcquire(1) {
		ctx, cancel := context.WithTimeout(ctx, queueTimeout)
		defer cancel()
		if r.writers.Acquire(ctx, 1) != nil {
			return nil, engine.Errorf(engine.CodeRateLimited, "this replica has more writes queued than etcd can take in %v: try again", queueTimeout)
		}
	}
	return func() { r.writers.Release(1) }, nil
}

// write is commit for a caller that has not been admitted.
func (r *Registry) write(ctx context.Context, at ref, decide decision) (*Boot, error) {
	done, err := r.admit(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	b, err := r.commit(ctx, at, decide)
	return b, refusal(err)
}

// commit decides on the view and commits if the name's fence has not moved,
// or else tries again. So a change needs no read first, while a refusal stands
// only once the view is known to be current. It returns the engine as the view
// has it afterwards.
func (r *Registry) commit(ctx context.Context, at ref, decide decision) (*Boot, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	unlock, err := r.names.lock(ctx, at)
	if err != nil {
		return nil, err
	}
	defer unlock()
	v := r.view
	for attempt := 0; ; attempt++ {
		v.mu.RLock()
		m, head, e := v.mirror, v.head, v.entryOrBlank(at)
		fence := e.fence
		c, err := decide(v, e)
		v.mu.RUnlock()
		if c == nil && attempt > 0 {
			if err != nil {
				return nil, err
			}
			return r.sweep(ctx, at)
		}
		if c != nil {
			won, err := r.swap(ctx, m, head, at, fence, c)
			if err != nil {
				return nil, err
			}
			if won {
				return r.sweep(ctx, at)
			}
			if attempt > 0 && !retry.Sleep(ctx, rand.N(time.Duration(min(attempt, 20))*time.Millisecond)) {
				return nil, ctx.Err()
			}
		}
		if err := r.sync(ctx); err != nil {
			return nil, err
		}
	}
}

func (v *view) entryOrBlank(at ref) *entry {
	if e := v.entry(at); e != nil {
		return e
	}
	return &entry{ref: at, space: v.spaces[at.namespace]}
}

// swap reports whether c was committed and the view shows it.
func (r *Registry) swap(ctx context.Context, m *mirror, head string, at ref, fence int64, c *change) (bool, error) {
	keys := r.store.keys
	guards := append([]clientv3.Cmp{
		clientv3.Compare(clientv3.Value(keys.head()), "=", head),
		clientv3.Compare(clientv3.ModRevision(keys.fence(at)), "=", fence),
	}, c.guards...)
	ops := []clientv3.Op{clientv3.OpPut(keys.head(), head)}
	if c.forget {
		ops = append(ops, clientv3.OpDelete(keys.fence(at)), clientv3.OpDelete(keys.record(at)))
	} else {
		ops = append(ops, clientv3.OpPut(keys.fence(at), ""))
	}
	if c.record != nil {
		ops = append(ops, clientv3.OpPut(keys.record(at), pack(c.record)))
	}
	ops = append(ops, c.ops...)
	if n := sizeOf(ops); n > txnBytes {
		return false, engine.Errorf(engine.CodeTooLarge, "the hosts, ports and engine ids of %s take %d bytes even when compressed, over the %d that fit one etcd request: shorten them, or spread the workers over several leases", at.name, n, txnBytes)
	}
	var otherwise []clientv3.Op
	if c.needs != "" {
		guards = append(guards, clientv3.Compare(clientv3.CreateRevision(c.needs), ">", 0))
		otherwise = []clientv3.Op{clientv3.OpGet(c.needs, clientv3.WithCountOnly())}
	}
	resp, err := r.store.do(ctx, "commit", slowHedge, clientv3.OpTxn(guards, ops, otherwise))
	if err != nil {
		return false, err
	}
	txn := resp.Txn()
	if txn.Succeeded {
		return r.view.reach(ctx, m, txn.Header.Revision)
	}
	if c.needs != "" && txn.Responses[0].GetResponseRange().Count == 0 {
		return false, errRestage
	}
	return false, nil
}

func sizeOf(ops []clientv3.Op) (n int) {
	for _, op := range ops {
		n += len(op.KeyBytes()) + len(op.ValueBytes()) + 32
	}
	return n
}

// sweep revokes the leases of the name's ended boots. Doing so before a write
// is acknowledged is what stops a lagging replica from renewing them.
func (r *Registry) sweep(ctx context.Context, at ref) (*Boot, error) {
	v := r.view
	v.mu.RLock()
	e := v.entryOrBlank(at)
	b := e.boot
	var dead []lease.ID
	if b == nil || len(e.holdings) > b.leases {
		for id, h := range e.holdings {
			if !h.lapsed && !e.counts(h) {
				dead = append(dead, id)
			}
		}
	}
	v.mu.RUnlock()
	var revoking errgroup.Group
	revoking.SetLimit(32)
	for _, id := range dead {
		revoking.Go(func() error { return r.revoke(ctx, id) })
	}
	return b, revoking.Wait()
}

func (r *Registry) revoke(ctx context.Context, id lease.ID) error {
	defer r.metrics.timeEtcd("revoke", time.Now())
	return r.leases.Revoke(ctx, id)
}

// nameLocks lets one write a name through at a time. The fence alone would be
// correct, but n processes of one engine would then retry n² times.
type nameLocks struct {
	mu    sync.Mutex
	locks map[ref]*nameLock
}

type nameLock struct {
	turn  *semaphore.Weighted
	users int
}

func (n *nameLocks) lock(ctx context.Context, at ref) (unlock func(), err error) {
	n.mu.Lock()
	if n.locks == nil {
		n.locks = map[ref]*nameLock{}
	}
	l := n.locks[at]
	if l == nil {
		l = &nameLock{turn: semaphore.NewWeighted(1)}
		n.locks[at] = l
	}
	l.users++
	n.mu.Unlock()
	leave := func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		if l.users--; l.users == 0 {
			delete(n.locks, at)
		}
	}
	if err := l.turn.Acquire(ctx, 1); err != nil {
		leave()
		return nil, fmt.Errorf("waiting for earlier writes to this engine: %w", err)
	}
	return func() { l.turn.Release(1); leave() }, nil
}
