package sglang

import (
	"context"
	"fmt"
	"net/http"

	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// probes has no deep check, as SGLang's own watchdog ends a scheduler that hangs.
type probes struct{}

// loads is the reply of /v1/loads, with an entry for each DP rank.
type loads struct {
	Loads []struct {
		Running    int `json:"num_running_reqs"`
		Waiting    int `json:"num_waiting_reqs"`
		Unreceived int `json:"num_unreceived_reqs"`
		// The next three change while the engine makes tokens. The first of the moments counts its decode steps.
		Cached    float64   `json:"num_used_tokens"`
		Prefilled float64   `json:"total_prefill_uncached_tokens"`
		Moments   []float64 `json:"decode_moments"`
		Transfers struct {
			Bootstrapping int `json:"prefill_bootstrap_queue_reqs"`
			Sending       int `json:"prefill_inflight_queue_reqs"`
			Allocating    int `json:"decode_prealloc_queue_reqs"`
			Receiving     int `json:"decode_transfer_queue_reqs"`
			Retracted     int `json:"decode_retracted_queue_reqs"`
		} `json:"disaggregation"`
	} `json:"loads"`
}

// Probes implements stock.Kind.
func (Kind) Probes(ctx context.Context, at probe.Server) (stock.Probes, bool) {
	var reply loads
	err := at.GetJSON(ctx, "/v1/loads", &reply)
	if probe.StatusOf(err) == http.StatusUnauthorized {
		_, err = at.Get(ctx, "/ready")
		return probes{}, err == nil
	}
	return probes{}, reply.Loads != nil
}

// Quick prefers /ready, since /health generates a token. SGLang 0.5.10 has only /health.
func (probes) Quick(ctx context.Context, at probe.Server) error {
	_, err := at.Get(ctx, "/ready")
	switch probe.StatusOf(err) {
	case http.StatusServiceUnavailable:
		return fmt.Errorf("%w: %w", stock.ErrNotServing, err)
	case http.StatusNotFound:
		_, err = at.Get(ctx, "/health")
	}
	return err
}

func (probes) Deep(context.Context, probe.Server) string { return "" }

func (probes) HidesCrashes() bool { return false }

func (probes) Load(ctx context.Context, at probe.Server) (load stock.Load, err error) {
	var reply loads
	if err := at.GetJSON(ctx, "/v1/loads", &reply); err != nil {
		return load, err
	}
	for _, l := range reply.Loads {
		t := l.Transfers
		load.Busy = load.Busy || l.Running+l.Waiting+l.Unreceived+t.Bootstrapping+t.Sending+t.Allocating+t.Receiving+t.Retracted > 0
		load.Progress += l.Cached + l.Prefilled
		if len(l.Moments) > 0 {
			load.Progress += l.Moments[0]
		}
	}
	return load, nil
}
