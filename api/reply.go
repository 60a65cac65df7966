package api

import (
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

// Replies above this size count towards the memory in flight, as a slow client can hold them.
const largeReply = 256 << 10

var (
	newline = []byte("\n")
	comma   = []byte(",")
)

func encode(v any) ([]byte, error) {
	return json.Marshal(v, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
}

// reply sends a value as JSON.
func (s *Server) reply(c *call, v any) error {
	body, err := encode(v)
	if err != nil {
		return err
	}
	return s.send(c, body, newline)
}

// send writes pieces of encoded JSON as one reply, without joining them.
func (s *Server) send(c *call, pieces ...[]byte) error {
	if size := sizeOf(pieces); size > largeReply {
		if err := s.reserve(c, int64(size)); err != nil {
			return err
		}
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
	w, size := c.Response(), sizeOf(pieces)
	joinWrites(c.Request(), size)
	// With a length, net/http does not chunk, which halves the cost of a large reply.
	values := []string{contentType, strconv.Itoa(size), "no-store"}
	header := w.Header()
	header["Content-Type"], header["Content-Length"], header["Cache-Control"] = values[0:1:1], values[1:2:2], values[2:]
	w.WriteHeader(status)
	for _, piece := range pieces {
		if _, err := w.Write(piece); err != nil {
			return // The client has gone.
		}
	}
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

// listPieces is the JSON of an engine.List.
func listPieces(engines []registry.Engine, settled bool) [][]byte {
	pieces := append(make([][]byte, 0, 2*len(engines)+3), []byte(`{"engines":[`))
	for i, e := range engines {
		if i > 0 {
			pieces = append(pieces, comma)
		}
		pieces = append(pieces, e.JSON())
	}
	return append(pieces, []byte(`],"settled":`+strconv.FormatBool(settled)+`}`))
}
