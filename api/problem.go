package api

import (
	"cmp"
	"errors"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/kvregistry/kvregistry/api/internal/wire"
	"github.com/kvregistry/kvregistry/engine"
)

func statusOf(code engine.Code) int {
	switch code {
	case engine.CodeInvalid:
		return http.StatusBadRequest
	case engine.CodeUnauthenticated:
		return http.StatusUnauthorized
	case engine.CodeForbidden:
		return http.StatusForbidden
	case engine.CodeNotFound, engine.CodeLeaseNotFound:
		return http.StatusNotFound
	case engine.CodeSuperseded, engine.CodeVersionChanged, engine.CodeIncomplete, engine.CodeRankConflict, engine.CodeSpecConflict,
		engine.CodeNotRoutable:
		return http.StatusConflict
	case engine.CodeDown:
		return http.StatusGone
	case engine.CodeTooLarge:
		return http.StatusRequestEntityTooLarge
	case engine.CodeIncompatible:
		return http.StatusUnprocessableEntity
	case engine.CodeRateLimited:
		return http.StatusTooManyRequests
	case engine.CodeStoreFull:
		return http.StatusInsufficientStorage
	default:
		return http.StatusServiceUnavailable
	}
}

// refuse answers with err, and returns its code.
func (s *Server) refuse(c echo.Context, err error) engine.Code {
	e := s.problemOf(c, err)
	writeProblem(c, statusOf(e.Code), e)
	return e.Code
}

// problemOf returns err as the caller is to see it.
func (s *Server) problemOf(c echo.Context, err error) *engine.Error {
	e, ok := errors.AsType[*engine.Error](err)
	if !ok {
		s.refusals.Error().Err(err).Str("route", c.Path()).Msg("a request failed")
		e = engine.Errorf(engine.CodeUnavailable, "the request failed inside the server (%v): try again", err)
	}
	if e.Limit != "" {
		s.metrics.limits.WithLabelValues(string(e.Limit)).Inc()
		e = new(*e) // Lookups that shared a read of etcd share its error.
		e.Detail += " (--" + string(e.Limit) + ")"
	}
	return e
}

// unrouted answers what echo's router and the routes outside the table refuse.
func (s *Server) unrouted(err error, c echo.Context) {
	switch {
	case errors.Is(err, echo.ErrMethodNotAllowed):
		writeProblem(c, http.StatusMethodNotAllowed, engine.Errorf(engine.CodeInvalid, "the method is %.20s: this path takes %s",
			c.Request().Method, c.Response().Header().Get("Allow")))
	case errors.Is(err, echo.ErrNotFound):
		writeProblem(c, http.StatusNotFound, engine.Errorf(engine.CodeNotFound,
			"no route has this path: engines are under /v1/namespaces/{namespace}/engines, and /openapi.json lists every route"))
	default:
		s.refuse(c, err)
	}
}

func writeProblem(c echo.Context, status int, e *engine.Error) {
	if c.Response().Committed {
		return
	}
	header := c.Response().Header()
	switch status {
	case http.StatusUnauthorized:
		header.Set("WWW-Authenticate", `Bearer realm="kvregistry"`)
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		header.Set("Retry-After", cmp.Or(header.Get("Retry-After"), "1"))
	}
	problem := wire.Problem{Type: "about:blank", Title: http.StatusText(status), Status: status, Error: *e}
	body, _ := encode(problem) // It is only text and numbers.
	write(c, status, "application/problem+json", body, newline)
}
