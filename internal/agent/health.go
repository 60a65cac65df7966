package agent

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

const (
	// probeTimeout is long, as SGLang's /health generates a token.
	probeTimeout = 10 * time.Second
	// failuresToUnready keeps one slow or bad answer from moving traffic.
	failuresToUnready = 3
	maxProbeBytes     = 1 << 16
)

// portState says whether something listens on a port, judged by one request to it.
type portState int

const (
	portUnknown portState = iota // After a timeout, or any error but a refused connection.
	portOpen
	portClosed
)

func portStateOf(err error) portState {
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
func (h *health) check(ctx context.Context) (portState, error) {
	if h.url == "" {
		h.ready = true
		return portUnknown, nil
	}
	status, _, err := mirror.Get(ctx, h.client, h.url, maxProbeBytes)
	seen := portStateOf(err)
	if err == nil && status/100 != 2 {
		err = fmt.Errorf("the health URL answered %d", status)
	}
	if err == nil {
		h.ready, h.failures = true, 0
		return seen, nil
	}
	h.failures++
	if seen == portClosed || h.failures >= failuresToUnready {
		h.ready = false
	}
	return seen, err
}
