package api

import (
	"context"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// eventBytes bounds the memory of one event in a reply, built and encoded, unless its engine is very wide.
const eventBytes = 2 << 10

func (s *Server) findings(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	ctx, cancel := context.WithTimeout(c.ctx, buildTimeout)
	defer cancel()
	found, freshness, err := s.registry.Findings(ctx, c.namespace, consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	size := len(found.Restarts) * itemBytes
	for _, f := range found.Findings {
		size += itemBytes + replyCopies*(len(f.Detail)+len(f.Advice))
		for _, name := range f.Engines {
			size += replyCopies * len(name)
		}
	}
	return s.build(c, size, func() any { return found })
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
	return s.build(c, len(page.Events)*eventBytes, func() any { return page })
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
	size := largeReply / 2 // The matches are bounded, but it goes through every engine.
	for _, n := range namespaces {
		engines, _ := s.registry.Size(n.Name)
		size += engines * selectionBytes
	}
	return s.build(c, size, func() any { return s.registry.Resolve(text, namespaces) })
}
