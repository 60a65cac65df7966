package admission

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// KeyedSemaphore is a FIFO semaphore for each key.
type KeyedSemaphore[K comparable] struct {
	slots int64

	mu    sync.Mutex
	byKey map[K]*countedSemaphore
}

type countedSemaphore struct {
	*semaphore.Weighted
	// users counts holders and waiters.
	users int
}

// NewKeyedSemaphore returns a semaphore with the given number of slots for each key.
func NewKeyedSemaphore[K comparable](slots int) *KeyedSemaphore[K] {
	return &KeyedSemaphore[K]{slots: int64(slots), byKey: map[K]*countedSemaphore{}}
}

// Acquire waits for a slot. Its only error is that of ctx.
func (k *KeyedSemaphore[K]) Acquire(ctx context.Context, key K) (release func(), err error) {
	k.mu.Lock()
	s := k.byKey[key]
	if s == nil {
		s = &countedSemaphore{Weighted: semaphore.NewWeighted(k.slots)}
		k.byKey[key] = s
	}
	s.users++
	k.mu.Unlock()
	forget := func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		s.users--
		if s.users == 0 {
			delete(k.byKey, key)
		}
	}
	if err := s.Acquire(ctx, 1); err != nil {
		forget()
		return nil, err
	}
	return func() { s.Release(1); forget() }, nil
}
