package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"syscall"

	"github.com/kvregistry/kvregistry/internal/agent/fetch"
)

// errCannotServe marks an answer that needs no second opinion.
var errCannotServe = errors.New("the engine says that it cannot serve")

// Port says whether something listens on a port, judged by one request to it.
type Port int

// The states of a port. It is unknown after a timeout, or any error but a refused connection.
const (
	PortUnknown Port = iota
	PortOpen
	PortClosed
)

// PortOf judges a port by the error of a request.
func PortOf(err error) Port {
	switch {
	case err == nil || statusOf(err) != 0:
		return PortOpen
	case errors.Is(err, syscall.ECONNREFUSED):
		return PortClosed
	default:
		return PortUnknown
	}
}

// statusError is an answer other than 2xx.
type statusError struct{ status int }

func (e statusError) Error() string { return fmt.Sprintf("the engine answered %d", e.status) }

// statusOf returns the status of a statusError, or 0.
func statusOf(err error) int {
	var e statusError
	errors.As(err, &e)
	return e.status
}

// server is an engine's API server.
type server struct {
	client *http.Client
	base   string
	apiKey string
}

// get returns the body with a statusError too.
func (s server) get(ctx context.Context, path string) ([]byte, error) {
	status, body, err := fetch.Get(ctx, s.client, s.base+path, s.apiKey)
	if err == nil && status/100 != 2 {
		err = statusError{status}
	}
	return body, err
}

func (s server) getJSON(ctx context.Context, path string, into any) error {
	body, err := s.get(ctx, path)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, into)
}

// expectOK is for a route whose 503 is the engine's own verdict, and no passing fault.
func (s server) expectOK(ctx context.Context, path string) error {
	_, err := s.get(ctx, path)
	if statusOf(err) == http.StatusServiceUnavailable {
		return fmt.Errorf("%w: %w", errCannotServe, err)
	}
	return err
}

// workError tells a route that this engine lacks, or guards with a key that we lack, from a passing fault.
func workError(err error) error {
	if status := statusOf(err); status/100 == 4 {
		return fmt.Errorf("%w: %w", ErrWorkUnknown, err)
	}
	return err
}
