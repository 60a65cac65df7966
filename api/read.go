package api

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// engines reads the engines that the query's filter selects.
func (s *Server) engines(c *call) ([]*registry.Boot, registry.Trust, error) {
	filter, consistency := c.query.filter(), c.query.consistency()
	if c.query.err != nil {
		return nil, registry.Trust{}, c.query.err
	}
	boots, trust, err := s.registry.Engines(c.namespace, filter, consistency)
	c.mark(trust)
	return boots, trust, err
}

// named reads engines by name.
func (s *Server) named(c *call, names ...string) ([]*registry.Boot, registry.Trust, error) {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return nil, registry.Trust{}, c.query.err
	}
	boots, trust, err := s.registry.Get(c.namespace, consistency, names...)
	c.mark(trust)
	return boots, trust, err
}

func (s *Server) list(c *call) error {
	boots, trust, err := s.engines(c)
	if err != nil {
		return err
	}
	return s.send(c, append(listPieces(boots, trust.Settled), newline)...)
}

func (s *Server) get(c *call) error {
	boots, _, err := s.named(c, c.name)
	if err != nil {
		return err
	}
	return s.send(c, boots[0].JSON, newline)
}

func (s *Server) ranks(c *call) error {
	boots, trust, err := s.named(c, c.name)
	if err != nil {
		return err
	}
	return s.reply(c, s.registry.Ranks(c.ctx, boots[0], trust))
}

func (s *Server) history(c *call) error {
	boots, _, err := s.named(c, c.name)
	if err != nil {
		return err
	}
	return s.reply(c, s.registry.History(boots[0]))
}

func (s *Server) namespaces(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	all, trust, err := s.registry.Namespaces(consistency)
	if c.mark(trust); err != nil {
		return err
	}
	all = slices.DeleteFunc(all, func(n engine.Namespace) bool { return c.grant != nil && !c.grant.covers(n.Name) })
	return s.reply(c, engine.Namespaces{Namespaces: all})
}

func (s *Server) status(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	return s.reply(c, s.registry.Status(c.ctx, consistency))
}
