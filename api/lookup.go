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
	filter := engine.Rank{
		DP: q.rank("dp", registry.Any), PP: q.rank("pp", registry.Any), TP: q.rank("tp", registry.Any), PCP: q.rank("pcp", registry.Any),
	}
	return s.answer(c, "", func(ctx context.Context, o registry.LookupOptions) (registry.Workers, registry.Freshness, error) {
		return s.registry.Lookup(ctx, c.namespace, c.name, filter, o)
	})
}

func (s *Server) lookups(c *call) error {
	o, projection := registry.LookupOptions{Consistency: c.query.consistency(), Suffix: lookupEnd}, c.query.projection()
	if c.query.err != nil {
		return c.query.err
	}
	var wanted engine.LookupRequests
	if err := s.decodeBody(c, &wanted, false); err != nil {
		return err
	}
	if err := wanted.Normalize(); err != nil {
		return err
	}
	found, freshness, err := s.registry.LookupMany(c.ctx, c.namespace, wanted.Lookups, o)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	pieces, comma := [][]byte{[]byte(`{"lookups":[`)}, []byte(",")
	for i, f := range found {
		if i > 0 {
			pieces = append(pieces, comma)
		}
		if f.Err == nil {
			pieces = append(pieces, engineField, f.Engine.Encode(projection), workersField, f.Encoded)
		} else {
			refusal, _ := encode(engine.LookupResult{Error: s.problemOf(c, f.Err)}) // It is only text and numbers.
			pieces = append(pieces, refusal)
		}
	}
	return s.send(c, append(pieces, []byte("]}\n"))...)
}

func (s *Server) handshake(c *call) error {
	q := &c.query
	self, peer := plan.Consumer, plan.Producer
	if q.enum("for", string(self), string(peer)) == string(peer) {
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

// finder runs a lookup or a handshake.
type finder func(context.Context, registry.LookupOptions) (registry.Workers, registry.Freshness, error)

// The body of a lookup is engineField, the summary, workersField, the workers and lookupEnd.
var engineField, workersField = []byte(`{"engine":`), []byte(`,"workers":`)

const lookupEnd = "}\n"

// answer does what lookups and handshakes share: pins, waits, watches and ETags.
func (s *Server) answer(c *call, asker string, find finder) error {
	ctx, o, projection := c.ctx, c.query.lookupOptions(), c.query.projection()
	o.Suffix = lookupEnd
	if c.query.err != nil {
		return c.query.err
	}
	if o.Wait > 0 {
		var done func()
		ctx, done = s.streamContext(c)
		defer done()
	}
	workers, freshness, err := find(ctx, o)
	c.setFreshness(freshness)
	if err != nil {
		return err
	}
	if id := c.Request().Header[engine.HeaderWatch]; len(id) > 0 {
		peer := workers.Engine.Summary().Name
		if _, ok := s.registry.Subscribe(c.namespace, strings.ToLower(id[0]), peer, cmp.Or(asker, peer)); ok {
			c.Response().Header().Set(engine.HeaderWatched, "true")
		}
	}
	etag := etagOf(workers, projection)
	c.Response().Header()["Etag"] = []string{etag}
	if held := c.Request().Header["If-None-Match"]; len(held) > 0 && matches(strings.Join(held, ","), etag) {
		return c.NoContent(http.StatusNotModified)
	}
	return s.send(c, engineField, workers.Engine.Encode(projection), workersField, workers.Encoded)
}

func etagOf(workers registry.Workers, projection registry.Projection) string {
	end := `"`
	if projection == registry.Lean {
		end = `-lean"`
	}
	return `"` + workers.Engine.Digest() + workers.Digest + end
}

// matches is the weak comparison of If-None-Match.
func matches(held, etag string) bool {
	for tag := range strings.SplitSeq(held, ",") {
		if tag := strings.TrimPrefix(strings.TrimSpace(tag), "W/"); tag == "*" || tag == etag {
			return true
		}
	}
	return false
}
