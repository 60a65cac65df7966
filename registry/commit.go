package registry

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/follow"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	// writeSlots keeps a storm of registrations from filling etcd's queues, where
	// renewals and fresh reads would wait behind it.
	writeSlots = 128
	// queueTimeout is how long a write may wait for a slot.
	queueTimeout = 10 * time.Second
)

// decision looks at the view, under its read lock, and returns a change, a
// refusal, or neither when there is nothing to do.
type decision func(*view.EtcdState, *view.Entry) (*store.Change, error)

// committer makes every write to a name.
type committer struct {
	store   *store.Store
	view    *view.View
	barrier *follow.Barrier
	slots   *semaphore.Weighted
	names   nameLocks
}

func newCommitter(s *store.Store, v *view.View, b *follow.Barrier) *committer {
	return &committer{store: s, view: v, barrier: b, slots: semaphore.NewWeighted(writeSlots)}
}

// admit waits for a slot. The caller must call done.
func (c *committer) admit(ctx context.Context) (done func(), err error) {
	if at, health := c.view.Status(); health.Unreachable || at.Revision == 0 {
		if err := c.barrier.Sync(ctx); err != nil {
			return nil, store.Refusal(err)
		}
	}
	if !c.slots.TryAcquire(1) {
		ctx, cancel := context.WithTimeout(ctx, queueTimeout)
		defer cancel()
		if c.slots.Acquire(ctx, 1) != nil {
			return nil, engine.Errorf(engine.CodeRateLimited, "this replica has more writes queued than etcd can take in %v: try again", queueTimeout)
		}
	}
	return func() { c.slots.Release(1) }, nil
}

// write is commit for a caller that has no slot yet.
func (c *committer) write(ctx context.Context, at store.Ref, decide decision) (*view.Boot, error) {
	done, err := c.admit(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	b, err := c.commit(ctx, at, decide)
	return b, store.Refusal(err)
}

// commit decides on the view and commits if the name's fence has not moved,
// or else tries again. So a change needs no read first, while a refusal stands
// only once the view is known to be current. It returns the engine as the view
// has it afterwards.
func (c *committer) commit(ctx context.Context, at store.Ref, decide decision) (*view.Boot, error) {
	ctx, cancel := context.WithTimeout(ctx, store.StepTimeout)
	defer cancel()
	unlock, err := c.names.lock(ctx, at)
	if err != nil {
		return nil, err
	}
	defer unlock()
	var sent attempts
	for attempt := 0; ; attempt++ {
		done, err := c.try(ctx, at, decide, attempt > 0, &sent)
		if err != nil {
			return nil, err
		}
		if done {
			return c.revokeEnded(ctx, at)
		}
		if attempt > 0 && !retry.Sleep(ctx, rand.N(time.Duration(min(attempt, 20))*time.Millisecond)) {
			return nil, ctx.Err()
		}
		if err := c.barrier.Sync(ctx); err != nil {
			return nil, err
		}
	}
}

// attempts is what one commit knows of the transactions that it has sent.
type attempts struct {
	// mayHaveLanded is set once one that is not repeatable was, or may have been, stored at this fence.
	mayHaveLanded bool
	fence         int64
}

// errOvertaken keeps a write that may be stored from being applied again over a later one, or reported as refused.
var errOvertaken = errors.New("its reply was lost, and another write has followed")

// try reports whether the view shows the decision's change, or none was needed.
// A refusal, or finding nothing to do, counts only if the view is current.
func (c *committer) try(ctx context.Context, at store.Ref, decide decision, current bool, sent *attempts) (done bool, err error) {
	var (
		seen   view.Position
		fence  int64
		change *store.Change
	)
	c.view.Read(func(s *view.EtcdState) {
		e := s.Entry(at)
		seen, fence = s.Position, e.Fence
		change, err = decide(s, e)
	})
	switch {
	case sent.mayHaveLanded && fence != sent.fence && (change != nil || err != nil):
		return false, errOvertaken
	case change == nil && current:
		return true, err
	case change == nil:
		return false, nil
	}
	if format, what := change.Needs(); format > seen.Format && seen.Revision > 0 {
		return false, c.upgrade(ctx, format, what)
	}
	began := time.Now()
	revision, err := c.store.Commit(ctx, seen.Head, at, fence, change)
	// A hedged second try loses the fence to the first, if that was stored.
	if !change.Repeatable() && (revision != 0 || time.Since(began) >= store.SlowHedge) {
		*sent = attempts{mayHaveLanded: true, fence: fence}
	}
	if revision == 0 {
		return false, err
	}
	return c.view.Reach(ctx, seen, revision)
}

// revokeEnded revokes the leases of the name's ended boots. Doing so before a
// write is acknowledged is what stops a lagging replica from renewing them.
func (c *committer) revokeEnded(ctx context.Context, at store.Ref) (b *view.Boot, err error) {
	var ended []lease.ID
	c.view.Read(func(s *view.EtcdState) {
		e := s.Entry(at)
		b, ended = e.Boot, e.EndedLeases()
	})
	var revoking errgroup.Group
	revoking.SetLimit(32)
	for _, id := range ended {
		revoking.Go(func() error { return c.store.Revoke(ctx, id) })
	}
	return b, revoking.Wait()
}
