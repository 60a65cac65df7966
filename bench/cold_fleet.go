package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// longestColdStart is when a fleet is given up on.
	longestColdStart = 3 * time.Minute
	// askAgain is the pause before a member asks again for the prefills that were not there.
	askAgain = time.Second
)

// member is one process of a cold fleet, on a connection of its own. It may return a laterError.
type member interface {
	register(ctx context.Context) error
	renew(ctx context.Context) (held bool, err error)
	// meet fetches some of the prefills, and returns the others. It may wait for one until the given time.
	meet(ctx context.Context, prefills []int, until time.Time) (left []int, err error)
	close()
}

// laterError asks for a pause.
type laterError time.Duration

func (laterError) Error() string { return errShed.Error() }

// coldFleet is processes that all start at once, each with one lease. The first
// half of the engines are prefills. Each process of a decoder then meets some of them.
type coldFleet struct {
	*bench
	ctx     context.Context
	began   time.Time
	members []*coldMember
	// waiting counts the members that have not finished, and lost the renewals that found their lease gone.
	waiting, registered, lost atomic.Int64
}

// startColdFleet ends with the measure. join returns one of an engine's processes.
func (b *bench) startColdFleet(ctx context.Context, engines, processes int, join func(of boot, decodes bool, part int) member) *coldFleet {
	ctx, stop := context.WithCancelCause(ctx)
	f := &coldFleet{bench: b, ctx: ctx}
	var running sync.WaitGroup
	b.atEnd(func() { stop(nil); running.Wait() })
	for i := range engines {
		var prefills []int
		if i >= engines/2 {
			prefills = rand.Perm(engines / 2)[:peersInUse]
		}
		for part := range processes {
			f.members = append(f.members, &coldMember{member: join(boot{engine: i}, prefills != nil, part), fleet: f, prefills: prefills})
		}
	}
	f.waiting.Store(int64(len(f.members)))
	f.began = time.Now()
	for _, m := range f.members {
		running.Go(func() { stop(m.live(ctx)) })
	}
	return f
}

// runUntil returns once the fleet has finished or is given up on, or enough says so.
func (f *coldFleet) runUntil(enough func() bool) {
	for f.waiting.Load() > 0 && time.Since(f.began) < longestColdStart && !enough() && retry.Sleep(f.ctx, 20*time.Millisecond) {
		f.progress.at("%s registered, %s to finish, %s leases lost", count(f.registered.Load()), count(f.waiting.Load()), count(f.lost.Load()))
	}
	check(context.Cause(f.ctx))
}

// finish returns the seconds since the start, and says so in words.
func (f *coldFleet) finish() (seconds float64, text string) {
	f.runUntil(func() bool { return false })
	seconds = time.Since(f.began).Seconds()
	if left := f.waiting.Load(); left > 0 {
		return seconds, count(left) + " had not finished after " + span(seconds)
	}
	return seconds, span(seconds)
}

// renewedSince reports whether every member that has registered has had an answer about its lease since the given time.
func (f *coldFleet) renewedSince(t time.Time) bool {
	for _, m := range f.members {
		if last := m.renewed.Load(); last != 0 && last < t.UnixNano() {
			return false
		}
	}
	return true
}

// coldMember does one thing at a time, with the clients' timing, and renews first when that is due.
type coldMember struct {
	member
	fleet    *coldFleet
	prefills []int

	held, finished bool
	// due is the time of the next renewal, and notBefore that of any other request.
	due, notBefore time.Time
	renewed        atomic.Int64
}

// live returns nil only when the fleet is over.
func (m *coldMember) live(ctx context.Context) error {
	defer m.close()
	for {
		next, renews := m.notBefore, m.held && (m.finished || !m.due.After(m.notBefore) || m.due.Before(time.Now()))
		if renews {
			next = m.due
		}
		if !retry.Sleep(ctx, time.Until(next)) || ctx.Err() != nil {
			return nil
		}
		err := m.step(ctx, renews)
		if pause, later := errors.AsType[laterError](err); later && !renews {
			m.notBefore = time.Now().Add(time.Duration(pause))
		} else if !later && err != nil && ctx.Err() == nil {
			return err
		}
		if !m.finished && m.held && len(m.prefills) == 0 {
			m.finished = true
			m.fleet.waiting.Add(-1)
		}
	}
}

func (m *coldMember) step(ctx context.Context, renews bool) (err error) {
	sent := time.Now()
	switch {
	case renews:
		m.due = sent.Add(jitter(renewalInterval))
		held, err := m.renew(ctx)
		if err != nil {
			return err
		}
		m.held = held
		m.renewed.Store(sent.UnixNano())
		if !held {
			m.fleet.registered.Add(-1)
			m.fleet.lost.Add(1)
		}
	case m.held:
		m.prefills, err = m.meet(ctx, m.prefills, m.due)
	default:
		err = m.register(ctx)
		if err == nil {
			m.held, m.due = true, time.Now().Add(jitter(renewalInterval))
			m.renewed.Store(sent.UnixNano())
			m.fleet.registered.Add(1)
		}
	}
	return err
}
