package registry

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// roundTimeout leaves time to answer from memory within a second.
	roundTimeout  = 850 * time.Millisecond
	probeInterval = 400 * time.Millisecond
	// stallProbes is how many probes in a row may find the watch stuck.
	stallProbes = 3
	// A read costs as much as ten lookups. So after a round of at least
	// busyRound callers, the next waits up to gatherTime for as many more.
	busyRound  = 4
	gatherTime = time.Millisecond
)

// barrier makes the view current with one linearizable read, shared by all
// the callers that arrived before it was sent.
type barrier struct {
	mu   sync.Mutex
	next *round
	kick chan struct{}
	// revision is etcd's, as last read.
	revision atomic.Int64
}

type round struct {
	done chan struct{}
	err  error
	// late is closed roundTimeout after the first caller came, which may be
	// long before the read is sent.
	late  chan struct{}
	timer *time.Timer
	// gathered is closed when size reaches want. The barrier's lock guards the three.
	size, want int
	gathered   chan struct{}
}

func newBarrier() *barrier { return &barrier{kick: make(chan struct{}, 1)} }

func (b *barrier) join() *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		late := make(chan struct{})
		b.next = &round{done: make(chan struct{}), late: late, timer: time.AfterFunc(roundTimeout, func() { close(late) })}
		b.kick <- struct{}{}
	}
	if b.next.size++; b.next.size == b.next.want {
		close(b.next.gathered)
	}
	return b.next
}

func (b *barrier) waiting() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		return 0
	}
	return b.next.size
}

// take closes the waiting round to newcomers, once it has the wanted size or patience has run out.
func (b *barrier) take(want int, patience time.Duration) *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	round := b.next
	if round.size < want && patience > 0 {
		round.want, round.gathered = want, make(chan struct{})
		b.mu.Unlock()
		select {
		case <-round.gathered:
		case <-time.After(patience):
		}
		b.mu.Lock()
	}
	b.next = nil
	return round
}

// sync returns once the view has every write acknowledged before the call, or
// with an error once etcd has had roundTimeout to answer.
func (r *Registry) sync(ctx context.Context) error {
	round := r.barrier.join()
	select {
	case <-round.done:
		return round.err
	case <-ctx.Done():
		return ctx.Err()
	case <-r.life.Done():
		return r.life.Err()
	}
}

// syncPromptly is sync for a read, which would rather be stale than slow.
func (r *Registry) syncPromptly() bool {
	round := r.barrier.join()
	select {
	case <-round.done:
		return round.err == nil
	case <-round.late:
		return false
	}
}

func (r *Registry) runBarrier(ctx context.Context) {
	b := r.barrier
	// want is the size that the next round waits for, until the given time.
	var (
		want  int
		until time.Time
	)
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.kick:
		}
		round := b.take(want, time.Until(until))
		began := time.Now()
		roundCtx, cancel := context.WithTimeout(ctx, roundTimeout)
		round.err = r.catchUp(roundCtx)
		cancel()
		if ctx.Err() == nil {
			r.view.contact(began, round.err)
		}
		round.timer.Stop()
		if want = 0; round.size >= busyRound {
			want, until = round.size+b.waiting(), time.Now().Add(gatherTime)
		}
		close(round.done)
	}
}

// catchUp reads the head, and waits for the view to reach its revision.
func (r *Registry) catchUp(ctx context.Context) error {
	v := r.view
	for {
		var (
			m    *mirror
			head string
			seen int64
		)
		if err := v.await(ctx, func() bool {
			m, head, seen = v.mirror, v.head, v.revision
			return m.following.Err() == nil
		}); err != nil {
			return context.Cause(m.following)
		}
		resp, err := r.store.do(ctx, "barrier", quickHedge, clientv3.OpGet(r.store.keys.head()))
		if err != nil {
			if !retry.Sleep(ctx, 50*time.Millisecond) {
				return err
			}
			continue
		}
		got := resp.Get()
		r.barrier.revision.Store(got.Header.Revision)
		switch {
		case len(got.Kvs) == 0 || string(got.Kvs[0].Value) != head:
			m.abandon(errHeadChanged)
		case got.Header.Revision < seen:
			m.abandon(errRewound)
		default:
			if reached, err := v.reach(ctx, m, got.Kvs[0].ModRevision); reached || err != nil {
				return err
			}
		}
	}
}

// probe keeps asking etcd, because a watch says nothing when its member
// freezes or its packets vanish.
func (r *Registry) probe(ctx context.Context) {
	var (
		lastMirror             *mirror
		lastRevision, verified int64
		stuck                  int
	)
	for retry.Sleep(ctx, probeInterval) {
		_ = r.sync(ctx) // The view notes the outcome.
		r.view.mu.RLock()
		m, revision := r.view.mirror, r.view.revision
		r.view.mu.RUnlock()
		moved := m != lastMirror || revision != lastRevision
		lastMirror, lastRevision = m, revision
		latest := r.barrier.revision.Load()
		if moved || latest <= revision || latest == verified {
			stuck = 0
			continue
		}
		// etcd moved on and the watch did not, which is fine if only other keys changed.
		switch behind, err := r.behind(ctx, m); {
		case err != nil:
		case !behind:
			verified, stuck = latest, 0
		default:
			if stuck++; stuck >= stallProbes {
				m.abandon(errStalled)
			}
		}
	}
}

// behind reports whether m lacks a commit or a lapse. A lapse does not write
// the head, but it lowers the number of keys.
func (r *Registry) behind(ctx context.Context, m *mirror) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	keys := r.store.keys
	resp, err := r.store.do(ctx, "list", quickHedge, clientv3.OpTxn(nil, []clientv3.Op{
		clientv3.OpGet(keys.head()),
		clientv3.OpGet(keys.watched(), clientv3.WithPrefix(), clientv3.WithCountOnly()),
	}, nil))
	if err != nil {
		return false, err
	}
	head, count := resp.Txn().Responses[0].GetResponseRange().Kvs, resp.Txn().Responses[1].GetResponseRange().Count
	r.view.mu.RLock()
	defer r.view.mu.RUnlock()
	return len(head) == 0 || head[0].ModRevision > m.revision || count != m.keyCount, nil
}
