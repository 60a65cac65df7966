package follow

import (
	"context"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/internal/etcd"
)

const (
	// A read costs as much as ten lookups. So after a round of at least
	// busyRound callers, the next waits up to gatherTime for as many more.
	busyRound  = 4
	gatherTime = time.Millisecond
)

// Barrier makes the view current with one linearizable read, shared by all
// the callers that arrived before it was sent.
type Barrier struct {
	timeouts etcd.Timeouts
	catchUp  func(context.Context) error
	kick     chan struct{}
	stopped  chan struct{}

	mu   sync.Mutex
	next *round
}

// round is one read, and its callers.
type round struct {
	done chan struct{}
	err  error
	// late is closed a Round timeout after the first caller came, which may be
	// long before the read is sent.
	late  chan struct{}
	timer *time.Timer
	// gathered is closed when size reaches want. The barrier's lock guards the three.
	size, want int
	gathered   chan struct{}
}

// NewBarrier returns a barrier that calls catchUp once a round, while it runs.
func NewBarrier(catchUp func(context.Context) error, timeouts etcd.Timeouts) *Barrier {
	return &Barrier{timeouts: timeouts, catchUp: catchUp, kick: make(chan struct{}, 1), stopped: make(chan struct{})}
}

// Sync returns once the view has every write acknowledged before the call, or
// with an error once a round has failed and the Stale timeout is over.
func (b *Barrier) Sync(ctx context.Context) error {
	for began := time.Now(); ; {
		round := b.join()
		select {
		case <-round.done:
			if round.err == nil || time.Since(began) >= b.timeouts.Stale {
				return round.err
			}
		case <-ctx.Done():
			return ctx.Err()
		case <-b.stopped:
			return context.Canceled
		}
	}
}

// SyncPromptly is Sync for a read, which is better stale than slow. It reports
// whether the view became current within the Round timeout.
func (b *Barrier) SyncPromptly() bool {
	round := b.join()
	select {
	case <-round.done:
		return round.err == nil
	case <-round.late:
		return false
	}
}

// Run serves the rounds, one at a time, until ctx ends.
func (b *Barrier) Run(ctx context.Context) {
	defer close(b.stopped)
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
		round.err = b.catchUp(ctx)
		round.timer.Stop()
		want = 0
		if round.size >= busyRound {
			want, until = round.size+b.waiting(), time.Now().Add(gatherTime)
		}
		close(round.done)
	}
}

func (b *Barrier) join() *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		late := make(chan struct{})
		b.next = &round{done: make(chan struct{}), late: late, timer: time.AfterFunc(b.timeouts.Round, func() { close(late) })}
		b.kick <- struct{}{}
	}
	b.next.size++
	if b.next.size == b.next.want {
		close(b.next.gathered)
	}
	return b.next
}

func (b *Barrier) waiting() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		return 0
	}
	return b.next.size
}

// take closes the waiting round to newcomers, once it has the wanted size or the timeout has passed.
func (b *Barrier) take(want int, timeout time.Duration) *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	round := b.next
	if round.size < want && timeout > 0 {
		round.want, round.gathered = want, make(chan struct{})
		b.mu.Unlock()
		select {
		case <-round.gathered:
		case <-time.After(timeout):
		}
		b.mu.Lock()
	}
	b.next = nil
	return round
}
