package api

import (
	"errors"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry"
)

// admit is the filter in front of every handler. What can be refused without the body is refused before
// that is read. The request then waits for what it will cost, and no handler claims anything.
func (s *Server) admit(c *call, rt *route, params []string) (err error) {
	c.class, c.tenant = rt.class, c.namespace
	if c.tenant == "" {
		c.tenant = "token " + c.caller().Name
	}
	c.ticket, err = s.filter.Admit(admission.Request{Class: rt.class, Tenant: c.tenant, Connection: connectionOf(c.Request())})
	if err != nil {
		c.adviseRetry(err)
		return err
	}
	if err := c.query.parse(c.Request().URL.RawQuery, params); err != nil {
		return err
	}
	if rt.hasBody() {
		c.body, err = s.readBody(c)
	}
	if err != nil || rt.cost == nil {
		return err
	}
	cost := rt.cost(c)
	if err := s.reachEtcd(c, cost.Pool); err != nil {
		return err
	}
	return c.ticket.Start(c.ctx, cost)
}

// reachEtcd makes the trip to etcd that the handler would begin with, so that nobody holds a slot or queues for one meanwhile.
func (s *Server) reachEtcd(c *call, pool admission.Pool) error {
	switch {
	case pool == admission.Writes:
		return s.registry.CheckWritable(c.ctx)
	case pool == admission.Cores && c.query.consistency() == registry.Fresh:
		c.query.refreshed = s.registry.Refresh()
	}
	return nil
}

func (c *call) adviseRetry(refusal error) {
	if shed, ok := errors.AsType[admission.Shed](refusal); ok {
		c.Response().Header().Set("Retry-After", strconv.Itoa(shed.RetryAfter))
	}
	if e, ok := errors.AsType[*engine.Error](refusal); ok && e.Limit == engine.LimitConnections {
		c.Response().Header().Set("Connection", "close")
	}
}
