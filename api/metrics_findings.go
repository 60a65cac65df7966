package api

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// findingMetrics names namespaces and models, so unlike /metrics it needs a token, and has only that token's namespaces.
func (s *Server) findingMetrics(c *call) error {
	include, err := c.selectedNamespaces()
	if err != nil {
		return err
	}
	findings := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kvregistry_namespace_findings",
		Help: "What kvregistry doctor finds, by namespace and model. A series ends with its findings.",
	}, []string{"namespace", "model", "code", "severity"})
	for kind, n := range s.registry.FindingsByModel(include) {
		findings.WithLabelValues(kind.Namespace, kind.Model, kind.Code, string(kind.Severity)).Set(float64(n))
	}
	own := prometheus.NewRegistry()
	own.MustRegister(findings)
	promhttp.HandlerFor(own, promhttp.HandlerOpts{}).ServeHTTP(c.Response(), c.Request())
	return nil
}
