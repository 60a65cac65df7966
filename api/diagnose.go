package api

import (
	"context"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// findingsTimeout is how long a request waits for findings that another is working out.
const findingsTimeout = 10 * time.Second

func (s *Server) findings(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	ctx, cancel := context.WithTimeout(c.ctx, findingsTimeout)
	defer cancel()
	found, freshness, err := s.registry.Findings(ctx, c.namespace, consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	return s.reply(c, found)
}

func (s *Server) events(c *call) error {
	q := registry.EventQuery{
		Since: c.query.time("since"), Until: c.query.time("until"), Kinds: c.query.eventKinds(),
		Engine: c.query.name("engine", c.query.values.Has("engine")), Host: c.query.host(),
		NewestFirst: c.query.enum("order", "oldest", "newest") == "newest", Cursor: c.query.text("cursor"),
		Limit: c.query.limit(registry.MaxEventPage),
	}
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	page, freshness, err := s.registry.Events(c.namespace, q, consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	return s.reply(c, page)
}

func (s *Server) resolve(c *call) error {
	text, consistency := c.query.text("q"), c.query.consistency()
	if text == "" {
		c.query.reject("q", text, "a name, an engine id, a boot id, a host, a host:port or a URL")
	}
	include, err := c.selectedNamespaces()
	if err != nil {
		return err
	}
	namespaces, freshness, err := s.registry.Namespaces(consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	namespaces = slices.DeleteFunc(namespaces, func(n engine.Namespace) bool { return !include(n.Name) })
	return s.reply(c, s.registry.Resolve(text, namespaces))
}
