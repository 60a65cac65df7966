package api

import (
	"cmp"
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
	return s.answer(c, "", func(ctx context.Context, o registry.LookupOptions) (registry.Workers, registry.Freshness, error) {
		return s.registry.Lookup(ctx, c.namespace, c.name, filter, o)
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
	h.PeerDP = producerDP
	if peer == plan.Consumer {
		h.PeerDP = consumerDP
	}
	return s.answer(c, h.Asker, func(ctx context.Context, o registry.LookupOptions) (registry.Workers, registry.Freshness, error) {
		return s.registry.Handshake(ctx, c.namespace, h, o)
	})
}

// answer does what lookups and handshakes share: pins, waits, watches and ETags.
func (s *Server) answer(c *call, asker string, ask func(context.Context, registry.LookupOptions) (registry.Workers, registry.Freshness, error)) error {
	ctx, o := c.ctx, c.query.lookupOptions()
	if c.query.err != nil {
		return c.query.err
	}
	if o.Wait > 0 {
		var done func()
		ctx, done = s.streamContext(c)
		defer done()
	}
	workers, freshness, err := ask(ctx, o)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	if id := c.Request().Header[engine.HeaderWatch]; len(id) > 0 && s.registry.Follow(c.namespace, strings.ToLower(id[0]), workers.Name, cmp.Or(asker, workers.Name)) {
		c.Response().Header().Set(engine.HeaderWatched, "true")
	}
	etag := `"` + workers.Digest + `"`
	c.Response().Header()["Etag"] = []string{etag}
	if held := c.Request().Header["If-None-Match"]; len(held) > 0 && matches(strings.Join(held, ","), etag) {
		return c.NoContent(http.StatusNotModified)
	}
	// The bytes are the cache's, which may drop them while a slow client holds them.
	if cached := workers.JSON[2]; len(cached) > largeReply {
		if err := c.memory.Share(cached); err != nil {
			return err
		}
	}
	s.send(c, workers.JSON[:]...)
	return nil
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
