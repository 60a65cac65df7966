package api

import (
	"context"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/labstack/echo/v4"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

const (
	// largeReply is the size from which a reply takes long to build, or to send.
	largeReply = 256 << 10
	// itemBytes bounds the memory of one small item of a reply, such as a link or a rank, built and encoded.
	itemBytes = 640
	// replyCopies bounds the memory of building a reply by its size: the values, and a buffer that doubles.
	replyCopies = 4
	// buildTimeout is how long a large reply may wait to be built.
	buildTimeout = 10 * time.Second
)

var newline = []byte("\n")

func encode(v any) ([]byte, error) {
	return json.Marshal(v, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
}

// build claims an upper bound of the memory that a reply takes, and then builds and sends it.
func (s *Server) build(c *call, bytes int, reply func() any) error {
	body, err := s.encodeInSlot(c, bytes, reply)
	if err != nil {
		return err
	}
	if err := c.memory.Set(int64(len(body))); err != nil {
		return err
	}
	s.send(c, body, newline)
	return nil
}

// encodeInSlot claims memory only once it has a build slot. It holds the slot for twice the build time, to pay for GC.
func (s *Server) encodeInSlot(c *call, bytes int, reply func() any) ([]byte, error) {
	done, err := s.acquireBuildSlot(c, bytes)
	if err != nil {
		return nil, err
	}
	if bytes > largeReply {
		defer func(began time.Time) { time.AfterFunc(time.Since(began), done) }(time.Now())
	}
	if err := c.memory.AddEstimate(int64(bytes)); err != nil {
		return nil, err
	}
	return encode(reply())
}

// acquireBuildSlot waits for one of the namespace's cores, if the JSON is large. The holder must not block.
func (s *Server) acquireBuildSlot(c *call, bytes int) (done func(), err error) {
	if bytes <= largeReply {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(c.ctx, buildTimeout)
	defer cancel()
	done, err = s.builds.Enter(ctx, c.tenant, 1)
	if err != nil {
		return nil, engine.Errorf(engine.CodeRateLimited,
			"this namespace has more large requests and replies than its share of the cores can work on in %v: try again", buildTimeout)
	}
	return done, nil
}

// reply sends a value whose memory is small, or has been claimed.
func (s *Server) reply(c *call, v any) error { return s.build(c, 0, func() any { return v }) }

// sendWritten answers a write. That has happened, so no limit may refuse the reply.
func (s *Server) sendWritten(c *call, v any) error {
	body, err := encode(v)
	if err == nil {
		s.send(c, body, newline)
	}
	return err
}

// send writes pieces of encoded JSON as one reply, without joining them.
func (s *Server) send(c *call, pieces ...[]byte) {
	if sizeOf(pieces) > largeReply {
		s.extendWriteDeadline(c)
	}
	write(c, http.StatusOK, "application/json", pieces...)
}

// extendWriteDeadline gives the client its timeout, from now, to take what is written.
func (s *Server) extendWriteDeadline(c *call) {
	_ = http.NewResponseController(c.Response().Writer).SetWriteDeadline(time.Now().Add(s.opts.ClientTimeout))
}

func write(c echo.Context, status int, contentType string, pieces ...[]byte) {
	writeHeader(c, status, contentType, sizeOf(pieces))
	for _, piece := range pieces {
		if _, err := c.Response().Write(piece); err != nil {
			return // The client has gone.
		}
	}
}

func writeHeader(c echo.Context, status int, contentType string, size int) {
	// With a length, net/http does not chunk, which halves the cost of a large reply.
	values := []string{contentType, strconv.Itoa(size), "no-store"}
	header := c.Response().Header()
	header["Content-Type"], header["Content-Length"], header["Cache-Control"] = values[0:1:1], values[1:2:2], values[2:]
	c.Response().WriteHeader(status)
}

func sizeOf(pieces [][]byte) (n int) {
	for _, piece := range pieces {
		n += len(piece)
	}
	return n
}

// setFreshness says how far the answer can be trusted, be it a reply or a refusal.
func (c *call) setFreshness(f registry.Freshness) {
	if f.Stale > 0 {
		c.Response().Header().Set(engine.HeaderStale, strconv.Itoa(int(math.Ceil(f.Stale.Seconds()))))
	}
	if !f.Settled {
		c.Response().Header().Set(engine.HeaderSettled, "false")
	}
}
