// Package monitor asks a running engine whether it can serve, and whether it has work left.
package monitor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"
)

const (
	// failuresToUnready keeps one slow or bad answer from moving traffic.
	failuresToUnready = 3
	// recognizeTries bounds the requests that an engine of no known kind gets.
	recognizeTries = 3
)

// ErrWorkUnknown means that the engine does not tell how much work it has.
var ErrWorkUnknown = errors.New("the engine does not tell its load")

// Options say where an engine answers.
type Options struct {
	Client *http.Client
	// Endpoint is the engine's base URL, if it has one.
	Endpoint string
	// HealthURL is empty for an engine that is always ready.
	HealthURL string
	APIKey    string
	// DeepInterval is the time between the checks that reach past the API server.
	DeepInterval time.Duration
}

// kind is what one kind of engine adds to the health URL.
type kind interface {
	// quick replaces the request to /health. It must cost the engine next to nothing.
	quick(ctx context.Context, at server) error
	// deep returns why an engine that passes quick cannot serve, or "" if it can.
	deep(ctx context.Context, at server) (reason string)
	busy(ctx context.Context, at server) (bool, error)
}

// Monitor follows one engine. Only Check must not be called by two goroutines at once.
type Monitor struct {
	opts     Options
	server   server
	ready    bool
	failures int
	tries    int
	deepDue  time.Time
	checking sync.WaitGroup

	mu          sync.Mutex
	kind        kind
	deepRunning bool
	deepReason  string
}

// Health is the outcome of one Check.
type Health struct {
	Ready bool
	// Reason is set when an engine that answers cannot serve, as when it is asleep.
	Reason string
	// Port is the health URL's.
	Port Port
	// Err says why this probe failed.
	Err error
}

// New returns a Monitor, which must be closed.
func New(opts Options) *Monitor {
	return &Monitor{opts: opts, server: server{opts.Client, strings.TrimRight(opts.Endpoint, "/"), opts.APIKey}}
}

// Close waits for a deep check, which ends with the context of the Check that started it.
func (m *Monitor) Close() { m.checking.Wait() }

// Check probes the engine once.
func (m *Monitor) Check(ctx context.Context) Health {
	if m.opts.HealthURL == "" {
		return Health{Ready: true}
	}
	err := m.probe(ctx)
	h := Health{Port: PortOf(err), Err: err}
	switch {
	case err == nil:
		m.ready, m.failures = true, 0
		m.recognize(ctx)
		h.Reason = m.deepCheck(ctx)
	case h.Port == PortClosed:
		m.ready, m.tries = false, 0
	default:
		m.failures++
		m.ready = m.ready && m.failures < failuresToUnready && !errors.Is(err, errCannotServe)
	}
	if h.Reason != "" {
		h.Err = fmt.Errorf("it is %s", h.Reason)
	}
	h.Ready = m.ready && h.Reason == ""
	return h
}

// DefaultHealthURL is the health URL of an engine for which the operator names none.
func DefaultHealthURL(endpoint string) string { return strings.TrimRight(endpoint, "/") + "/health" }

// usesOwnHealth is false when the operator has named another health URL, which then alone decides.
func (m *Monitor) usesOwnHealth() bool { return m.opts.HealthURL == DefaultHealthURL(m.opts.Endpoint) }

func (m *Monitor) probe(ctx context.Context) error {
	if k := m.known(); k != nil && m.usesOwnHealth() {
		return k.quick(ctx, m.server)
	}
	_, err := server{client: m.opts.Client}.get(ctx, m.opts.HealthURL)
	return err
}

func (m *Monitor) known() kind {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.kind
}

// recognize goes by the engine's routes, as a start script or a sidecar shows no command line.
func (m *Monitor) recognize(ctx context.Context) {
	if m.known() != nil || m.server.base == "" || m.tries == recognizeTries {
		return
	}
	m.tries++
	var found kind
	switch {
	case isVLLM(ctx, m.server):
		found = new(vllm)
	case isSGLang(ctx, m.server):
		found = sglang{}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.kind = found
}

// deepCheck returns the last deep check's reason, and starts the next when it is due.
// That one runs beside the quick checks, as a frozen engine makes it wait.
func (m *Monitor) deepCheck(ctx context.Context) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	k := m.kind
	if k != nil && m.usesOwnHealth() && !m.deepRunning && (m.deepReason != "" || time.Now().After(m.deepDue)) {
		m.deepRunning, m.deepDue = true, time.Now().Add(m.opts.DeepInterval)
		m.checking.Go(func() {
			reason := k.deep(ctx, m.server)
			m.mu.Lock()
			defer m.mu.Unlock()
			m.deepRunning, m.deepReason = false, reason
		})
	}
	return m.deepReason
}

// KnowsWork reports whether the engine is of a kind that tells its load.
func (m *Monitor) KnowsWork() bool { return m.known() != nil }

// HidesCrashes reports whether the engine may exit with 0 after a crash, as vLLM does when its core dies.
func (m *Monitor) HidesCrashes() bool {
	_, is := m.known().(*vllm)
	return is
}

// Busy reports whether requests or untransferred KV are left, at the endpoint or at any
// other that the same process serves. An engine that has stopped listening has none.
func (m *Monitor) Busy(ctx context.Context, otherEndpoints ...string) (bool, error) {
	k := m.known()
	if k == nil {
		return false, ErrWorkUnknown
	}
	for _, endpoint := range append([]string{m.server.base}, otherEndpoints...) {
		at := m.server
		at.base = strings.TrimRight(endpoint, "/")
		busy, err := k.busy(ctx, at)
		if busy || err != nil && PortOf(err) != PortClosed {
			return busy, err
		}
	}
	return false, nil
}
