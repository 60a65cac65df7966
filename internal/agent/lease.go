package agent

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// releaseTimeout is all that an absent registry can add to the agent's exit.
	releaseTimeout = time.Second
	// readTimeout bounds the agent's reads, which are tried again at the next probe.
	readTimeout = 3 * time.Second
	drainRetry  = 500 * time.Millisecond
)

// leaseID is what stays the same in all that a lease publishes.
type leaseID struct {
	name, bootID, secret string
	generation           int64
}

// lease is the agent's registration under one name. Only end and drain wait for the registry.
type lease struct {
	leaseID
	client *client.Client
	log    *slog.Logger
	// ended is called when the registry has refused the lease for good.
	ended     func()
	reporting sync.WaitGroup

	reg  *client.Registration
	sent engine.Registration
	// conflict is the registry's refusal of our spec, where another process had fixed its own first.
	conflict error
}

func (a *agent) newLease(id leaseID, body engine.Registration) (*lease, error) {
	l := &lease{leaseID: id, client: a.client, log: a.Log.With("engine", id.name, "boot_id", id.bootID), ended: a.wake}
	return l, l.register(l.declare(body))
}

func (l *lease) register(body engine.Registration) error {
	first := body
	// The time in ms is above any seq that was sent with this lease before.
	first.Generation, first.Seq = l.generation, time.Now().UnixMilli()
	reg, err := l.client.RegisterInBackground(l.name, first)
	if err != nil {
		return err
	}
	l.reg, l.sent = reg, body
	l.reporting.Go(func() { l.report(reg) })
	return nil
}

// report logs the first acknowledgement and a final refusal. The client logs the retries.
func (l *lease) report(reg *client.Registration) {
	if reg.Wait(context.Background()) == nil {
		l.log.Info("registered")
	}
	<-reg.Done()
	defer l.ended()
	switch err := reg.Err(); {
	case engine.CodeOf(err) == engine.CodeSpecConflict:
		l.log.Warn("another process of this boot has registered another spec, which stands", "error", err)
	case !errors.Is(err, client.ErrClosed):
		l.log.Error("the registry refuses this boot; while the engine runs on, unregistered, it gets no traffic", "error", err)
	}
}

// declare turns what was observed into what this lease may say.
func (l *lease) declare(body engine.Registration) engine.Registration {
	body.BootID, body.Lease = l.bootID, l.secret
	if l.conflict != nil {
		body.Provisional, body.Workers = true, nil
	}
	body.Warnings = slices.Clone(body.Warnings[:min(len(body.Warnings), engine.MaxWarnings)])
	for i, text := range body.Warnings {
		body.Warnings[i] = strings.ToValidUTF8(text[:min(len(text), engine.MaxReason)], "")
	}
	return body
}

// update publishes what has changed, in the background.
func (l *lease) update(body engine.Registration) {
	if err := l.reg.Err(); engine.CodeOf(err) == engine.CodeSpecConflict {
		// The lease is still needed, for the health, the drain and the exit.
		l.conflict = err
		_ = l.register(l.declare(body)) // The same body was valid when it was not provisional.
		return
	}
	body = l.declare(body)
	if reflect.DeepEqual(body, l.sent) {
		return
	}
	now, cancel := context.WithCancel(context.Background())
	cancel() // The client then queues the change and returns.
	if err := l.reg.Update(now, body); engine.CodeOf(err) == engine.CodeInvalid && l.reg.Err() == nil {
		l.log.Warn("an update was refused", "error", err)
	}
	l.sent = body
}

// drainingSince is zero unless the engine was drained or cordoned at the last renewal.
func (l *lease) drainingSince() time.Time { return l.reg.Status().DrainingSince }

// drain returns a task that tries until the boot is drained or ctx ends. It first gives the
// last update time to arrive, so that no undrain can fall between the drain and that update.
func (l *lease) drain(ctx context.Context) func() {
	reg := l.reg
	return func() {
		briefly, cancel := context.WithTimeout(ctx, releaseTimeout)
		defer cancel()
		_ = reg.Wait(briefly)
		for first := true; reg.Err() == nil; first = false {
			_, err := l.client.Drain(ctx, l.name, engine.DrainRequest{BootID: l.bootID, Reason: shuttingDown})
			if err == nil || ctx.Err() != nil {
				return
			}
			if first {
				l.log.Warn("cannot drain yet; the engine is only unready", "error", err)
			}
			if !retry.Sleep(ctx, drainRetry) {
				return
			}
		}
	}
}

// end ends the whole boot. An exit that looks like a crash is a stop if ifDrained
// is set and an operator had drained the engine.
func (l *lease) end(exit engine.Exit, ifDrained bool) engine.Exit {
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	if ifDrained && l.isDrained(ctx) {
		exit.Reason = engine.ReasonStopped
	}
	if err := l.reg.CloseBoot(ctx, exit); err != nil {
		l.log.Warn("the registry was not told that the boot is over; the lease will lapse", "error", err)
	}
	l.reporting.Wait()
	return exit
}

// isDrained asks the registry, as the last renewal may be seconds old.
func (l *lease) isDrained(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout/2)
	defer cancel()
	e, _, err := l.client.Cached().Get(ctx, l.name)
	return err == nil && !e.DrainingSince().IsZero()
}

// abandon stops renewing, and lets the lease lapse.
func (l *lease) abandon() {
	l.reg.Abandon()
	l.reporting.Wait()
}
