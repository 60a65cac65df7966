package api

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// engines reads the engines that the query's filter selects.
func (s *Server) engines(c *call) ([]registry.Engine, registry.Freshness, error) {
	filter, consistency := c.query.filter(), c.query.consistency()
	if c.query.err != nil {
		return nil, registry.Freshness{}, c.query.err
	}
	engines, freshness, err := s.registry.Engines(c.namespace, filter, consistency)
	c.setFreshness(freshness)
	return engines, freshness, err
}

// named reads engines by name.
func (s *Server) named(c *call, names ...string) ([]registry.Engine, registry.Freshness, error) {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return nil, registry.Freshness{}, c.query.err
	}
	engines, freshness, err := s.registry.Get(c.namespace, consistency, names...)
	c.setFreshness(freshness)
	return engines, freshness, err
}

func (s *Server) get(c *call) error {
	engines, _, err := s.named(c, c.name)
	if err != nil {
		return err
	}
	return s.send(c, engines[0].Encode(registry.Full), newline)
}

func (s *Server) ranks(c *call) error {
	engines, freshness, err := s.named(c, c.name)
	if err != nil {
		return err
	}
	return s.reply(c, s.registry.Ranks(c.ctx, engines[0], freshness))
}

func (s *Server) history(c *call) error {
	engines, _, err := s.named(c, c.name)
	if err != nil {
		return err
	}
	return s.reply(c, s.registry.History(engines[0]))
}

func (s *Server) namespaces(c *call) error {
	consistency, withFindings := c.query.consistency(), c.query.flag("findings")
	if c.query.err != nil {
		return c.query.err
	}
	all, freshness, err := s.registry.Namespaces(consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	all = slices.DeleteFunc(all, func(n engine.Namespace) bool { return !c.covers(n.Name) })
	if withFindings {
		s.registry.CountFindings(all)
	}
	vacant := slices.DeleteFunc(s.registry.Vacant(), func(name string) bool { return !c.covers(name) })
	reply := engine.Namespaces{Namespaces: all, Vacant: vacant}
	if c.grant != nil {
		reply.Granted = slices.DeleteFunc(slices.Clone(c.grant.Namespaces), func(name string) bool {
			return engine.CheckName("", name) != nil
		})
	}
	return s.reply(c, reply)
}

func (s *Server) status(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	return s.reply(c, s.registry.Status(c.ctx, consistency))
}
