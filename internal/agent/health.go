package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"syscall"
	"time"
)

const (
	// probeTimeout is long, as SGLang's /health generates a token.
	probeTimeout = 10 * time.Second
	// failuresToUnready keeps one slow or bad answer from moving traffic.
	failuresToUnready = 3
)

// port is what one request showed of a listening socket.
type port int

const (
	portUnknown port = iota // A timeout proves nothing.
	portOpen
	portClosed
)

func portAfter(err error) port {
	switch {
	case err == nil:
		return portOpen
	case errors.Is(err, syscall.ECONNREFUSED):
		return portClosed
	default:
		return portUnknown
	}
}

// newProbeClient uses no proxy, and a new connection each time, so that a closed
// port is seen as one.
func newProbeClient() *http.Client {
	return &http.Client{Timeout: probeTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
}

// health follows an engine's health URL.
type health struct {
	client   *http.Client
	url      string
	ready    bool
	failures int
}

// check updates h.ready. Its error says why this probe failed.
func (h *health) check(ctx context.Context) (port, error) {
	if h.url == "" {
		h.ready = true
		return portUnknown, nil
	}
	status, _, err := get(ctx, h.client, h.url)
	seen := portAfter(err)
	if err == nil && status/100 != 2 {
		err = fmt.Errorf("the health URL answered %d", status)
	}
	if err == nil {
		h.ready, h.failures = true, 0
	} else if h.failures++; seen == portClosed || h.failures >= failuresToUnready {
		h.ready = false
	}
	return seen, err
}

func get(ctx context.Context, client *http.Client, url string) (status int, body []byte, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, nil, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, 1<<16))
	return resp.StatusCode, body, err
}
