package learn

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// maxReplyBytes has room for the metrics of an engine with many DP ranks.
const maxReplyBytes = 16 << 20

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
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, strings.TrimRight(s.Endpoint, "/")+path, nil)
	if err != nil {
		return nil, err
	}
	if s.APIKey != "" {
		req.Header.Set("Authorization", "Bearer "+s.APIKey)
	}
	resp, err := s.Client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	switch status := resp.StatusCode; {
	case status == http.StatusOK:
		return io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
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
