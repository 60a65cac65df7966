package vllm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// The reasons of an engine whose /health is fine.
const (
	reasonAsleep = "asleep"
	reasonPaused = "paused"
)

// probes go beyond /health, which says only that the engine core's process exists.
type probes struct {
	// steps is the engine's count of scheduler steps at the last deep check.
	steps float64
}

// metrics is a reply of /metrics. Each metric has one series for each DP rank.
type metrics []byte

// series reads each sample by itself, and so as untyped: a proxy or another frontend may leave out
// the TYPE lines, and a line that the parser refuses must not hide the others.
func (m metrics) series(name string) (all []*dto.Metric) {
	for line := range bytes.Lines(m) {
		line = bytes.TrimSpace(line)
		if !bytes.HasPrefix(line, []byte(name)) {
			continue
		}
		parser := expfmt.NewTextParser(model.UTF8Validation)
		if families, err := parser.TextToMetricFamilies(strings.NewReader(string(line) + "\n")); err == nil {
			all = append(all, families[name].GetMetric()...)
		}
	}
	return all
}

func (m metrics) sum(names ...string) (total float64) {
	for _, name := range names {
		for _, series := range m.series(name) {
			if value := series.GetUntyped().GetValue(); value > 0 { // That leaves out NaN.
				total += value
			}
		}
	}
	return total
}

func (m metrics) asleep() bool {
	return slices.ContainsFunc(m.series("vllm:engine_sleep_state"), func(series *dto.Metric) bool {
		awake := func(l *dto.LabelPair) bool { return l.GetName() == "sleep_state" && l.GetValue() == "awake" }
		return slices.ContainsFunc(series.GetLabel(), awake) && series.GetUntyped().GetValue() == 0
	})
}

// Probes implements stock.Kind.
func (Kind) Probes(ctx context.Context, at probe.Server) (stock.Probes, bool) {
	var load map[string]json.RawMessage
	return new(probes), at.GetJSON(ctx, "/load", &load) == nil && load["server_load"] != nil
}

func (*probes) Quick(ctx context.Context, at probe.Server) error {
	_, err := at.Get(ctx, "/health")
	if probe.StatusOf(err) == http.StatusServiceUnavailable {
		return fmt.Errorf("%w: %w", stock.ErrDead, err)
	}
	return err
}

// HidesCrashes is true, as vLLM exits with 0 when its core dies.
func (*probes) HidesCrashes() bool { return true }

// Deep asks the engine core only when that has made no step since the last time, so
// an engine at work pays nothing. An idle one runs one empty forward pass.
func (p *probes) Deep(ctx context.Context, at probe.Server) string {
	text, _ := at.Get(ctx, "/metrics") // With --disable-log-stats the core is always asked.
	before := p.steps
	p.steps = metrics(text).sum("vllm:iteration_tokens_total_count")
	switch {
	case metrics(text).asleep():
		return reasonAsleep
	case p.steps > before:
		return ""
	}
	// Only servers in development mode can be paused, and only they have this route.
	var pause struct {
		Paused bool `json:"is_paused"`
	}
	err := at.GetJSON(ctx, "/is_paused", &pause)
	switch {
	case pause.Paused:
		return reasonPaused
	case errors.Is(err, context.DeadlineExceeded):
		return stock.ReasonStuck
	}
	// The core's time is less than a probe's, so that the server answers first. Releases before 0.35 answer 404.
	body, err := at.Get(ctx, "/health_generate?timeout_s=8")
	if probe.StatusOf(err) != http.StatusServiceUnavailable {
		return ""
	}
	if bytes.Contains(body, []byte(`"sleeping"`)) {
		return reasonAsleep
	}
	return stock.ReasonStuck
}

// Load counts the cache in use too, since a prefill keeps a finished request's blocks until they are fetched.
func (*probes) Load(ctx context.Context, at probe.Server) (stock.Load, error) {
	text, err := at.Get(ctx, "/metrics")
	if err != nil {
		return stock.Load{}, err
	}
	m := metrics(text)
	if len(m.series("vllm:num_requests_running")) == 0 {
		return stock.Load{}, fmt.Errorf("%w: start it without --disable-log-stats", stock.ErrLoadUnknown)
	}
	return stock.Load{
		Busy:     m.sum("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc") > 0,
		Progress: m.sum("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:iteration_tokens_total_sum"),
	}, nil
}
