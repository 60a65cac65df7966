package api

import (
	"net/http"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry"
)

type metrics struct {
	handler   http.Handler
	requests  *prometheus.CounterVec
	durations *prometheus.HistogramVec
	conflicts *prometheus.CounterVec
	limits    *prometheus.CounterVec
	watchLag  prometheus.Histogram
	cutOffs   prometheus.Counter
}

func newMetrics(r *registry.Registry, connections *admission.Connections, lostLogLines func() int64) *metrics {
	all := prometheus.NewRegistry()
	all.MustRegister(r.Collector(), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	add, buckets := promauto.With(all), prometheus.ExponentialBuckets(0.0001, 3, 12)
	m := &metrics{
		handler: promhttp.HandlerFor(all, promhttp.HandlerOpts{MaxRequestsInFlight: 4}),
		requests: add.NewCounterVec(prometheus.CounterOpts{
			Name: "kvregistry_requests_total", Help: "Requests by operation, and by error code or ok.",
		}, []string{"operation", "code"}),
		durations: add.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kvregistry_request_duration_seconds", Help: "Time to answer, waits included and watches not.", Buckets: buckets,
		}, []string{"operation"}),
		conflicts: add.NewCounterVec(prometheus.CounterOpts{
			Name: "kvregistry_conflicts_total", Help: "Registrations refused for another process's or boot's sake.",
		}, []string{"code"}),
		limits: add.NewCounterVec(prometheus.CounterOpts{
			Name: "kvregistry_limit_refusals_total", Help: "Requests refused by a limit, by its flag.",
		}, []string{"limit"}),
		watchLag: add.NewHistogram(prometheus.HistogramOpts{
			Name: "kvregistry_watch_lag_seconds", Help: "Time from a change in the replica's view to its delivery.", Buckets: buckets,
		}),
		cutOffs: add.NewCounter(prometheus.CounterOpts{Name: "kvregistry_watchers_cut_off_total", Help: "Watchers that were too slow."}),
	}
	add.NewGaugeFunc(prometheus.GaugeOpts{Name: "kvregistry_connections", Help: "Open connections."}, func() float64 {
		open, _ := connections.Counts()
		return float64(open)
	})
	add.NewCounterFunc(prometheus.CounterOpts{
		Name: "kvregistry_connections_shed_total", Help: "Idle or unauthenticated connections that were closed to make room.",
	}, func() float64 {
		_, shed := connections.Counts()
		return float64(shed)
	})
	add.NewCounterFunc(prometheus.CounterOpts{
		Name: "kvregistry_log_lines_lost_total", Help: "Log lines that nothing read in time.",
	}, func() float64 {
		if lostLogLines == nil {
			return 0
		}
		return float64(lostLogLines())
	})
	// An alert on an increase misses the first step of a series that starts at 1.
	for _, code := range conflictCodes {
		m.conflicts.WithLabelValues(string(code))
	}
	for _, shared := range []engine.Limit{
		engine.LimitConnections, engine.LimitInFlightBytes, engine.LimitViewBytes, engine.LimitWrites, engine.LimitFreeDisk,
		engine.LimitQuota,
	} {
		m.limits.WithLabelValues(string(shared))
	}
	return m
}

// observer looks its labels up once, and not for each request.
func (m *metrics) observer(operation string) func(code engine.Code, began time.Time) {
	ok := m.requests.WithLabelValues(operation, "ok")
	var duration prometheus.Observer = prometheus.ObserverFunc(func(float64) {})
	if operation != "watch" && operation != "follow" {
		duration = m.durations.WithLabelValues(operation)
	}
	return func(code engine.Code, began time.Time) {
		duration.Observe(time.Since(began).Seconds())
		if code == "" {
			ok.Inc()
		} else {
			m.requests.WithLabelValues(operation, string(code)).Inc()
		}
	}
}

// scrape needs no token: the metrics are totals, and name no namespace or engine.
func (s *Server) scrape(c echo.Context) error {
	if s.opts.Authenticate == nil {
		if err := s.checkBrowser(c.Request()); err != nil {
			return err
		}
	}
	s.metrics.handler.ServeHTTP(c.Response(), c.Request())
	return nil
}
