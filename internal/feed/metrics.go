package feed

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kvregistry/kvregistry/client"
)

// stuckAfter is far beyond any step that waits only for timeouts.
const stuckAfter = 5 * time.Minute

// Metrics serves one feed's /metrics and /healthz. No label holds anything that an engine chooses.
type Metrics struct {
	http.Handler
	fed, held, kept, problems, connected, settled prometheus.Gauge
	failedCalls                                   *prometheus.CounterVec
	// stepStarted is nil between steps.
	stepStarted atomic.Pointer[time.Time]
}

// NewMetrics returns the metrics of a feed that has not started.
func NewMetrics() *Metrics {
	all := prometheus.NewRegistry()
	all.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	gauge := func(name, help string) prometheus.Gauge {
		return promauto.With(all).NewGauge(prometheus.GaugeOpts{Name: "kvregistry_feed_" + name, Help: help})
	}
	mux := http.NewServeMux()
	m := &Metrics{
		Handler:   mux,
		fed:       gauge("workers_fed", "Workers that the router should have, with those kept on probes."),
		held:      gauge("workers_held", "Ready workers that are held back, as they cannot pair with those that are fed, or fail real requests."),
		kept:      gauge("workers_kept", "Workers whose leases have lapsed, and that stay while they answer probes."),
		problems:  gauge("problems", "Warnings in the log that still hold."),
		connected: gauge("registry_connected", "1 while the feed has a watch on the registry."),
		settled:   gauge("registry_settled", "1 while the feed has a watch on a settled registry."),
		failedCalls: promauto.With(all).NewCounterVec(prometheus.CounterOpts{
			Name: "kvregistry_feed_router_calls_failed_total", Help: "Calls that the router refused or did not answer.",
		}, []string{"method"}),
	}
	// An alert on an increase misses the first step of a series that starts at 1.
	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPatch, http.MethodDelete} {
		m.failedCalls.WithLabelValues(method)
	}
	mux.Handle("GET /metrics", promhttp.HandlerFor(all, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", m.health)
	return m
}

// health fails only for what a restart of the feed could mend, so not for the registry or the router.
func (m *Metrics) health(w http.ResponseWriter, _ *http.Request) {
	if started := m.stepStarted.Load(); started != nil && time.Since(*started) > stuckAfter {
		http.Error(w, fmt.Sprintf("one check of the router has taken over %v", stuckAfter), http.StatusServiceUnavailable)
		return
	}
	_, _ = fmt.Fprintln(w, "ok")
}

func (m *Metrics) startStep() { m.stepStarted.Store(new(time.Now())) }

func (m *Metrics) endStep(problems int) {
	m.stepStarted.Store(nil)
	m.problems.Set(float64(problems))
}

func (m *Metrics) setWorkers(r Report) {
	held := map[string]bool{}
	for _, e := range r.LeftOut {
		if e.Kind == Held || e.Kind == Failed {
			held[e.URL] = true
		}
	}
	m.fed.Set(float64(r.Fed))
	m.held.Set(float64(len(held)))
	m.kept.Set(float64(r.Kept))
}

func (m *Metrics) setRegistry(s client.TableStatus) {
	number := map[bool]float64{true: 1}
	m.connected.Set(number[s.Connected])
	m.settled.Set(number[s.Settled])
}

// CountFailedCall notes a call that the router refused or did not answer.
func (m *Metrics) CountFailedCall(method string) { m.failedCalls.WithLabelValues(method).Inc() }
