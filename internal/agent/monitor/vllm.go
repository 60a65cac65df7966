package monitor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// The reasons of an engine whose /health is fine.
const (
	reasonAsleep = "asleep"
	reasonPaused = "paused"
	reasonStuck  = "not responding"
)

// vllm is a vLLM server. Its /health says only that the engine core's process exists.
type vllm struct {
	// steps is the engine's count of scheduler steps at the last deep check.
	steps uint64
}

// vllmMetrics are the series of /metrics by name, each with one entry for each DP rank.
type vllmMetrics map[string]*dto.MetricFamily

func readVLLMMetrics(ctx context.Context, at server) (vllmMetrics, error) {
	body, err := at.get(ctx, "/metrics")
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(bytes.NewReader(body))
}

func (m vllmMetrics) sum(gauges ...string) (total float64) {
	for _, name := range gauges {
		for _, series := range m[name].GetMetric() {
			total += series.GetGauge().GetValue()
		}
	}
	return total
}

func (m vllmMetrics) steps() (total uint64) {
	for _, series := range m["vllm:iteration_tokens_total"].GetMetric() {
		total += series.GetHistogram().GetSampleCount()
	}
	return total
}

func (m vllmMetrics) asleep() bool {
	return slices.ContainsFunc(m["vllm:engine_sleep_state"].GetMetric(), func(series *dto.Metric) bool {
		awake := func(l *dto.LabelPair) bool { return l.GetName() == "sleep_state" && l.GetValue() == "awake" }
		return slices.ContainsFunc(series.GetLabel(), awake) && series.GetGauge().GetValue() == 0
	})
}

func isVLLM(ctx context.Context, at server) bool {
	var load map[string]json.RawMessage
	return at.getJSON(ctx, "/load", &load) == nil && load["server_load"] != nil
}

func (*vllm) quick(ctx context.Context, at server) error { return at.expectOK(ctx, "/health") }

// deep asks the engine core only when that has made no step since the last time, so
// an engine at work pays nothing. An idle one runs one empty forward pass.
func (v *vllm) deep(ctx context.Context, at server) string {
	metrics, _ := readVLLMMetrics(ctx, at) // With --disable-log-stats the core is always asked.
	before := v.steps
	v.steps = metrics.steps()
	switch {
	case metrics.asleep():
		return reasonAsleep
	case v.steps > before:
		return ""
	}
	// Only servers in development mode can be paused, and only they have this route.
	var pause struct {
		Paused bool `json:"is_paused"`
	}
	err := at.getJSON(ctx, "/is_paused", &pause)
	switch {
	case pause.Paused:
		return reasonPaused
	case errors.Is(err, context.DeadlineExceeded):
		return reasonStuck
	}
	// The core's time is less than a probe's, so that the server answers first. Releases before 0.35 answer 404.
	body, err := at.get(ctx, "/health_generate?timeout_s=8")
	if statusOf(err) != http.StatusServiceUnavailable {
		return ""
	}
	if bytes.Contains(body, []byte(`"sleeping"`)) {
		return reasonAsleep
	}
	return reasonStuck
}

// busy counts the cache in use too, since a prefill keeps a finished request's blocks until they are fetched.
func (*vllm) busy(ctx context.Context, at server) (bool, error) {
	metrics, err := readVLLMMetrics(ctx, at)
	if err != nil {
		return false, workError(err)
	}
	if metrics["vllm:num_requests_running"] == nil {
		return false, fmt.Errorf("%w: start it without --disable-log-stats", ErrWorkUnknown)
	}
	return metrics.sum("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc") > 0, nil
}
