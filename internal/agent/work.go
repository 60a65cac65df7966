package agent

import (
	"context"
	"errors"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/monitor"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// shuttingDown is the reason of the agent's own drain.
	shuttingDown = "shutting down"
	// idleProbes is how many probes in a row must find no work. One could fall between
	// a request's arrival and the engine's count of it, or before a reply's last bytes.
	idleProbes = 2
)

// workWatch tells when a draining engine has no work left. It asks the engine nothing at other times.
type workWatch struct {
	config  *Config
	monitor *monitor.Monitor
	// drains has when each drain was first seen here, by the registry's time of it.
	drains map[int64]time.Time
	idle   int
	// unknown is set if the engine has turned out not to tell its load.
	unknown bool
}

// check probes the engine once, and reports whether it has been idle for long enough.
func (w *workWatch) check(ctx context.Context, otherEndpoints []string) (idle bool, err error) {
	busy, err := w.monitor.Busy(ctx, otherEndpoints...)
	w.idle, w.unknown = w.idle+1, errors.Is(err, monitor.ErrWorkUnknown)
	if busy || err != nil {
		w.idle = 0
	}
	return w.idle >= idleProbes, err
}

// publish gives each lease the body, and adds whether the engine has finished its work for that lease's drain.
func (w *workWatch) publish(ctx context.Context, leases []*lease, body engine.Registration, otherEndpoints []string) {
	since, drains := make([]time.Time, len(leases)), map[int64]time.Time{}
	for i, l := range leases {
		since[i] = l.drainingSince()
		if key := since[i].UnixMilli(); !since[i].IsZero() {
			drains[key] = time.Now()
			if seen, ok := w.drains[key]; ok {
				drains[key] = seen
			}
		}
	}
	w.drains = drains
	idle := false
	if len(drains) > 0 && body.WatchesWork {
		idle, _ = w.check(ctx, otherEndpoints)
	} else {
		w.idle = 0
	}
	body.WatchesWork = body.WatchesWork && !w.unknown
	for i, l := range leases {
		body.IdleForDrain = time.Time{}
		// Routers get the drain delay to hear of the drain.
		if seen, ok := drains[since[i].UnixMilli()]; ok && idle && time.Since(seen) >= w.config.DrainDelay {
			body.IdleForDrain = since[i]
		}
		l.update(body)
	}
}

// awaitIdle returns after the drain delay, once the engine has no work left or the drain timeout is over.
func awaitIdle(ctx context.Context, c *Config, m *monitor.Monitor, otherEndpoints []string) {
	ctx, cancel := context.WithTimeout(ctx, max(c.DrainDelay, c.DrainTimeout))
	defer cancel()
	w := workWatch{config: c, monitor: m}
	for wait := c.DrainDelay; retry.Sleep(ctx, wait); wait = min(c.Interval, drainRetry) {
		idle, err := w.check(ctx, otherEndpoints)
		if w.unknown {
			c.Log.Info("the drain delay is over", "note", err)
			return
		}
		if idle {
			c.Log.Info("the engine has no work left")
			return
		}
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) && c.DrainTimeout > c.DrainDelay {
		c.Log.Warn("the engine may still have work, but --drain-timeout is over")
	}
}
