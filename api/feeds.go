package api

import (
	"context"
	"net/http"

	"github.com/kvregistry/kvregistry/engine"
)

func (s *Server) reportFeed(c *call) error {
	lease, err := engine.ParseUUID("the lease", c.Param("lease"))
	if err != nil {
		return err
	}
	if len(c.body) > engine.MaxFeedReportBytes {
		return engine.Errorf(engine.CodeTooLarge, "the report has %d bytes: want at most %d", len(c.body), engine.MaxFeedReportBytes)
	}
	var report engine.FeedReport
	if err := s.decodeBody(c, &report, false); err != nil {
		return err
	}
	feed, err := s.registry.ReportFeed(c.ctx, c.namespace, lease, report, c.caller())
	if err != nil {
		return err
	}
	return s.reply(c, &feed)
}

func (s *Server) renewFeed(c *call) error { return onFeedLease(c, s.registry.RenewFeed) }

func (s *Server) releaseFeed(c *call) error { return onFeedLease(c, s.registry.ReleaseFeed) }

func onFeedLease(c *call, apply func(ctx context.Context, namespace, lease string) error) error {
	lease, err := engine.ParseUUID("the lease", c.Param("lease"))
	if err == nil {
		err = apply(c.detachedContext(), c.namespace, lease)
	}
	if err != nil {
		return err
	}
	return c.NoContent(http.StatusNoContent)
}

func (s *Server) forgetFeed(c *call) error {
	id := c.Param("feed")
	if err := engine.CheckFeedID(id); err != nil {
		return err
	}
	err := s.registry.ForgetFeed(c.detachedContext(), c.namespace, id, c.caller())
	s.audit(c, err).Str("feed", id).Msg("forget a feed")
	if err != nil {
		return err
	}
	return c.NoContent(http.StatusNoContent)
}

func (s *Server) feeds(c *call) error {
	consistency := c.query.consistency()
	if c.query.err != nil {
		return c.query.err
	}
	feeds, freshness, err := s.registry.Feeds(c.namespace, consistency)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	return s.reply(c, engine.Feeds{Feeds: feeds})
}
