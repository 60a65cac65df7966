package plan

import (
	"slices"
	"strconv"

	"github.com/google/uuid"
)

const (
	kvParams    = "kv_transfer_params"
	sideChannel = "side_channel"
)

// vllm sets what the legs of all vLLM connectors share, and returns the
// kv_transfer_params of each.
func (r *request) vllm(idPrefix string, order Order) (prefill, decode map[string]any) {
	id := uuid.UUID(r.random[:16])
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80 // version 4, RFC 9562 variant
	r.TransferID, r.Order = idPrefix+id.String(), order
	for _, leg := range []*Leg{&r.Producer, &r.Consumer} {
		leg.Headers["X-Request-Id"] = r.TransferID
		leg.Headers["X-data-parallel-rank"] = strconv.Itoa(leg.DP)
	}
	prefill = map[string]any{"do_remote_decode": true, "do_remote_prefill": false}
	decode = map[string]any{"do_remote_decode": false, "do_remote_prefill": true}
	// The prefill must end on its length limit, or some connectors drop its blocks. /v1/responses reads max_output_tokens.
	r.Producer.Body = map[string]any{kvParams: prefill, "max_tokens": 1, "max_output_tokens": 1, "ignore_eos": true, "stream": false}
	// Each of these would override or contradict the body.
	r.Producer.Remove = []string{"max_completion_tokens", "min_tokens", "stop", "stop_token_ids", "stream_options"}
	r.Consumer.Body[kvParams] = decode
	return prefill, decode
}

// maskStopTokens is for the connectors that drop a stopped prefill's blocks. It
// also covers the stop tokens that the server adds, which a request cannot remove.
func (r *request) maskStopTokens() {
	r.Producer.Body["min_tokens"] = 1
	r.Producer.Remove = slices.DeleteFunc(r.Producer.Remove, func(field string) bool { return field == "min_tokens" })
}

// pull routes a request whose consumer reads the blocks that the producer's reply names.
func (r *request) pull() {
	prefill, decode := r.vllm("xfer-", Sequential)
	for _, key := range []string{"remote_engine_id", "remote_block_ids", "remote_host", "remote_port"} {
		prefill[key] = nil
	}
	r.forwardProducer(decode)
}

// forwardProducer passes the producer's reply on. Its fields override those that nameProducer sets.
func (r *request) forwardProducer(decode map[string]any) {
	r.nameProducer(decode)
	r.Consumer.Forward = []string{kvParams}
}

// nameProducer adds as much as is known of the producer's DP rank.
func (r *request) nameProducer(decode map[string]any) {
	if r.replica.EngineID != "" {
		decode["remote_engine_id"] = r.replica.EngineID
	}
	if port, ok := r.replica.Ports[sideChannel]; ok {
		decode["remote_host"], decode["remote_port"] = r.replica.Host, port
	}
}
