package api

import (
	"bufio"
	"io"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/labstack/echo/v4"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry"
)

// A reply of more than fewPieces is copied together, as net/http would make two system calls for each large piece.
const fewPieces, joinBytes = 8, 256 << 10

var joiners = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, joinBytes) }}

var newline = []byte("\n")

func encode(v any) ([]byte, error) {
	return json.Marshal(v, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
}

// reply encodes and sends what was read.
func (s *Server) reply(c *call, v any) error {
	body, err := encode(v)
	if err != nil {
		return err
	}
	return s.send(c, body, newline)
}

// send writes pieces of encoded JSON as one reply. A write has happened, so no limit refuses its reply.
func (s *Server) send(c *call, pieces ...[]byte) error {
	err := c.ticket.Send(pieces)
	if err == nil && len(pieces) > fewPieces {
		err = c.ticket.Grow(joinBytes)
	}
	if err != nil && c.class != admission.Write && c.class != admission.Exempt {
		return err
	}
	if sizeOf(pieces) > largeReply {
		s.extendWriteDeadline(c)
	}
	write(c, http.StatusOK, "application/json", pieces...)
	return nil
}

// extendWriteDeadline gives the client its timeout, from now, to take what is written.
func (s *Server) extendWriteDeadline(c *call) {
	_ = http.NewResponseController(c.Response().Writer).SetWriteDeadline(time.Now().Add(s.opts.ClientTimeout))
}

func write(c echo.Context, status int, contentType string, pieces ...[]byte) {
	writeHeader(c, status, contentType, sizeOf(pieces))
	var w io.Writer = c.Response()
	if len(pieces) > fewPieces {
		joined := joiners.Get().(*bufio.Writer)
		joined.Reset(w)
		defer func() {
			_ = joined.Flush()
			joined.Reset(nil)
			joiners.Put(joined)
		}()
		w = joined
	}
	for _, piece := range pieces {
		if _, err := w.Write(piece); err != nil {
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
