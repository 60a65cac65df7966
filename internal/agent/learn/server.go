package learn

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/kvregistry/kvregistry/internal/agent/fetch"
)

var (
	// ErrNeedsKey means that asking again will not help.
	ErrNeedsKey = errors.New("the engine's API key is missing or wrong: set KVREGISTRY_ENGINE_API_KEY")

	errOtherKind = errors.New("the server has no such route")
)

// Server is an engine's API server.
type Server struct {
	Client   *http.Client
	Endpoint string
	APIKey   string
}

// get never quotes a reply, which may repeat the engine's key.
func (s Server) get(ctx context.Context, path string) ([]byte, error) {
	status, body, err := fetch.Get(ctx, s.Client, strings.TrimRight(s.Endpoint, "/")+path, s.APIKey)
	switch {
	case err != nil, status == http.StatusOK:
		return body, err
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return nil, fmt.Errorf("%s answered %d: %w", path, status, ErrNeedsKey)
	case status < http.StatusInternalServerError && status != http.StatusTooManyRequests, status == http.StatusNotImplemented:
		return nil, errOtherKind
	default:
		return nil, fmt.Errorf("%s answered %d", path, status)
	}
}

func (s Server) getJSON(ctx context.Context, path string, into any) error {
	body, err := s.get(ctx, path)
	if err == nil && json.Unmarshal(body, into) != nil {
		return errOtherKind
	}
	return err
}

// optional is for a route that some releases or settings lack.
func optional(err error) error {
	if errors.Is(err, errOtherKind) {
		return nil
	}
	return err
}
