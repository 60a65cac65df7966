package agent

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// deepEvery is how many probes go by between two that reach past the API server.
const deepEvery = 5

// round says what one round of probes is to ask. It runs beside the sync loop, and so has its own copy of what it needs.
type round struct {
	boot    *boot
	bootID  string
	learned learned
	fixed   *draft
	weights *loadedWeights
	plugin  *socket.Engine
	// portOwner is set until the endpoint is known to be our engine's.
	portOwner *portOwner
	// load, if set, is asked for the work at its endpoint and at otherEndpoints.
	load           *stock.Monitor
	otherEndpoints []string
	// searches says that it is time to look for registrations that the engine has made itself.
	searches bool
}

// observation is what one round has found.
type observation struct {
	round   *round
	at      time.Time
	health  stock.Health
	learned learned
	// port is the named bootstrap server's, or else the health URL's.
	port probe.Port
	// restarted means that a rank that was there has moved or gone, and switched that the engine has taken another role.
	restarted, switched bool

	load       stock.Load
	loadErr    error
	portErr    error
	givenID    string
	givenIDErr error
	found      []engine.Summary
	searchErr  error
}

// observe uses only the round, the monitor and the server's Config.
func (s *server) observe(ctx context.Context, r *round) *observation {
	seen := &observation{round: r, at: time.Now(), learned: r.learned}
	// The id is read first, so that an old boot's ranks never get a new boot's id.
	seen.givenID, seen.givenIDErr = s.givenID()
	if r.portOwner != nil {
		seen.portErr = r.portOwner.check(ctx)
	}
	seen.health = s.monitor.Check(ctx)
	seen.port = seen.health.Port
	switch {
	case seen.portErr != nil:
	case r.plugin == nil:
		s.learn(ctx, r, seen)
	case seen.health.Err == nil && s.awaitsEventSources(&seen.learned):
		s.ask(ctx, &seen.learned)
	}
	if r.load != nil {
		seen.load, seen.loadErr = r.load.Load(ctx, r.otherEndpoints...)
	}
	if r.searches {
		seen.found, seen.searchErr = s.search(ctx, r.bootID)
	}
	return seen
}

// changeLog keeps a loop from logging the same error each time round.
type changeLog struct {
	log *slog.Logger
	// last holds the error that was last logged with each message.
	last map[string]string
}

func newChangeLog(log *slog.Logger) *changeLog { return &changeLog{log, map[string]string{}} }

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
