package api

import (
	"io"
	"net/http"
	"strconv"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry"
)

const (
	// batchBytes is how much of a long list goes to the kernel at once.
	batchBytes = 64 << 10

	listStart = `{"engines":[`
)

func listEnd(settled bool) string { return `],"settled":` + strconv.FormatBool(settled) + `}` }

func (s *Server) list(c *call) error {
	engines, freshness, err := s.engines(c)
	if err != nil {
		return err
	}
	size := len(listStart) + max(len(engines)-1, 0) + len(listEnd(freshness.Settled)) + len(newline)
	for _, e := range engines {
		size += e.FullSize()
	}
	writeHeader(c, http.StatusOK, "application/json", size)
	s.writeList(c, c.Response(), engines, freshness.Settled, registry.Full)
	_, _ = c.Response().Write(newline)
	return nil
}

// writeList writes an engine.List from the view's own bytes.
func (s *Server) writeList(c *call, w io.Writer, engines []registry.Engine, settled bool, projection registry.Projection) {
	encode := func(e registry.Engine) []byte { return e.Encode(projection) }
	costly := func(e registry.Engine) bool { return projection == registry.Full && e.Truncated() }
	_, _ = io.WriteString(w, listStart)
	s.writeEach(c, w, engines, encode, costly)
	_, _ = io.WriteString(w, listEnd(settled))
}

// writeEach writes engines with commas between them, a batch at a time, so that a slow client holds little
// memory. A batch with a costly engine takes a core. A failed write fails all later writes.
func (s *Server) writeEach(
	c *call, w io.Writer, engines []registry.Engine, encode func(registry.Engine) []byte, costly func(registry.Engine) bool,
) {
	var batch []byte
	s.extendWriteDeadline(c)
	for next := 0; next < len(engines); batch = batch[:0] {
		working := false
		for ; next < len(engines) && len(batch) < batchBytes; next++ {
			if !working && costly(engines[next]) {
				// The reply has begun, so it goes on without a core rather than be refused.
				_, working = c.ticket.Start(c.ctx, admission.Cost{Pool: admission.Cores}), true
			}
			if next > 0 {
				batch = append(batch, ',')
			}
			batch = append(batch, encode(engines[next])...)
		}
		if working {
			c.ticket.Yield()
			s.extendWriteDeadline(c)
		}
		if _, err := w.Write(batch); err != nil {
			return
		}
	}
}
