// Package probe makes the agent's requests to an engine's own servers.
package probe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"time"
)

// maxReplyBytes has room for the metrics of an engine with many DP ranks.
const maxReplyBytes = 16 << 20

// client uses no proxy, and a new connection each time, so that a closed port is seen as one.
// Its timeout is long, as SGLang's /health generates a token.
var client = &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}

// Server is one of an engine's HTTP servers.
type Server struct {
	// Base is the URL that paths are added to.
	Base   string
	APIKey string
}

// Request returns the status and the body of a GET.
func (s Server) Request(ctx context.Context, path string) (status int, body []byte, err error) {
	url := s.Base
	if path != "" {
		url = strings.TrimRight(url, "/") + path
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, nil, err
	}
	if s.APIKey != "" {
		req.Header.Set("Authorization", "Bearer "+s.APIKey)
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	return resp.StatusCode, body, err
}

// Get is Request with an error for any status but 2xx. The error never quotes the body, which may repeat the engine's key.
func (s Server) Get(ctx context.Context, path string) ([]byte, error) {
	status, body, err := s.Request(ctx, path)
	if err == nil && status/100 != 2 {
		err = statusError{status}
	}
	return body, err
}

// GetJSON decodes what Get returns.
func (s Server) GetJSON(ctx context.Context, path string, into any) error {
	body, err := s.Get(ctx, path)
	if err != nil {
		return err
	}
	return json.Unmarshal(body, into)
}

type statusError struct{ status int }

func (e statusError) Error() string { return fmt.Sprintf("the engine answered %d", e.status) }

// StatusOf returns the status that made Get fail, or 0.
func StatusOf(err error) int {
	var e statusError
	errors.As(err, &e)
	return e.status
}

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
	case err == nil || StatusOf(err) != 0:
		return PortOpen
	case errors.Is(err, syscall.ECONNREFUSED):
		return PortClosed
	default:
		return PortUnknown
	}
}
