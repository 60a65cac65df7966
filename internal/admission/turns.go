package admission

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// Turns lets a number of callers through at a time for each key, in order of arrival.
type Turns[K comparable] struct {
	width int64

	mu    sync.Mutex
	lines map[K]*line
}

type line struct {
	turns *semaphore.Weighted
	users int
}

// NewTurns returns turns for width callers at a time.
func NewTurns[K comparable](width int) *Turns[K] {
	return &Turns[K]{width: int64(width), lines: map[K]*line{}}
}

// Enter waits for a turn. Its only error is that of ctx.
func (t *Turns[K]) Enter(ctx context.Context, key K) (leave func(), err error) {
	t.mu.Lock()
	l := t.lines[key]
	if l == nil {
		l = &line{turns: semaphore.NewWeighted(t.width)}
		t.lines[key] = l
	}
	l.users++
	t.mu.Unlock()
	forget := func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		l.users--
		if l.users == 0 {
			delete(t.lines, key)
		}
	}
	if err := l.turns.Acquire(ctx, 1); err != nil {
		forget()
		return nil, err
	}
	return func() { l.turns.Release(1); forget() }, nil
}
