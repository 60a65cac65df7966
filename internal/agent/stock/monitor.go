package stock

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/internal/agent/probe"
)

const (
	// failuresToUnready keeps one slow or bad answer from moving traffic.
	failuresToUnready = 3
	// recognizeTries bounds the requests that an engine of no known kind gets.
	recognizeTries = 3
)

// ReasonStuck is the reason of an engine whose API server answers, and whose core does not.
const ReasonStuck = "not responding"

var (
	// ErrLoadUnknown means that the engine does not tell how much work it has.
	ErrLoadUnknown = errors.New("the engine does not tell its load")
	// ErrNotServing is the engine's own verdict, and so needs no second opinion.
	ErrNotServing = errors.New("the engine says that it does not serve now")
	// ErrDead is such a verdict that will not pass.
	ErrDead = errors.New("the engine says that its core has died")
)

// Probes are what one kind of engine adds to the health URL.
type Probes interface {
	// Quick replaces the request to /health. It must cost the engine next to nothing.
	Quick(ctx context.Context, at probe.Server) error
	// Deep returns why an engine that passes Quick cannot serve, or "" if it can.
	Deep(ctx context.Context, at probe.Server) (reason string)
	Load(ctx context.Context, at probe.Server) (Load, error)
	// HidesCrashes reports whether the engine may exit with 0 after a crash.
	HidesCrashes() bool
}

// Load is the engine's work at one moment.
type Load struct {
	// Busy says that requests or untransferred KV are left.
	Busy bool
	// Progress changes while the engine makes tokens.
	Progress float64
}

// Health is the outcome of one Check.
type Health struct {
	Ready bool
	// Reason is set when an engine that answers cannot serve, as when it is asleep.
	Reason string
	// Port is the health URL's.
	Port probe.Port
	// Err says why this probe failed, and Hung that the cause is not the engine's or an operator's choice.
	Err  error
	Hung bool
	// TellsLoad says that the engine is of a kind that does, and HidesCrashes is that kind's.
	TellsLoad, HidesCrashes bool
}

// Monitor follows one engine. It is not safe for concurrent use.
type Monitor struct {
	Kinds Kinds
	// Server is the engine's endpoint, if it has one.
	Server probe.Server
	// HealthURL is empty for an engine that is always ready.
	HealthURL string
	// DeepInterval is the time between the checks that reach past the API server.
	DeepInterval time.Duration

	probes          Probes
	ready           bool
	failures, tries int
	deepDue         time.Time
	checking        sync.WaitGroup

	mu          sync.Mutex
	deepRunning bool
	deepReason  string
}

// Wait waits for a deep check, which ends with the context of the Check that started it.
func (m *Monitor) Wait() { m.checking.Wait() }

// Check probes the engine once.
func (m *Monitor) Check(ctx context.Context) Health {
	if m.HealthURL == "" {
		return Health{Ready: true}
	}
	err := m.probe(ctx)
	h := Health{Port: probe.PortOf(err), Err: err}
	switch {
	case err == nil:
		m.ready, m.failures = true, 0
		m.recognize(ctx)
		h.Reason = m.deepCheck(ctx)
	case h.Port == probe.PortClosed:
		m.ready, m.tries = false, 0
	default:
		m.failures++
		m.ready = m.ready && m.failures < failuresToUnready && !errors.Is(err, ErrNotServing) && !errors.Is(err, ErrDead)
	}
	if h.Reason != "" {
		h.Err = fmt.Errorf("it is %s", h.Reason)
	}
	h.Ready, h.Hung = m.ready && h.Reason == "", err != nil && !errors.Is(err, ErrNotServing) || h.Reason == ReasonStuck
	h.TellsLoad, h.HidesCrashes = m.probes != nil, m.probes != nil && m.probes.HidesCrashes()
	return h
}

// DefaultHealthURL is the health URL of an engine for which the operator names none.
func DefaultHealthURL(endpoint string) string { return strings.TrimRight(endpoint, "/") + "/health" }

// usesProbes is false when the operator has named another health URL, which then alone decides.
func (m *Monitor) usesProbes() bool {
	return m.probes != nil && m.HealthURL == DefaultHealthURL(m.Server.Base)
}

func (m *Monitor) probe(ctx context.Context) error {
	if m.usesProbes() {
		return m.probes.Quick(ctx, m.Server)
	}
	_, err := probe.Server{Base: m.HealthURL}.Get(ctx, "")
	return err
}

// recognize goes by the engine's routes, as a start script or a sidecar shows no command line.
func (m *Monitor) recognize(ctx context.Context) {
	if m.probes != nil || m.Server.Base == "" || m.tries == recognizeTries {
		return
	}
	m.tries++
	for _, k := range m.Kinds {
		if probes, ok := k.Probes(ctx, m.Server); ok {
			m.probes = probes
			return
		}
	}
}

// deepCheck returns the last deep check's reason, and starts the next when it is due.
// That one runs beside the quick checks, as a frozen engine makes it wait.
func (m *Monitor) deepCheck(ctx context.Context) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.usesProbes() && !m.deepRunning && (m.deepReason != "" || time.Now().After(m.deepDue)) {
		m.deepRunning, m.deepDue = true, time.Now().Add(m.DeepInterval)
		m.checking.Go(func() {
			reason := m.probes.Deep(ctx, m.Server)
			m.mu.Lock()
			defer m.mu.Unlock()
			m.deepRunning, m.deepReason = false, reason
		})
	}
	return m.deepReason
}

// Load asks for the work at the endpoint, and at any other that the same process serves. An engine that has stopped listening has none.
func (m *Monitor) Load(ctx context.Context, otherEndpoints ...string) (total Load, err error) {
	m.recognize(ctx)
	if m.probes == nil {
		return total, ErrLoadUnknown
	}
	for _, endpoint := range append([]string{m.Server.Base}, otherEndpoints...) {
		load, err := m.probes.Load(ctx, probe.Server{Base: endpoint, APIKey: m.Server.APIKey})
		switch {
		case probe.StatusOf(err)/100 == 4: // The engine lacks the route, or guards it with a key that we lack.
			return total, fmt.Errorf("%w: %w", ErrLoadUnknown, err)
		case err != nil && probe.PortOf(err) != probe.PortClosed:
			return total, err
		}
		total = Load{total.Busy || load.Busy, total.Progress + load.Progress}
	}
	return total, nil
}
