package api

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

var conflictCodes = []engine.Code{engine.CodeRankConflict, engine.CodeSpecConflict, engine.CodeSuperseded}

// detachedContext is the context of a write, which goes on when its caller hangs up: a
// dying process may not wait to hear that its release was taken.
func (c *call) detachedContext() context.Context { return context.WithoutCancel(c.ctx) }

func (s *Server) register(c *call) error {
	reg, err := engine.ParseRegistration(c.body, s.opts.Limits)
	if err == nil && !fromLoopback(c.Request()) {
		err = reg.CheckRemote()
	}
	if err != nil {
		return err
	}
	if reg.AgeMS > 0 {
		reg.AgeMS += time.Since(c.began).Milliseconds()
	}
	// Not detached: a caller that gave up will retry, and a queue of abandoned registrations would delay it.
	e, ttl, err := s.registry.Register(c.ctx, c.namespace, c.name, reg, c.caller())
	if code := engine.CodeOf(err); slices.Contains(conflictCodes, code) {
		s.metrics.conflicts.WithLabelValues(string(code)).Inc()
		s.refusals.Warn().Str("namespace", c.namespace).Str("engine", c.name).Err(err).Msg("a registration was refused")
	}
	if err != nil {
		return err
	}
	if brief, cut := truncate(e, len(reg.Workers)); cut {
		return s.reply(c, engine.Registered{Engine: brief, TTLSeconds: ttl, Truncated: true})
	}
	return s.send(c, engineField, e.Encode(registry.Full), []byte(`,"ttl_seconds":`+strconv.Itoa(ttl)+"}\n"))
}

// truncate shortens the lists in a summary for a process that sent the given number
// of workers. In full, the replies to the n processes of an engine would take n² bytes.
func truncate(e registry.Engine, sent int) (s engine.Summary, cut bool) {
	const beyondOwn = 64
	s, most := *e.Summary(), sent+beyondOwn
	cut = e.Truncated() || len(s.Replicas) > most || len(s.Hosts) > most || len(s.Nodes) > most
	s.Replicas, s.Hosts = s.Replicas[:min(len(s.Replicas), most)], s.Hosts[:min(len(s.Hosts), most)]
	s.Nodes = s.Nodes[:min(len(s.Nodes), most)]
	return s, cut
}

func (s *Server) renew(c *call) error {
	lease, err := engine.ParseUUID("the lease", c.Param("lease"))
	if err != nil {
		return err
	}
	renewed, err := s.registry.Renew(c.detachedContext(), c.namespace, lease)
	if err != nil {
		return err
	}
	return s.reply(c, &renewed)
}

func (s *Server) release(c *call) error {
	lease, err := engine.ParseUUID("the lease", c.Param("lease"))
	if err != nil {
		return err
	}
	reason := c.query.enum("reason", engine.ReasonStopped, engine.ReasonCrashed)
	exit := engine.Exit{Reason: reason, Code: c.query.exitCode(), Signal: c.query.text("signal")}
	wholeBoot := c.query.enum("scope", "lease", "boot") == "boot"
	if c.query.err != nil {
		return c.query.err
	}
	switch {
	case wholeBoot || reason == engine.ReasonCrashed:
		err = s.registry.EndBoot(c.detachedContext(), c.namespace, lease, exit)
	case exit.Code != nil || exit.Signal != "":
		err = engine.Errorf(engine.CodeInvalid, "exit_code and signal describe the end of a boot: add scope=boot, or leave them out")
	default:
		err = s.registry.Release(c.detachedContext(), c.namespace, lease)
	}
	if err != nil {
		return err
	}
	return c.NoContent(http.StatusNoContent)
}

func (s *Server) drain(c *call) error { return s.setDrain(c, "drain", s.registry.Drain) }

func (s *Server) undrain(c *call) error { return s.setDrain(c, "undrain", s.registry.Undrain) }

func (s *Server) setDrain(
	c *call, operation string, apply func(context.Context, string, string, engine.DrainRequest, registry.Caller) (registry.Engine, error),
) error {
	var body struct {
		engine.DrainRequest
		BootID *string `json:"boot_id"`
	}
	if err := s.decodeBody(c, &body, true); err != nil {
		return err
	}
	req := body.DrainRequest
	if body.BootID != nil {
		req.BootID = *body.BootID
		if req.BootID == "" {
			return errEmptyBootID()
		}
	}
	if err := req.Normalize(); err != nil {
		return err
	}
	e, err := apply(c.detachedContext(), c.namespace, c.name, req, c.caller())
	s.audit(c, err).Str("engine", c.name).Str("boot_id", req.BootID).Str("reason", req.Reason).Bool("sticky", req.Sticky).Msg(operation)
	if err != nil {
		return err
	}
	return s.send(c, e.Encode(registry.Full), newline)
}

func (s *Server) evict(c *call) error {
	req := engine.EvictRequest{BootID: c.query.bootID(), Reason: c.query.text("reason")}
	if req.BootID == "" && c.query.values.Has("boot_id") {
		return errEmptyBootID()
	}
	if c.query.err != nil {
		return c.query.err
	}
	if err := req.Normalize(); err != nil {
		return err
	}
	err := s.registry.Evict(c.detachedContext(), c.namespace, c.name, req, c.caller())
	s.audit(c, err).Str("engine", c.name).Str("boot_id", req.BootID).Str("reason", req.Reason).Msg("evict")
	if err != nil {
		return err
	}
	return c.NoContent(http.StatusNoContent)
}

// errEmptyBootID is for what is likely an unset shell variable, and would hit
// whichever boot is current.
func errEmptyBootID() error {
	return engine.Errorf(engine.CodeInvalid, `boot_id is "": want a UUID, or no boot_id at all for the current boot`)
}

// audit starts the log line of an operator's write.
func (s *Server) audit(c *call, err error) *zerolog.Event {
	return s.opts.Log.Info().Str("namespace", c.namespace).
		Str("token", c.caller().Name).Str("client", c.Request().RemoteAddr).Str("outcome", string(cmp.Or(engine.CodeOf(err), "ok")))
}
