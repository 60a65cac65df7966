package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// renewalInterval is the clients' own, at the default TTL.
const renewalInterval = min(engine.DefaultTTL*time.Second/3, 3*time.Second)

// simulatedFleet stands in for the processes of a fleet. Each is a goroutine with the
// client's timing, but they share connections.
type simulatedFleet struct {
	registry *registry
	// There are two pools, so that a renewal never queues here behind a registration.
	registering, renewing chan *pooledConn

	stop    context.CancelCauseFunc
	ctx     context.Context
	running sync.WaitGroup

	// waiting counts the leases that are not held; lost, the renewals that found theirs gone.
	waiting, renewals, lost atomic.Int64
}

// pooledConn is a pooled connection, with room for a registration.
type pooledConn struct {
	*conn
	buffer []byte
}

// newSimulatedFleet's context ends, with the cause, when a process gets a wrong answer.
func (b *bench) newSimulatedFleet(ctx context.Context, r *registry) *simulatedFleet {
	pool := func(n int) chan *pooledConn {
		conns := make(chan *pooledConn, n)
		for range n {
			conns <- &pooledConn{conn: b.connect(r.address)}
		}
		return conns
	}
	s := &simulatedFleet{registry: r, registering: pool((b.pool + 1) / 2), renewing: pool(b.pool)}
	s.ctx, s.stop = context.WithCancelCause(ctx)
	b.atEnd(func() {
		s.stop(nil)
		s.running.Wait()
	})
	return s
}

// start lets every process of so many engines go at once.
func (s *simulatedFleet) start(engines int, templates []*template) {
	s.waiting.Add(int64(engines * len(templates)))
	for e := range engines {
		for part, t := range templates {
			s.running.Go(func() { s.stop(s.hold(t, boot{engine: e}, part)) })
		}
	}
}

// hold registers and renews until the fleet stops, and registers again if it must.
func (s *simulatedFleet) hold(t *template, b boot, part int) error {
	renewal := request(http.MethodPost, namespacePath+"/leases/"+b.lease(part)+"/renew", s.registry.secret, nil)
	for {
		if err := s.register(t, b); err != nil {
			return fmt.Errorf("registering %s: %w", b.name(), err)
		}
		s.waiting.Add(-1)
		if err := s.renewUntilLost(renewal); err != nil {
			return fmt.Errorf("renewing for %s: %w", b.name(), err)
		}
		s.waiting.Add(1)
		s.lost.Add(1)
	}
}

func (s *simulatedFleet) register(t *template, b boot) error {
	return s.tryUntilServed(s.registering, func(l *pooledConn) error {
		l.buffer = t.fill(l.buffer, b)
		body, err := l.ask(l.buffer)
		if got, _ := bootIn(body); err == nil && got != b {
			return fmt.Errorf("wrong answer: %.200s", body)
		}
		return err
	})
}

func (s *simulatedFleet) renewUntilLost(renewal []byte) error {
	sent := time.Now()
	for lost := false; !lost; {
		if !retry.Sleep(s.ctx, time.Until(sent.Add(jitter(renewalInterval)))) {
			return s.ctx.Err()
		}
		sent = time.Now()
		if err := s.tryUntilServed(s.renewing, func(l *pooledConn) error {
			r, err := l.do(renewal)
			lost = r.status == http.StatusNotFound
			if err != nil || lost {
				return err
			}
			return r.failure()
		}); err != nil {
			return err
		}
		s.renewals.Add(1)
	}
	return nil
}

// tryUntilServed tries on a pooled connection, and backs off while the server sheds load.
func (s *simulatedFleet) tryUntilServed(pool chan *pooledConn, try func(*pooledConn) error) error {
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, renewalInterval) {
		l := <-pool
		err := s.ctx.Err()
		if err == nil {
			err = try(l)
		}
		pool <- l
		if !errors.Is(err, errShed) {
			return err
		}
		retry.Sleep(s.ctx, jitter(pause))
	}
}

func jitter(d time.Duration) time.Duration { return d - rand.N(d/4) }

// expiries are all false, since no process has stopped renewing.
func (s *simulatedFleet) expiries() (float64, error) {
	n, err := metric(s.registry.address, "kvregistry_lease_expiries_total")
	return max(n, float64(s.lost.Load())), err
}

// hasExpired asks the server only until a process has found out for itself.
func (s *simulatedFleet) hasExpired() bool {
	if s.lost.Load() > 0 {
		return true
	}
	n, _ := s.expiries()
	return n > 0
}
