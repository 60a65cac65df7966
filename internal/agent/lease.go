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
)

const (
	// releaseTimeout is all that an absent registry can add to the agent's exit.
	releaseTimeout = time.Second
	// askTimeout bounds the agent's reads, which are tried again at the next look.
	askTimeout = 3 * time.Second
	drainRetry = 500 * time.Millisecond
)

// lease is the agent's hold on one boot. Only release and drain wait for the registry.
type lease struct {
	*client.Registration
	client *client.Client
	name   string
	log    *slog.Logger

	mu      sync.Mutex
	spec    engine.Spec
	workers []engine.Worker
	ready   bool
	// withdrawn keeps the lease unready, in place of a drain that did not get through.
	withdrawn bool
	// reportedEnd is set once a final refusal has been logged.
	reportedEnd bool
}

func hold(c *client.Client, log *slog.Logger, name string, body engine.Registration, ready bool) (*lease, error) {
	body.Ready = &ready
	reg, err := c.RegisterInBackground(name, body)
	if err != nil {
		return nil, err
	}
	log = log.With("engine", name, "boot_id", body.BootID)
	log.Info("registering")
	return &lease{Registration: reg, client: c, name: name, log: log, spec: body.Spec, workers: body.Workers, ready: ready}, nil
}

// update publishes what has changed, in the background.
func (l *lease) update(workers []engine.Worker, ready bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.Err(); err != nil {
		if !l.reportedEnd {
			l.log.Error("the registry refuses this boot; the engine runs on, unregistered, until it is restarted", "cause", err)
		}
		l.reportedEnd = true
		return
	}
	now, cancel := context.WithCancel(context.Background())
	cancel() // The client then queues the change and returns.
	ready = ready && !l.withdrawn
	// In this order, no state in between is routable unless the last one is.
	if l.ready && !ready {
		_ = l.SetReady(now, false)
	}
	if !reflect.DeepEqual(workers, l.workers) {
		if err := l.SetWorkers(now, workers); engine.CodeOf(err) == engine.CodeInvalid && l.Err() == nil {
			l.log.Warn("the ranks were refused", "cause", err)
		}
	}
	if !l.ready && ready {
		_ = l.SetReady(now, true)
	}
	l.workers, l.ready = workers, ready
}

// drain tries until the boot is drained or ctx ends.
func (l *lease) drain(ctx context.Context, reason string) {
	for first := true; l.Err() == nil; first = false {
		_, err := l.client.Drain(ctx, l.name, engine.DrainRequest{BootID: l.BootID(), Reason: reason})
		if err == nil || ctx.Err() != nil {
			return
		}
		if first {
			l.log.Warn("cannot drain yet; going unready instead", "cause", err)
			l.mu.Lock()
			l.withdrawn = true
			workers := l.workers
			l.mu.Unlock()
			l.update(workers, false)
		}
		if !sleep(ctx, drainRetry) {
			return
		}
	}
}

// release ends the lease as engine.ReasonStopped or engine.ReasonCrashed.
func (l *lease) release(reason string) {
	ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	end := l.Close
	if reason == engine.ReasonCrashed {
		end = l.CloseCrashed
	}
	if err := end(ctx); err != nil && !errors.Is(err, client.ErrClosed) {
		l.log.Warn("the registry was not told that the boot is over; the lease will lapse", "cause", err)
	}
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
