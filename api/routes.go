package api

import (
	"context"
	"net/http"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// route is one operation, with the least role that may call it and the query
// parameters that it takes.
type route struct {
	method, path string
	operation    string
	role         Role
	params       string
	handle       func(*call) error
}

func (s *Server) routes() []route {
	const (
		ns     = "/v1/namespaces/:ns"
		named  = ns + "/engines/:name"
		read   = "consistency "
		spec   = read + "role model revision label "
		list   = spec + "state boot_id engine_id host address pairs_with"
		lookup = read + "boot_id version wait pp tp pcp "
	)
	return []route{
		{http.MethodPut, named, "register", Worker, "", s.register},
		{http.MethodPost, ns + "/leases/:lease/renew", "renew", Worker, "", s.renew},
		{http.MethodDelete, ns + "/leases/:lease", "release", Worker, "reason scope exit_code signal", s.release},
		{http.MethodPut, named + "/drain", "drain", Worker, "", s.drain},
		{http.MethodDelete, named + "/drain", "undrain", Worker, "", s.undrain},
		{http.MethodDelete, named, "evict", Admin, "boot_id", s.evict},
		{http.MethodPut, ns + "/cordons/:host", "cordon", Admin, "", s.cordon},
		{http.MethodDelete, ns + "/cordons/:host", "uncordon", Admin, "", s.uncordon},

		{http.MethodGet, named + "/workers", "lookup", Worker, lookup + "dp", s.lookup},
		{http.MethodGet, ns + "/handshake", "handshake", Worker, lookup + "producer consumer for producer_dp consumer_dp peer_engine_id", s.handshake},

		{http.MethodGet, ns + "/engines", "list", Router, list, s.list},
		{http.MethodGet, ns + "/targets", "targets", Router, list, s.targets},
		{http.MethodGet, named, "get", Router, read, s.get},
		{http.MethodGet, named + "/ranks", "ranks", Router, read, s.ranks},
		{http.MethodGet, named + "/history", "history", Router, read, s.history},
		{http.MethodGet, ns + "/watch", "watch", Router, spec, s.watch},
		{http.MethodGet, ns + "/pools", "pools", Router, spec, s.pools},
		{http.MethodGet, ns + "/cordons", "cordons", Router, read, s.cordons},
		{http.MethodGet, ns + "/plan", "plan", Router, read + "producer consumer", s.plan},
		{http.MethodPost, ns + "/transfers", "transfer", Router, read, s.transfer},
		{http.MethodGet, "/v1/namespaces", "namespaces", Router, read, s.namespaces},
		{http.MethodGet, "/v1/status", "status", Router, read, s.status},
	}
}

// call is one request to a route.
type call struct {
	echo.Context
	ctx             context.Context
	namespace, name string
	query           query
	// grant is nil on a server without tokens.
	grant *Grant
	// reserved is the memory claimed until the request ends.
	reserved int64
}

func (c *call) caller() registry.Caller {
	if c.grant == nil {
		return registry.Caller{Admin: true}
	}
	return registry.Caller{Name: c.grant.Name, Admin: c.grant.Role == Admin}
}

// serve wraps a route in all that every route does.
func (s *Server) serve(rt route) echo.HandlerFunc {
	observe, params := s.metrics.observer(rt.operation), paramSet(rt.params)
	return func(ec echo.Context) error {
		began := time.Now()
		c := &call{Context: ec, ctx: ec.Request().Context(), namespace: ec.Param("ns"), name: ec.Param("name")}
		defer func() {
			if c.reserved > 0 {
				s.registry.Unreserve(c.reserved)
			}
		}()
		err := s.admit(c, &rt, params)
		if err == nil {
			err = rt.handle(c)
		}
		code := engine.Code("")
		if err != nil {
			code = s.refuse(ec, err)
		}
		observe(code, began)
		// The path is never logged, as it can hold a lease.
		if event := s.opts.Log.Debug(); event.Enabled() {
			event.Str("operation", rt.operation).Str("namespace", c.namespace).Str("engine", c.name).Str("code", string(code)).Dur("ms", time.Since(began)).Msg("request")
		}
		return nil
	}
}

func (s *Server) admit(c *call, rt *route, params []string) (err error) {
	if err := s.authorize(c, rt); err != nil {
		event := s.refusals.Warn().Str("operation", rt.operation).Str("client", c.Request().RemoteAddr).Str("code", string(engine.CodeOf(err)))
		if engine.CheckName("", c.namespace) == nil {
			event = event.Str("namespace", c.namespace)
		}
		event.Str("token", c.caller().Name).Msg("refused")
		return err
	}
	for i, param := range c.ParamNames() {
		switch param {
		case "ns":
			err = engine.CheckName("the namespace", c.ParamValues()[i])
		case "name":
			err = engine.CheckName("the engine's name", c.ParamValues()[i])
		}
		if err != nil {
			return err
		}
	}
	return c.query.parse(c.Request().URL.RawQuery, params)
}

func (s *Server) reserve(c *call, bytes int64) error {
	if err := s.registry.Reserve(c.reserved, bytes); err != nil {
		return err
	}
	c.reserved += bytes
	return nil
}

// streamContext ends with the request, or when the server shuts down.
func (s *Server) streamContext(c *call) (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(c.ctx)
	stop := context.AfterFunc(s.streams, func() { cancel(errStopping) })
	return ctx, func() { stop(); cancel(nil) }
}
