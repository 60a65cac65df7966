package api

import (
	"context"
	"net/http"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry"
)

func (s *Server) lookup(c *call) error {
	q := &c.query
	filter := engine.Rank{DP: q.rank("dp", registry.Any), PP: q.rank("pp", registry.Any), TP: q.rank("tp", registry.Any), PCP: q.rank("pcp", registry.Any)}
	return s.answer(c, func(ctx context.Context, terms registry.Terms) (registry.Reply, error) {
		return s.registry.Lookup(ctx, c.namespace, c.name, filter, terms)
	})
}

func (s *Server) handshake(c *call) error {
	q := &c.query
	self, peer := plan.Consumer, plan.Producer
	if q.choice("for", string(self), string(peer)) == string(peer) {
		self, peer = peer, self
	}
	h := registry.Handshake{Side: self, Asker: q.name(string(self), true), PeerEngineID: q.text("peer_engine_id")}
	h.Peer = q.name(string(peer), h.PeerEngineID == "")
	h.Rank = engine.Rank{PP: q.rank("pp", 0), TP: q.rank("tp", 0), PCP: q.rank("pcp", 0)}
	producerDP, consumerDP := q.rank("producer_dp", registry.Any), q.rank("consumer_dp", registry.Any)
	// The asker's own DP rank may be sent, and means nothing.
	if h.PeerDP = producerDP; peer == plan.Consumer {
		h.PeerDP = consumerDP
	}
	return s.answer(c, func(ctx context.Context, terms registry.Terms) (registry.Reply, error) {
		return s.registry.Handshake(ctx, c.namespace, h, terms)
	})
}

// answer does what lookups and handshakes share: pins, waits and ETags.
func (s *Server) answer(c *call, ask func(context.Context, registry.Terms) (registry.Reply, error)) error {
	ctx, terms := c.ctx, c.query.terms()
	if c.query.err != nil {
		return c.query.err
	}
	if terms.Wait > 0 {
		var done func()
		ctx, done = s.streamContext(c)
		defer done()
	}
	reply, err := ask(ctx, terms)
	if c.mark(reply.Trust); err != nil {
		return err
	}
	c.Response().Header()["Etag"] = []string{reply.ETag}
	if held := c.Request().Header["If-None-Match"]; len(held) > 0 && matches(strings.Join(held, ","), reply.ETag) {
		return c.NoContent(http.StatusNotModified)
	}
	return s.send(c, reply.Body[:]...)
}

// matches also takes a tag whose quotes a shell has eaten.
func matches(held, etag string) bool {
	for tag := range strings.SplitSeq(held, ",") {
		tag = strings.TrimPrefix(strings.TrimSpace(tag), "W/")
		if tag == "*" || strings.Trim(tag, `"`) == strings.Trim(etag, `"`) {
			return true
		}
	}
	return false
}
