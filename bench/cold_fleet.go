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

const (
	coldReplicas = 3
	// longestColdStart is when the fleet is given up on.
	longestColdStart = 2 * time.Minute
	// retryAfter is what the server asks for with a 429 or a 503.
	retryAfter = time.Second
)

// coldFleet is workers that all start at once, each with one connection and one lease.
// The first half of the engines are prefills. Each decode rank then meets some of them.
type coldFleet struct {
	replicas []*registry
	engines  int
	// waiting counts the workers that have not finished, and lost the renewals that found their lease gone.
	waiting, registered, handshakes, lost atomic.Int64
}

func startColdFleet(ctx context.Context, b *bench) {
	f, store := &coldFleet{engines: 2 * b.scaled(1024, peersInUse)}, b.startEtcd(ctx, oneMember)
	for range coldReplicas {
		f.replicas = append(f.replicas, b.startRegistry(ctx, store))
	}
	ctx, stop := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	b.atEnd(func() { stop(nil); running.Wait() })
	workers := int64(f.engines * engineWorkers)
	f.waiting.Store(workers)
	began := time.Now()
	for half, role := range []engine.Role{engine.Prefill, engine.Decode} {
		templates := shape{role: role, leasePerWorker: true, ttl: engine.DefaultTTL}.templates(b.secret)
		for i := range f.engines / 2 {
			of, peers := boot{engine: half*f.engines/2 + i}, rand.Perm(f.engines / 2)[:half*peersInUse]
			for rank, t := range templates {
				w := &coldWorker{coldFleet: f, ctx: ctx, template: t, boot: of, rank: rank, replica: rand.N(coldReplicas)}
				running.Go(func() { stop(w.live(peers)) })
			}
		}
	}
	title := fmt.Sprintf("A cold fleet of %s workers starts on %d replicas", count(workers), coldReplicas)
	kill := b.killReplica
	if kill {
		title += ", and a replica is killed"
	}
	b.profiled(ctx, "cold fleet", f.replicas[0], func() {
		for f.waiting.Load() > 0 && time.Since(began) < longestColdStart && retry.Sleep(ctx, 20*time.Millisecond) {
			b.progress.at("%s registered, %s handshakes, %s leases lost",
				count(f.registered.Load()), count(f.handshakes.Load()), count(f.lost.Load()))
			if kill && f.registered.Load() >= workers/2 {
				f.replicas[1].kill()
				kill = false
			}
		}
	})
	check(context.Cause(ctx))
	took := time.Since(began)
	expired := max(must(metric(f.replicas[0].address, "kvregistry_lease_expiries_total")), float64(f.lost.Load()))
	got := fmt.Sprintf("%s for %s handshakes, %s false expiries", span(took.Seconds()), count(f.handshakes.Load()), count(expired))
	if left := f.waiting.Load(); left > 0 {
		got += fmt.Sprintf("; %s workers never finished", count(left))
	}
	b.report(row{what: title, got: got})
}

// coldWorker is one process. It does one thing at a time, and renews first when that is due.
type coldWorker struct {
	*coldFleet
	ctx      context.Context
	template *template
	boot     boot
	rank     int

	replica int
	conn    conn
	due     time.Time
}

// live returns nil only when the fleet is over.
func (w *coldWorker) live(peers []int) error {
	defer w.conn.close()
	err := w.register()
	w.registered.Add(1)
	for ; err == nil && len(peers) > 0; err = errors.Join(err, w.renewIfDue()) {
		var met bool
		met, err = w.meet(boot{engine: peers[0]})
		if met {
			peers = peers[1:]
		}
	}
	w.waiting.Add(-1)
	for err == nil && retry.Sleep(w.ctx, time.Until(w.due)) {
		err = w.renewIfDue()
	}
	return err
}

// try asks once. After a failure, a refusal for load or a stale answer it pauses as the clients do, but
// not past its next renewal, which a real process makes beside its other requests.
func (w *coldWorker) try(request []byte) (r reply, answered bool) {
	w.conn.address = w.replicas[w.replica].address
	r, err := w.conn.do(request)
	if err == nil && !r.stale && r.status != http.StatusServiceUnavailable && r.status != http.StatusTooManyRequests {
		return r, true
	}
	w.conn.close()
	w.replica = (w.replica + 1 + rand.N(coldReplicas-1)) % coldReplicas
	pause := jitter(retryAfter)
	if left := time.Until(w.due); left > 0 {
		pause = min(pause, left)
	}
	retry.Sleep(w.ctx, pause)
	return r, false
}

// ask goes from replica to replica until one answers.
func (w *coldWorker) ask(request []byte) (reply, error) {
	for w.ctx.Err() == nil {
		if r, answered := w.try(request); answered {
			return r, nil
		}
	}
	return reply{}, w.ctx.Err()
}

func (w *coldWorker) register() error {
	r, err := w.ask(w.template.fill(nil, w.boot))
	w.due = time.Now().Add(jitter(renewalInterval))
	if got, _ := bootIn(r.body); err == nil && (r.status != http.StatusOK || got != w.boot) {
		return fmt.Errorf("wrong answer to a registration: %d %.200s", r.status, r.body)
	}
	return err
}

func (w *coldWorker) renewIfDue() error {
	if time.Now().Before(w.due) {
		return nil
	}
	w.due = time.Now().Add(jitter(renewalInterval))
	r, err := w.ask(request(http.MethodPost, namespacePath+"/leases/"+w.boot.lease(w.rank)+"/renew", w.replicas[0].secret, nil))
	switch {
	case err != nil:
		return err
	case r.status == http.StatusNotFound:
		w.lost.Add(1)
		return w.register()
	default:
		return r.failure()
	}
}

// meet waits for a prefill until the next renewal is due, and reports whether it got a fresh answer.
func (w *coldWorker) meet(prefill boot) (met bool, err error) {
	wait := max(time.Until(w.due), 0).Round(time.Millisecond)
	path := fmt.Sprintf("/handshake?producer=%s&consumer=%s&tp=%d&lean=true&wait=%v", prefill.name(), w.boot.name(), w.rank, wait)
	r, answered := w.try(w.replicas[0].get(path))
	if !answered || r.status == http.StatusNotFound || r.status == http.StatusConflict || r.status == http.StatusGone {
		return false, w.ctx.Err()
	}
	w.handshakes.Add(1)
	return true, errors.Join(r.failure(), checkHandshake(r.body, prefill, 1))
}
