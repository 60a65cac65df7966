package registry

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/follow"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const revokeAtOnce = 16

// decision looks at the view, under its read lock, and returns a change, a
// refusal, or neither when there is nothing to do.
type decision func(*view.EtcdState, *view.Entry) (*store.Change, error)

// committer makes every write to a name.
type committer struct {
	store    *store.Store
	view     *view.View
	barrier  *follow.Barrier
	capacity *admission.Capacity
	space    *admission.Space
	// committing serializes the writes to each name. The fence alone would be
	// correct, but n processes of one engine would then retry n² times.
	committing, revoking *admission.KeyedSemaphore[store.Ref]
}

func newCommitter(s *store.Store, v *view.View, b *follow.Barrier, space *admission.Space, capacity *admission.Capacity) *committer {
	return &committer{
		store: s, view: v, barrier: b, space: space, capacity: capacity,
		committing: admission.NewKeyedSemaphore[store.Ref](1), revoking: admission.NewKeyedSemaphore[store.Ref](1),
	}
}

// checkReachable lets a write fail soon during an outage, so that its caller tries another replica.
func (c *committer) checkReachable(ctx context.Context) error {
	if at, health := c.view.Status(); health.Unreachable || at.Revision == 0 {
		return c.barrier.Sync(ctx)
	}
	return nil
}

// write is writeUrgently for an engine, with etcd's errors turned into refusals.
func (c *committer) write(ctx context.Context, at store.Ref, decide decision) (*view.Boot, error) {
	b, err := c.writeUrgently(ctx, at.Namespace, at, decide)
	return b, store.Refusal(err)
}

// writeUrgently commits a small change, in a slot that no registration can take.
func (c *committer) writeUrgently(ctx context.Context, namespace string, at store.Ref, decide decision) (*view.Boot, error) {
	ctx, cancel := context.WithTimeout(ctx, c.store.Timeouts.Urgent)
	defer cancel()
	if err := c.checkReachable(ctx); err != nil {
		return nil, err
	}
	ticket := c.capacity.Ticket(namespace)
	if err := ticket.Start(ctx, admission.Cost{Pool: admission.UrgentWrites, Flow: at.String()}); err != nil {
		return nil, err
	}
	defer ticket.Done()
	return c.commit(ctx, at, decide)
}

// eventAndKeys is about what a commit takes of etcd beside its record.
const eventAndKeys = 2 << 10

// charge counts a small change against its namespace's share of etcd. Only a change that takes an
// engine out of routing is spared that, so no loop of such writes can fill etcd for everyone.
func (c *committer) charge(namespace string, recordBytes int64) error {
	written, err := c.space.Take(namespace, recordBytes+eventAndKeys, false)
	if err == nil {
		written()
	}
	return err
}

// commit makes a change, and returns the engine as the view has it afterwards.
func (c *committer) commit(ctx context.Context, at store.Ref, decide decision) (*view.Boot, error) {
	if err := c.swap(ctx, at, decide); err != nil {
		return nil, err
	}
	b, ended := c.endedLeases(at)
	if len(ended) == 0 {
		return b, nil
	}
	return b, c.revokeEnded(ctx, at)
}

// swap decides on the view and commits if the name's fence has not moved,
// or else tries again. So a change needs no read first, while a refusal stands
// only once the view is known to be current.
func (c *committer) swap(ctx context.Context, at store.Ref, decide decision) error {
	ctx, cancel := context.WithTimeout(ctx, c.store.Timeouts.Step)
	defer cancel()
	release, err := c.committing.Acquire(ctx, at)
	if err != nil {
		return fmt.Errorf("waiting for earlier writes to this engine: %w", err)
	}
	defer release()
	var sent attempts
	for attempt := 0; ; attempt++ {
		if done, err := c.try(ctx, at, decide, attempt > 0, &sent); done || err != nil {
			return err
		}
		if attempt > 0 && !retry.Sleep(ctx, rand.N(time.Duration(min(attempt, 20))*time.Millisecond)) {
			return ctx.Err()
		}
		if err := c.barrier.Sync(ctx); err != nil {
			return err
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
	if seen.Revision > 0 && seen.Format < store.Format { // etcd was full when the follower tried.
		return false, c.store.Migrate(ctx, seen.Head)
	}
	began := time.Now()
	revision, err := c.store.Commit(ctx, seen.Head, at, fence, change)
	// A hedged second try loses the fence to the first, if that was stored.
	if !change.Repeatable() && (revision != 0 || time.Since(began) >= c.store.Timeouts.SlowHedge) {
		*sent = attempts{mayHaveLanded: true, fence: fence}
	}
	if revision == 0 {
		return false, err
	}
	return c.view.Reach(ctx, seen, revision)
}

func (c *committer) endedLeases(at store.Ref) (b *view.Boot, ended []lease.ID) {
	c.view.Read(func(s *view.EtcdState) {
		e := s.Entry(at)
		b, ended = e.Boot, e.EndedLeases()
	})
	return b, ended
}

// revokeEnded revokes the leases of the name's ended boots. Doing so before a
// write is acknowledged is what stops a lagging replica from renewing them.
// A wide engine has thousands, so each has its own deadline, and writers are serialized.
func (c *committer) revokeEnded(ctx context.Context, at store.Ref) error {
	release, err := c.revoking.Acquire(ctx, at)
	if err != nil {
		return err
	}
	defer release()
	revoking, ctx := errgroup.WithContext(ctx)
	revoking.SetLimit(revokeAtOnce)
	_, ended := c.endedLeases(at)
	for _, id := range ended {
		revoking.Go(func() error { return c.store.Revoke(ctx, id) })
	}
	return revoking.Wait()
}
