package agent

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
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

// lease is the agent's registration in one boot. Only release and drain wait for the registry.
type lease struct {
	reg       *client.Registration
	client    *client.Client
	name      string
	log       *slog.Logger
	reporting sync.WaitGroup

	mu      sync.Mutex
	spec    engine.Spec
	workers []engine.Worker
	ready   bool
	// drainFailed keeps the lease unready, so that routers skip the engine all the same.
	drainFailed bool
}

func newLease(c *client.Client, log *slog.Logger, name string, body engine.Registration, ready bool) (*lease, error) {
	body.Ready = &ready
	reg, err := c.RegisterInBackground(name, body)
	if err != nil {
		return nil, err
	}
	l := &lease{
		reg: reg, client: c, name: name, log: log.With("engine", name, "boot_id", body.BootID),
		spec: body.Spec, workers: body.Workers, ready: ready,
	}
	l.reporting.Go(l.report)
	return l, nil
}

// report logs the first acknowledgement and a final refusal. The client logs the retries.
func (l *lease) report() {
	if l.reg.Wait(context.Background()) == nil {
		l.log.Info("registered")
	}
	<-l.reg.Done()
	if !errors.Is(l.reg.Err(), client.ErrClosed) {
		l.log.Error("the registry refuses this boot; the engine runs on, unregistered, until it is restarted", "error", l.reg.Err())
	}
}

// update publishes what has changed, in the background.
func (l *lease) update(workers []engine.Worker, ready bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now, cancel := context.WithCancel(context.Background())
	cancel() // The client then queues the change and returns.
	ready = ready && !l.drainFailed
	// Unready goes before the workers and ready after them, so that a half-applied change is never routed to.
	if l.ready && !ready {
		_ = l.reg.SetReady(now, false)
	}
	if !reflect.DeepEqual(workers, l.workers) {
		if err := l.reg.SetWorkers(now, workers); engine.CodeOf(err) == engine.CodeInvalid && l.reg.Err() == nil {
			l.log.Warn("the ranks were refused", "error", err)
		}
	}
	if !l.ready && ready {
		_ = l.reg.SetReady(now, true)
	}
	l.workers, l.ready = workers, ready
}

// drain tries until the boot is drained or ctx ends.
func (l *lease) drain(ctx context.Context, reason string) {
	for first := true; l.reg.Err() == nil; first = false {
		_, err := l.client.Drain(ctx, l.name, engine.DrainRequest{BootID: l.reg.BootID(), Reason: reason})
		if err == nil || ctx.Err() != nil {
			return
		}
		if first {
			l.log.Warn("cannot drain yet; going unready instead", "error", err)
			l.mu.Lock()
			l.drainFailed = true
			workers := l.workers
			l.mu.Unlock()
			l.update(workers, false)
		}
		if !retry.Sleep(ctx, drainRetry) {
			return
		}
	}
}

// release ends the lease as engine.ReasonStopped or engine.ReasonCrashed.
func (l *lease) release(reason string) {
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	end := l.reg.Close
	if reason == engine.ReasonCrashed {
		end = l.reg.CloseCrashed
	}
	if err := end(ctx); err != nil {
		l.log.Warn("the registry was not told that the boot is over; the lease will lapse", "error", err)
	}
	l.reporting.Wait()
}

// abandon stops renewing, and lets the lease lapse.
func (l *lease) abandon() {
	l.reg.Abandon()
	l.reporting.Wait()
}
