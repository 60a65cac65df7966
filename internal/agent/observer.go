package agent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/monitor"
)

const (
	// probeTimeout is long, as SGLang's /health generates a token.
	probeTimeout = 10 * time.Second
	// deepEvery is how many probes go by between two that reach past the API server.
	deepEvery = 5
)

// newProbeClient uses no proxy, and a new connection each time, so that a closed
// port is seen as one.
func newProbeClient() *http.Client {
	return &http.Client{Timeout: probeTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
}

// observation is what the agent knows of the engine after one round of probes. Its body
// has all that a lease declares, and its port is the health URL's where there is no mirror.
type observation struct {
	description
	ready bool
}

// observer probes the engine's health, and then its spec and ranks.
type observer struct {
	config    *Config
	log       *changeLog
	monitor   *monitor.Monitor
	describer *describer
	everReady bool
}

// newObserver returns an observer, whose monitor must be closed.
func newObserver(c *Config) *observer {
	o := &observer{config: c, log: &changeLog{log: c.Log, last: map[string]string{}}, monitor: monitor.New(monitor.Options{
		Client: newProbeClient(), Endpoint: c.Spec.Endpoint, HealthURL: c.HealthURL, APIKey: c.APIKey, DeepInterval: deepEvery * c.Interval,
	})}
	o.newBoot()
	return o
}

// newBoot forgets what held only for the last boot.
func (o *observer) newBoot() { o.describer, o.everReady = newDescriber(o.config, o.log), false }

// starting is what can be said before the first probe, which may take seconds.
func (o *observer) starting() observation {
	return o.combine(description{body: o.describer.known()}, monitor.Health{})
}

func (o *observer) observe(ctx context.Context) observation {
	health := o.monitor.Check(ctx)
	found := o.describer.describe(ctx, health.Err == nil)
	if ctx.Err() != nil {
		return observation{}
	}
	if health.Ready {
		health.Err, o.everReady = nil, true
	}
	o.log.change("the engine is not ready", "the engine is ready", health.Err)
	return o.combine(found, health)
}

func (o *observer) combine(found description, health monitor.Health) observation {
	if !found.mirrored {
		found.port = health.Port
	}
	body := &found.body
	body.TTLSeconds, body.Ready, body.WatchesWork = o.config.TTLSeconds, &health.Ready, o.monitor.KnowsWork()
	body.UnreadyReason = health.Reason
	if !o.everReady {
		body.UnreadyReason = cmp.Or(health.Reason, engine.ReasonStarting)
	}
	return observation{description: found, ready: health.Ready}
}

// changeLog keeps a loop from logging the same error each time round.
type changeLog struct {
	log *slog.Logger
	// last holds the error that was last logged with each message.
	last map[string]string
}

// change logs bad when err is a new error, and good when the error has gone.
func (c *changeLog) change(bad, good string, err error) {
	text := fmt.Sprint(err)
	switch was := c.last[bad]; {
	case was == text:
	case err != nil:
		c.log.Warn(bad, "error", err)
	case good != "":
		c.log.Info(good)
	}
	c.last[bad] = text
}
