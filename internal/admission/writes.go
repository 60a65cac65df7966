package admission

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// queueTimeout is how long a write that is not urgent may wait.
	queueTimeout = 10 * time.Second
	// namespacesAtOnce is how many busy namespaces it takes to fill a lane.
	namespacesAtOnce = 8
	// perEngine lets an engine's next writes get ready while one commits. The rest wait without a slot.
	perEngine = 4
	// slotBytes is how much of a write takes one slot.
	slotBytes = 64 << 10
)

// Write describes a write that wants to reach etcd.
type Write struct {
	Namespace, Name string
	// BootID keeps a new boot from waiting behind the processes of the one that it replaces.
	BootID string
	Bytes  int64
	// Urgent writes, such as releases, drains and evictions, have a lane of their own, and are never refused.
	Urgent bool
}

// Writes keeps a storm of writes from filling etcd's queues, where everyone else would wait behind it.
type Writes struct {
	Normal, Urgent *Queue
	engines        *KeyedSemaphore[Write]
}

// NewWrites returns two lanes of the given number of slots each.
func NewWrites(slots int) *Writes {
	return &Writes{
		Normal: NewQueue(slots, slots/namespacesAtOnce), Urgent: NewQueue(slots, slots/namespacesAtOnce),
		engines: NewKeyedSemaphore[Write](perEngine),
	}
}

// Enter waits until the write may go to etcd. The caller must call leave.
func (ws *Writes) Enter(ctx context.Context, w Write) (leave func(), err error) {
	lane, waiting := ws.Urgent, ctx
	if !w.Urgent {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, queueTimeout)
		defer cancel()
		lane = ws.Normal
	}
	slots := 1 + int(w.Bytes/slotBytes)
	w.Bytes = 0
	leaveEngine, err := ws.engines.Acquire(waiting, w)
	if err != nil {
		return nil, refusalUnlessGone(ctx, engine.Errorf(engine.CodeRateLimited,
			"more processes of %s are writing than etcd can take in %v: try again", w.Name, queueTimeout))
	}
	leaveLane, err := lane.Enter(waiting, w.Namespace, slots)
	if err != nil {
		leaveEngine()
		return nil, refusalUnlessGone(ctx, engine.OverLimit(engine.CodeRateLimited, engine.LimitWrites,
			"namespace %s has more writes queued on this replica than its share of the slots can take in %v: try again, "+
				"or raise the limit", w.Namespace, queueTimeout))
	}
	return func() { leaveLane(); leaveEngine() }, nil
}

func refusalUnlessGone(ctx context.Context, refusal error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return refusal
}
