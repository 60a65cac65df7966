package monitor

import (
	"context"
	"net/http"
)

// sglang is an SGLang server. It needs no deep check, as its own watchdog ends a scheduler that hangs.
type sglang struct{}

// sglangLoads is the reply of /v1/loads, with an entry for each DP rank.
type sglangLoads struct {
	Loads []struct {
		Running    int `json:"num_running_reqs"`
		Waiting    int `json:"num_waiting_reqs"`
		Unreceived int `json:"num_unreceived_reqs"`
		Transfers  struct {
			Bootstrapping int `json:"prefill_bootstrap_queue_reqs"`
			Sending       int `json:"prefill_inflight_queue_reqs"`
			Allocating    int `json:"decode_prealloc_queue_reqs"`
			Receiving     int `json:"decode_transfer_queue_reqs"`
			Retracted     int `json:"decode_retracted_queue_reqs"`
		} `json:"disaggregation"`
	} `json:"loads"`
}

func isSGLang(ctx context.Context, at server) bool {
	var reply sglangLoads
	err := at.getJSON(ctx, "/v1/loads", &reply)
	if statusOf(err) == http.StatusUnauthorized {
		_, err = at.get(ctx, "/ready")
		return err == nil
	}
	return reply.Loads != nil
}

// quick prefers /ready, since /health generates a token. SGLang 0.5.10 has only /health.
func (sglang) quick(ctx context.Context, at server) error {
	err := at.expectOK(ctx, "/ready")
	if statusOf(err) == http.StatusNotFound {
		_, err = at.get(ctx, "/health")
	}
	return err
}

func (sglang) deep(context.Context, server) string { return "" }

func (sglang) busy(ctx context.Context, at server) (bool, error) {
	var reply sglangLoads
	if err := at.getJSON(ctx, "/v1/loads", &reply); err != nil {
		return false, workError(err)
	}
	requests := 0
	for _, l := range reply.Loads {
		t := l.Transfers
		requests += l.Running + l.Waiting + l.Unreceived + t.Bootstrapping + t.Sending + t.Allocating + t.Receiving + t.Retracted
	}
	return requests > 0, nil
}
