package registry

import (
	"context"
	"fmt"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// nameLocks lets one write a name through at a time. The fence alone would be
// correct, but n processes of one engine would then retry n² times.
type nameLocks struct {
	mu    sync.Mutex
	locks map[store.Ref]*nameLock
}

type nameLock struct {
	turn  *semaphore.Weighted
	users int
}

func (n *nameLocks) lock(ctx context.Context, at store.Ref) (unlock func(), err error) {
	n.mu.Lock()
	if n.locks == nil {
		n.locks = map[store.Ref]*nameLock{}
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
		l.users--
		if l.users == 0 {
			delete(n.locks, at)
		}
	}
	if err := l.turn.Acquire(ctx, 1); err != nil {
		leave()
		return nil, fmt.Errorf("waiting for earlier writes to this engine: %w", err)
	}
	return func() { l.turn.Release(1); leave() }, nil
}
