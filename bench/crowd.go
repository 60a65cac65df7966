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

// crowd stands in for the processes of a fleet. Each is a goroutine with the
// client's timing, but they share connections.
type crowd struct {
	registry *registry
	// There are two pools, so that a renewal never queues here behind a registration.
	registering, renewing chan *line

	stop    context.CancelCauseFunc
	life    context.Context
	running sync.WaitGroup

	// waiting counts the leases that are not held; lost, the renewals that found theirs gone.
	waiting, renewals, lost, shed atomic.Int64

	mu         sync.Mutex
	longestGap time.Duration
}

// line is a pooled connection, with room for a registration.
type line struct {
	*conn
	buffer []byte
}

// newCrowd's context ends, with the cause, when a process gets a wrong answer.
func (b *bench) newCrowd(ctx context.Context, r *registry) *crowd {
	pool := func(n int) chan *line {
		lines := make(chan *line, n)
		for range n {
			lines <- &line{conn: b.connect(r.address)}
		}
		return lines
	}
	c := &crowd{registry: r, registering: pool((b.pool + 1) / 2), renewing: pool(b.pool)}
	c.life, c.stop = context.WithCancelCause(ctx)
	b.atEnd(func() {
		c.stop(nil)
		c.running.Wait()
	})
	return c
}

// start lets every process of so many engines go at once.
func (c *crowd) start(engines int, templates []*template) {
	c.waiting.Add(int64(engines * len(templates)))
	for e := range engines {
		for part, t := range templates {
			c.running.Go(func() { c.stop(c.hold(t, boot{engine: e}, part)) })
		}
	}
}

// hold registers and renews until the crowd stops, and registers again if it must.
func (c *crowd) hold(t *template, b boot, part int) error {
	renewal := request(http.MethodPost, namespacePath+"/leases/"+b.lease(part)+"/renew", c.registry.secret, nil)
	for {
		if err := c.register(t, b); err != nil {
			return fmt.Errorf("registering %s: %w", b.name(), err)
		}
		c.waiting.Add(-1)
		if err := c.renewUntilLost(renewal); err != nil {
			return fmt.Errorf("renewing for %s: %w", b.name(), err)
		}
		c.waiting.Add(1)
		c.lost.Add(1)
	}
}

func (c *crowd) register(t *template, b boot) error {
	return c.persist(c.registering, func(l *line) error {
		l.buffer = t.fill(l.buffer, b)
		body, err := l.ask(l.buffer)
		if got, _ := bootIn(body); err == nil && got != b {
			return fmt.Errorf("wrong answer: %.200s", body)
		}
		return err
	})
}

func (c *crowd) renewUntilLost(renewal []byte) error {
	sent, confirmed := time.Now(), time.Now()
	for lost := false; !lost; {
		if !retry.Sleep(c.life, time.Until(sent.Add(jitter(renewalInterval)))) {
			return c.life.Err()
		}
		sent = time.Now()
		if err := c.persist(c.renewing, func(l *line) error {
			r, err := l.do(renewal)
			if lost = r.status == http.StatusNotFound; err != nil || lost {
				return err
			}
			return r.failure()
		}); err != nil {
			return err
		}
		c.renewals.Add(1)
		c.mu.Lock()
		c.longestGap = max(c.longestGap, time.Since(confirmed))
		c.mu.Unlock()
		confirmed = time.Now()
	}
	return nil
}

// persist tries on a pooled connection, and backs off while the server sheds load.
func (c *crowd) persist(pool chan *line, try func(*line) error) error {
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, renewalInterval) {
		l := <-pool
		err := c.life.Err()
		if err == nil {
			err = try(l)
		}
		if pool <- l; !errors.Is(err, errShed) {
			return err
		}
		c.shed.Add(1)
		retry.Sleep(c.life, jitter(pause))
	}
}

func jitter(d time.Duration) time.Duration { return d - rand.N(d/4) }

// expiries are all false, since no process has stopped renewing.
func (c *crowd) expiries() (float64, error) {
	n, err := c.registry.counter("kvregistry_lease_expiries_total", "")
	return max(n, float64(c.lost.Load())), err
}

// hasExpired asks the server only until a process has found out for itself.
func (c *crowd) hasExpired() bool {
	if c.lost.Load() > 0 {
		return true
	}
	n, _ := c.expiries()
	return n > 0
}

func (c *crowd) gap() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.longestGap
}
