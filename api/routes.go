package api

import (
	"context"
	"net/http"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry"
)

// route is one operation, with the least role that may call it and the query
// parameters that it takes.
type route struct {
	method, path string
	operation    string
	role         Role
	lane         lane
	params       string
	handle       func(*call) error
}

// lane says which limits apply to a route.
type lane int

const (
	// shared routes get their namespace's share of connections and memory.
	shared lane = iota
	// counted routes also count towards the write rate.
	counted
	// urgent routes keep dead or drained engines out of traffic, and live ones in it. No limit refuses them.
	urgent
)

func (s *Server) routes() []route {
	const (
		ns     = "/v1/namespaces/:ns"
		named  = ns + "/engines/:name"
		read   = "consistency "
		spec   = read + "role model revision label "
		list   = spec + "state boot_id engine_id host address pairs_with"
		lookup = read + "boot_id version wait lean pp tp pcp "
		pair   = "producer consumer for producer_dp consumer_dp peer_engine_id"
	)
	return []route{
		{http.MethodPut, named, "register", Worker, counted, "", s.register},
		{http.MethodPost, ns + "/leases/:lease/renew", "renew", Worker, urgent, "", s.renew},
		{http.MethodDelete, ns + "/leases/:lease", "release", Worker, urgent, "reason scope exit_code signal", s.release},
		{http.MethodPut, named + "/drain", "drain", Worker, urgent, "", s.drain},
		{http.MethodDelete, named + "/drain", "undrain", Worker, counted, "", s.undrain},
		{http.MethodDelete, named, "evict", Admin, urgent, "boot_id reason", s.evict},
		{http.MethodPut, ns + "/cordons/:host", "cordon", Admin, urgent, "", s.cordon},
		{http.MethodDelete, ns + "/cordons/:host", "uncordon", Admin, counted, "", s.uncordon},

		{http.MethodGet, named + "/workers", "lookup", Worker, shared, lookup + "dp", s.lookup},
		{http.MethodPost, ns + "/lookups", "lookups", Worker, shared, read + "lean", s.lookups},
		{http.MethodGet, ns + "/handshake", "handshake", Worker, shared, lookup + pair, s.handshake},

		{http.MethodGet, ns + "/engines", "list", Router, shared, list, s.list},
		{http.MethodGet, ns + "/targets", "targets", Router, shared, list, s.targets},
		{http.MethodGet, named, "get", Router, shared, read, s.get},
		{http.MethodGet, named + "/ranks", "ranks", Router, shared, read, s.ranks},
		{http.MethodGet, named + "/history", "history", Router, shared, read, s.history},
		{http.MethodGet, ns + "/watch", "watch", Router, shared, spec + "lean", s.watch},
		{http.MethodPost, ns + "/watch", "follow", Router, shared, spec + "lean", s.watch},
		{http.MethodPost, ns + "/subscriptions/:id", "subscribe", Router, shared, "", s.subscribe},
		{http.MethodGet, ns + "/pools", "pools", Router, shared, spec + "without", s.pools},
		{http.MethodGet, ns + "/cordons", "cordons", Router, shared, read, s.cordons},
		{http.MethodGet, ns + "/findings", "findings", Router, shared, read, s.findings},
		{http.MethodGet, ns + "/events", "events", Router, shared, read + "since until engine host kind order cursor limit", s.events},
		{http.MethodGet, ns + "/plan", "plan", Router, shared, read + "producer consumer", s.plan},
		{http.MethodPost, ns + "/transfers", "transfer", Router, shared, read, s.transfer},
		{http.MethodGet, "/v1/namespaces", "namespaces", Router, shared, read + "findings", s.namespaces},
		{http.MethodGet, "/v1/resolve", "resolve", Router, shared, read + "q namespace", s.resolve},
		{http.MethodGet, "/v1/status", "status", Router, shared, read, s.status},
		{http.MethodGet, "/v1/export", "export", Admin, shared, read + "namespace", s.export},
		{http.MethodPost, "/v1/import", "import", Admin, counted, "dry_run", s.importExport},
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
	lane  lane
	// tenant is whose share the request uses: its namespace's or, outside the namespaces, its token's.
	tenant string
	// memory is claimed until the request ends.
	memory admission.Claim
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
		defer c.memory.Release()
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
			event.Str("operation", rt.operation).Str("namespace", c.namespace).Str("engine", c.name).Str("code", string(code)).
				Dur("ms", time.Since(began)).Msg("request")
		}
		return nil
	}
}

func (s *Server) admit(c *call, rt *route, params []string) (err error) {
	if err := s.authorize(c, rt); err != nil {
		event := s.refusals.Warn().Str("operation", rt.operation).Str("client", c.Request().RemoteAddr).
			Str("code", string(engine.CodeOf(err)))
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
	c.tenant = c.namespace
	if c.tenant == "" {
		c.tenant = "token " + c.caller().Name
	}
	c.lane, c.memory = rt.lane, s.registry.Claim(c.tenant)
	if conn := connectionOf(c.Request()); conn != nil {
		if err := conn.Admit(c.tenant, c.lane == urgent); err != nil {
			c.Response().Header().Set("Connection", "close")
			return err
		}
	}
	if c.lane == counted {
		if err := s.rates.Take(c.tenant); err != nil {
			return err
		}
	}
	return c.query.parse(c.Request().URL.RawQuery, params)
}

// streamContext ends with the request, or when the server shuts down.
func (s *Server) streamContext(c *call) (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(c.ctx)
	stop := context.AfterFunc(s.streams, func() { cancel(errStopping) })
	return ctx, func() { stop(); cancel(nil) }
}
