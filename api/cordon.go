package api

import (
	"net/http"
	"net/url"

	"github.com/kvregistry/kvregistry/engine"
)

// host returns the path's host. echo leaves a parameter escaped if the client escaped more than it had to.
func (c *call) host() string {
	if host, err := url.PathUnescape(c.Param("host")); err == nil && c.Request().URL.RawPath != "" {
		return host
	}
	return c.Param("host")
}

func (s *Server) cordon(c *call) error {
	var req engine.CordonRequest
	if err := s.decodeBody(c, &req, true); err != nil {
		return err
	}
	cordon, err := s.registry.Cordon(c.detachedContext(), c.namespace, c.host(), req, c.caller())
	s.audit(c, err).Str("host", cordon.Host).Str("reason", cordon.Reason).Msg("cordon")
	if err != nil {
		return err
	}
	return s.reply(c, cordon)
}

func (s *Server) uncordon(c *call) error {
	err := s.registry.Uncordon(c.detachedContext(), c.namespace, c.host(), c.caller())
	s.audit(c, err).Str("host", c.host()).Msg("uncordon")
	if err != nil {
		return err
	}
	return c.NoContent(http.StatusNoContent)
}

func (s *Server) cordons(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	cordons, freshness, err := s.registry.Cordons(c.namespace, consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	return s.reply(c, engine.Cordons{Cordons: cordons})
}
