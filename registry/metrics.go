package registry

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// metrics has no label that a caller can choose, so the series are bounded.
type metrics struct{ registry *Registry }

// Collector returns the replica's Prometheus metrics.
func (r *Registry) Collector() prometheus.Collector { return metrics{r} }

// Describe sends nothing, which tells Prometheus that the series come and go.
func (metrics) Describe(chan<- *prometheus.Desc) {}

func (m metrics) Collect(out chan<- prometheus.Metric) {
	m.registry.store.Durations.Collect(out)
	s := m.registry.ownStatus()
	emit := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("kvregistry_"+name, help, nil, labels), kind, value)
	}
	gauge := func(name, help string, value float64) { emit(prometheus.GaugeValue, name, help, value, nil) }
	for state, n := range s.Engines {
		emit(prometheus.GaugeValue, "engines", "Engines by state, in all namespaces.", float64(n),
			prometheus.Labels{"state": string(state)})
	}
	for kind, n := range m.registry.findingsByKind() {
		emit(prometheus.GaugeValue, "findings", "What kvregistry doctor finds, in all namespaces.",
			float64(n), prometheus.Labels{"code": kind.Code, "severity": string(kind.Severity)})
	}
	var viewBytes int64
	settled := 0.0
	if s.Settled {
		settled = 1
	}
	emit(prometheus.GaugeValue, "build_info", "Always 1.", 1, prometheus.Labels{"version": s.Version})
	gauge("workers", "Registered workers.", float64(s.Workers))
	gauge("leases", "Live leases.", float64(s.Leases))
	gauge("replicas", "Replicas that this one sees, itself included.", float64(s.Replicas))
	gauge("watchers", "Open watches.", float64(s.Watchers))
	gauge("waiting_lookups", "Lookups that wait for an engine.", float64(m.registry.resolver.waiters.size()))
	gauge("in_flight_bytes", "Memory that requests have reserved.", float64(m.registry.capacity.BytesInFlight()))
	m.registry.view.Read(func(state *view.EtcdState) { viewBytes = state.ViewBytes })
	gauge("view_bytes", "Estimated memory of the engines' specs, ranks and history.", float64(viewBytes))
	for class, shed := range m.registry.capacity.Shed() {
		emit(prometheus.CounterValue, "requests_shed_total", "Requests refused because the replica was short of CPU, by class.",
			float64(shed.Total), prometheus.Labels{"class": admission.Class(class).String()})
	}
	for lane, pool := range map[string]admission.Pool{"normal": admission.Writes, "urgent": admission.UrgentWrites} {
		used, waiting := m.registry.capacity.Load(pool)
		emit(prometheus.GaugeValue, "write_slots", "Write slots in use, by lane.", float64(used), prometheus.Labels{"lane": lane})
		emit(prometheus.GaugeValue, "queued_writes", "Writes that wait for a slot, by lane.", float64(waiting),
			prometheus.Labels{"lane": lane})
	}
	usage := m.registry.space.Usage()
	if usage.Quota > 0 {
		gauge("store_bytes", "Space in use in etcd.", float64(usage.InUse))
		gauge("store_quota_bytes", "Quota of etcd.", float64(usage.Quota))
	}
	if usage.OnDisk {
		gauge("disk_spare_bytes", "Free disk of the embedded etcd, less what must stay free.", float64(usage.Disk))
	}
	gauge("settled", "0 while live engines may look absent, incomplete or expired.", settled)
	gauge("stale_seconds", "Time without etcd, or 0.", s.StaleSeconds)
	gauge("cache_entries", "Lookups in the cache.", float64(s.Cache.Entries))
	gauge("cache_bytes", "Size of the cache.", float64(s.Cache.Bytes))
	gauge("cache_max_bytes", "Limit of the cache's size.", float64(s.Cache.MaxBytes))
	counter := func(name, help string, value int64) { emit(prometheus.CounterValue, name, help, float64(value), nil) }
	takeovers, expiries := m.registry.view.Counts()
	counter("takeovers_total", "Boots that replaced an earlier one. Every replica counts each.", takeovers)
	counter("lease_expiries_total", "Leases that lapsed. Every replica counts each.", expiries)
	counter("cache_hits_total", "Lookups served from the cache.", s.Cache.Hits)
	counter("cache_misses_total", "Lookups that needed etcd.", s.Cache.Misses)
}
