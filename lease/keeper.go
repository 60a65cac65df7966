package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// tick is how often the keeper looks for stalled streams and overdue renewals.
	tick = 50 * time.Millisecond
	// leastLag is how long a renewal may wait, whatever its TTL, before the keeper is behind.
	leastLag = time.Second
)

var errOverdue = errors.New("etcd has not answered within the lease's TTL")

// keeper renews at etcd the leases that were heard from. A lease has at most one renewal
// under way and one that waits, so neither retries nor latency add to its work.
type keeper struct {
	mu      sync.Mutex
	entries map[ID]*entry
	// active are the entries that have a renewal.
	active map[*entry]struct{}
	// etcd answers a stream in order, and answers for an expired lease only once it has revoked it.
	// So leases that may have expired get streams of their own.
	alive, doubtful lane
	behind          bool
}

type entry struct {
	id  ID
	ttl time.Duration
	// confirmed is until when etcd holds the lease, by its last answer.
	confirmed time.Time
	// owed is until when the lease must live, as every renewal so far came in time.
	owed time.Time
	// heard is the time of the latest renewal.
	heard         time.Time
	current, next *Renewal
}

// Renewal is one renewal at etcd. It is shared by all who asked before it was sent.
type Renewal struct {
	entry *entry
	asked time.Time
	// expiry is the entry's confirmed time when the renewal was queued.
	expiry       time.Time
	sent, queued bool

	done chan struct{}
	ttl  int
	err  error
}

// Wait returns the lease's TTL in seconds, or ErrNotFound. The renewal goes on if ctx ends.
func (r *Renewal) Wait(ctx context.Context) (ttl int, err error) {
	select {
	case <-r.done:
		return r.ttl, r.err
	case <-ctx.Done():
		return 0, fmt.Errorf("renewing a lease: %w", ctx.Err())
	}
}

func (r *Renewal) finished() bool { return r.entry.current != r }

// safeTTL allows for the rates of two clocks.
func safeTTL(ttl time.Duration) time.Duration { return ttl - ttl/20 }

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }

// Hear has a lease renewed, and never waits. safe says that the lease outlasts two of
// its owner's intervals even if this process dies first, so that the owner need not wait.
func (k *keeper) Hear(id ID, ttl int) (_ *Renewal, safe bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now, e := time.Now(), k.entry(id, ttl)
	e.heard, safe = now, e.confirmed.Sub(now) > 2*engine.RenewalInterval(e.ttl)
	if now.Before(e.owed) {
		e.owed = now.Add(safeTTL(e.ttl))
	}
	if e.current != nil && !e.current.sent {
		return e.current, safe
	}
	if e.next == nil {
		e.next = &Renewal{entry: e, asked: now, done: make(chan struct{})}
	}
	r := e.next
	if e.current == nil {
		k.advance(e, now)
	}
	return r, safe
}

// Renew restarts the lease's TTL and returns it, or returns ErrNotFound. ttl is what the caller expects.
func (k *keeper) Renew(ctx context.Context, id ID, ttl int) (int, error) {
	r, _ := k.Hear(id, ttl)
	return r.Wait(ctx)
}

// Owed reports whether a lease should live now. If it has lapsed all the same, its owner is not to blame.
func (k *keeper) Owed(id ID) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[id]
	return e != nil && time.Now().Before(e.owed)
}

// Behind reports whether a renewal has waited for longer than its owner's interval.
func (k *keeper) Behind() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.behind
}

// granted notes a new lease.
func (k *keeper) granted(id ID, ttl int, sent time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.entry(id, ttl).confirm(ttl, sent)
}

// withdraw notes that a lease is meant to end.
func (k *keeper) withdraw(id ID) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e := k.entries[id]; e != nil {
		e.confirmed, e.owed = time.Time{}, time.Time{}
	}
}

func (k *keeper) run(ctx context.Context) {
	for ticks := 0; retry.Sleep(ctx, tick); ticks++ {
		k.mu.Lock()
		now := time.Now()
		k.review(now)
		if ticks%100 == 0 {
			k.sweep(now)
		}
		k.mu.Unlock()
	}
}

// The methods below need k.mu.

func (k *keeper) entry(id ID, ttl int) *entry {
	e := k.entries[id]
	if e == nil {
		e = &entry{id: id, ttl: seconds(ttl)}
		k.entries[id] = e
	}
	return e
}

func (e *entry) confirm(ttl int, sent time.Time) {
	e.ttl = seconds(ttl)
	if until := sent.Add(safeTTL(e.ttl)); until.After(e.confirmed) {
		e.confirmed = until
	}
	if e.confirmed.After(e.owed) {
		e.owed = e.confirmed
	}
}

// advance starts the entry's next renewal, if it has one.
func (k *keeper) advance(e *entry, now time.Time) {
	e.current, e.next = e.next, nil
	if e.current == nil {
		delete(k.active, e)
		return
	}
	k.active[e] = struct{}{}
	k.enqueue(e.current, now)
}

// enqueue also serves a renewal whose stream has stalled or broken.
func (k *keeper) enqueue(r *Renewal, now time.Time) {
	if r.finished() || r.queued {
		return
	}
	r.expiry = r.entry.confirmed
	if now.Before(r.expiry) {
		k.alive.push(r, now)
	} else {
		k.doubtful.push(r, now)
	}
}

// answered takes etcd's answer, which is 0 or less for a lease that it lacks.
func (k *keeper) answered(r *Renewal, ttl int, sent, now time.Time) {
	switch {
	case r.finished():
	case ttl > 0:
		r.entry.confirm(ttl, sent)
		k.finish(r, ttl, nil, now)
	default:
		r.entry.confirmed = time.Time{}
		k.finish(r, 0, ErrNotFound, now)
	}
}

func (k *keeper) finish(r *Renewal, ttl int, err error, now time.Time) {
	r.ttl, r.err = ttl, err
	close(r.done)
	k.advance(r.entry, now)
}

func (k *keeper) review(now time.Time) {
	k.behind = false
	for e := range k.active {
		k.behind = k.behind || now.Sub(e.current.asked) > max(engine.RenewalInterval(e.ttl), leastLag)
		// A renewal would now give a silent owner a second TTL.
		if now.Sub(e.heard) > e.ttl {
			k.finish(e.current, 0, errOverdue, now)
		}
	}
	k.alive.review(now)
	k.doubtful.review(now)
}

func (k *keeper) sweep(now time.Time) {
	for id, e := range k.entries {
		if e.current == nil && now.After(e.owed) {
			delete(k.entries, id)
		}
	}
}
