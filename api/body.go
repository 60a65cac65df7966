package api

import (
	"bytes"
	"errors"
	"io"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
)

// A body is held as read, decoded, encoded, and as etcd's request.
const bodyCopies = 5

// urgentBody is how much of an urgent request's body needs no claim. Any drain fits.
const urgentBody = 8 << 10

// readBody ignores the content type, as `curl -d` sends a wrong one. It claims
// memory as bytes arrive, so that announcing a large body holds none.
func (s *Server) readBody(c *call) ([]byte, error) {
	r, most := c.Request(), s.opts.MaxRequestBytes
	tooLarge := func() error {
		return engine.OverLimit(engine.CodeTooLarge, engine.LimitRequestBytes,
			"the body is over the limit of %d bytes: spread the workers over several leases, or raise the limit", most)
	}
	if r.ContentLength > most {
		return nil, tooLarge()
	}
	if encoding := r.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return nil, engine.Errorf(engine.CodeInvalid, "Content-Encoding is %.40q: send the JSON uncompressed", encoding)
	}
	if r.ContentLength >= 0 {
		most = r.ContentLength
	}
	var body []byte
	for {
		if len(body) == cap(body) {
			more := min(max(len(body), 64<<10), int(most)+1-len(body))
			if c.class == admission.Exempt && len(body) == 0 {
				more = min(more, urgentBody)
			} else if err := c.ticket.Grow(more * bodyCopies); err != nil {
				return nil, err
			}
			body = slices.Grow(body, more)
		}
		n, err := r.Body.Read(body[len(body):cap(body)])
		body = body[:len(body)+n]
		switch {
		case int64(len(body)) > most:
			return nil, tooLarge()
		case errors.Is(err, io.EOF):
			return body, nil
		case err != nil:
			return nil, engine.Errorf(engine.CodeInvalid,
				"the body broke off after %d bytes, or took over %v (--client-timeout): send it again", len(body), s.opts.ClientTimeout)
		}
	}
}

// decodeBody reads JSON into v. An optional body may be empty.
func (s *Server) decodeBody(c *call, v any, optional bool) error {
	if optional && len(bytes.TrimSpace(c.body)) == 0 {
		return nil
	}
	return engine.Unmarshal(c.body, v, s.opts.Limits)
}
