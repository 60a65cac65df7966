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

// route is one operation, with the least role that may call it and the query parameters that it takes.
type route struct {
	method, path string
	operation    string
	role         Role
	class        admission.Class
	// cost is nil for a request that needs only its body and its reply.
	cost   func(*call) admission.Cost
	params string
	handle func(*call) error
}

// hasBody says whether the filter reads the body. Other routes ignore one.
func (rt *route) hasBody() bool {
	renews := rt.operation == "renew" || rt.operation == "renewFeed"
	return rt.operation == "undrain" || !renews && (rt.method == http.MethodPut || rt.method == http.MethodPost)
}

func (s *Server) routes() []route {
	const (
		ns     = "/v1/namespaces/:ns"
		named  = ns + "/engines/:name"
		read   = "consistency "
		spec   = read + "role model revision label "
		list   = spec + "state boot_id engine_id host address pairs_with"
		pinned = read + "boot_id version wait lean pp tp pcp "
		pair   = "producer consumer for producer_dp consumer_dp peer_engine_id"
		period = read + "since until engine host kind order cursor limit"

		bulk, lookup, write = admission.Bulk, admission.Lookup, admission.Write
		diagnostic, exempt  = admission.Diagnostic, admission.Exempt
	)
	return []route{
		{http.MethodPut, named, "register", Worker, write, writeCost, "", s.register},
		{http.MethodPost, ns + "/leases/:lease/renew", "renew", Worker, exempt, nil, "", s.renew},
		{http.MethodDelete, ns + "/leases/:lease", "release", Worker, exempt, nil, "reason scope exit_code signal", s.release},
		{http.MethodPut, named + "/drain", "drain", Worker, exempt, nil, "", s.drain},
		{http.MethodDelete, named + "/drain", "undrain", Worker, write, nil, "", s.undrain},
		{http.MethodDelete, named, "evict", Admin, exempt, nil, "boot_id reason", s.evict},
		{http.MethodPut, ns + "/cordons/:host", "cordon", Admin, exempt, nil, "", s.cordon},
		{http.MethodDelete, ns + "/cordons/:host", "uncordon", Admin, write, nil, "", s.uncordon},
		{http.MethodPut, ns + "/feed-leases/:lease", "reportFeed", Router, write, writeCost, "", s.reportFeed},
		{http.MethodPost, ns + "/feed-leases/:lease/renew", "renewFeed", Router, exempt, nil, "", s.renewFeed},
		{http.MethodDelete, ns + "/feed-leases/:lease", "releaseFeed", Router, exempt, nil, "", s.releaseFeed},
		{http.MethodDelete, ns + "/feeds/:feed", "forgetFeed", Admin, write, nil, "", s.forgetFeed},

		{http.MethodGet, named + "/workers", "lookup", Worker, lookup, nil, pinned + "dp", s.lookup},
		{http.MethodPost, ns + "/lookups", "lookups", Worker, lookup, nil, read + "lean", s.lookups},
		{http.MethodGet, ns + "/handshake", "handshake", Worker, lookup, nil, pinned + pair, s.handshake},

		{http.MethodGet, ns + "/engines", "list", Router, bulk, s.listCost, list, s.list},
		{http.MethodGet, ns + "/targets", "targets", Router, bulk, s.namespaceCost, list, s.targets},
		{http.MethodGet, named, "get", Router, lookup, s.engineCost, read, s.get},
		{http.MethodGet, named + "/ranks", "ranks", Router, bulk, s.engineCost, read, s.ranks},
		{http.MethodGet, named + "/history", "history", Router, bulk, s.engineCost, read, s.history},
		{http.MethodGet, ns + "/watch", "watch", Router, bulk, s.streamCost, spec + "lean", s.watch},
		{http.MethodPost, ns + "/watch", "follow", Router, lookup, s.streamCost, spec + "lean", s.watch},
		{http.MethodPost, ns + "/subscriptions/:id", "subscribe", Router, lookup, nil, "", s.subscribe},
		{http.MethodGet, ns + "/pools", "pools", Router, bulk, s.namespaceCost, spec + "without", s.pools},
		{http.MethodGet, ns + "/cordons", "cordons", Router, bulk, s.namespaceCost, read, s.cordons},
		{http.MethodGet, ns + "/feeds", "feeds", Router, bulk, s.feedsCost, read, s.feeds},
		{http.MethodGet, ns + "/findings", "findings", Router, diagnostic, s.findingsCost, read, s.findings},
		{http.MethodGet, ns + "/events", "events", Router, bulk, eventsCost, period, s.events},
		{http.MethodGet, ns + "/plan", "plan", Router, bulk, s.planCost, read + "producer consumer", s.plan},
		{http.MethodPost, ns + "/transfers", "transfer", Router, lookup, nil, read, s.transfer},
		{http.MethodGet, "/v1/namespaces", "namespaces", Router, diagnostic, nil, read + "findings", s.namespaces},
		{http.MethodGet, "/v1/resolve", "resolve", Router, bulk, s.searchCost, read + "q namespace", s.resolve},
		{http.MethodGet, "/v1/metrics", "findingMetrics", Router, diagnostic, nil, "namespace", s.findingMetrics},
		{http.MethodGet, "/v1/status", "status", Router, diagnostic, nil, read, s.status},
		{http.MethodGet, "/v1/export", "export", Admin, bulk, s.streamCost, read + "namespace", s.export},
		{http.MethodPost, "/v1/import", "import", Admin, write, writeCost, "dry_run", s.importExport},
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
	began time.Time
	body  []byte
	class admission.Class
	// tenant is whose share the request uses: its namespace's or, outside the namespaces, its token's.
	tenant string
	ticket admission.Ticket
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
		c := &call{Context: ec, ctx: ec.Request().Context(), namespace: ec.Param("ns"), name: ec.Param("name"), began: time.Now()}
		defer c.ticket.Done()
		err := s.identify(c, &rt)
		if err == nil {
			err = s.admit(c, &rt, params)
		}
		if err == nil {
			err = rt.handle(c)
		}
		code := engine.Code("")
		if err != nil {
			code = s.refuse(ec, err)
		}
		observe(code, c.began)
		// The path is never logged, as it can hold a lease.
		if event := s.opts.Log.Debug(); event.Enabled() {
			event.Str("operation", rt.operation).Str("namespace", c.namespace).Str("engine", c.name).Str("code", string(code)).
				Dur("ms", time.Since(c.began)).Msg("request")
		}
		return nil
	}
}

// identify checks who calls, and the names in the path.
func (s *Server) identify(c *call, rt *route) (err error) {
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
	return nil
}

// streamContext ends with the request, or when the server shuts down.
func (s *Server) streamContext(c *call) (ctx context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(c.ctx)
	stop := context.AfterFunc(s.streams, func() { cancel(errStopping) })
	return ctx, func() { stop(); cancel(nil) }
}
