package plan_test

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

const callback = "http://192.0.2.1:8000/v1/metaserver"

// summary is a ready engine. DP rank n is "<name>_dp<n>" at 192.0.2.1n:560n.
func summary(name string, s *engine.Spec) *engine.Summary {
	e := &engine.Summary{Name: name, BootID: "boot-of-" + name, State: engine.Ready, Spec: *s}
	e.Endpoint = "http://" + name + ".example:8000"
	e.Bootstrap = &engine.HostPort{Host: name + ".example", Port: 8998}
	for dp := range s.Parallel.WithDefaults().DP {
		e.Replicas = append(e.Replicas, engine.Replica{
			DP: dp, EngineID: fmt.Sprintf("%s_dp%d", name, dp), Host: fmt.Sprintf("192.0.2.%d", 10+dp),
			Ports: map[string]int{"side_channel": 5600 + dp},
		})
	}
	return e
}

func summaries(shared, producer, consumer string) (p, c *engine.Summary) {
	from, to := specs(shared, producer, consumer)
	return summary("p", from), summary("d", to)
}

// object parses JSON, so that expectations are written as they go on the wire.
func object(t testing.TB, text string) map[string]any {
	t.Helper()
	var o map[string]any
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return o
}

func checkJSON(t *testing.T, what string, got any, want string) {
	t.Helper()
	text, err := json.Marshal(got)
	testkit.Check(t, err)
	if diff := cmp.Diff(object(t, want), object(t, string(text))); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestEachConnectorGetsTheRequestsThatItExpects(t *testing.T) {
	const (
		whole = `"prompt": "hi", "max_tokens": 50, "max_completion_tokens": 50, "min_tokens": 9, "stream": true, "stream_options": {},
			"max_output_tokens": 50, "stop": ["."], "stop_token_ids": [7], "ignore_eos": false`
		request = "{" + whole + "}"
		uuid    = "00010203-0405-4607-8809-0a0b0c0d0e0f"
		prefill = `"prompt": "hi", "max_tokens": 1, "max_output_tokens": 1, "ignore_eos": true, "stream": false,
			"kv_transfer_params": {"do_remote_decode": true, "do_remote_prefill": false`
		decode = whole + `, "kv_transfer_params": {"do_remote_decode": false, "do_remote_prefill": true`
		nulls  = `, "remote_engine_id": null, "remote_block_ids": null, "remote_host": null, "remote_port": null}`
		named  = `, "remote_engine_id": "p_dp2", "remote_host": "192.0.2.12", "remote_port": 5602`
		room   = whole + `, "bootstrap_host": "p.example", "bootstrap_port": 8998, "bootstrap_room": 34`
	)
	for _, test := range []struct {
		connector, id      string
		order              plan.Order
		producer, consumer string
	}{
		{"generic", "xfer-" + uuid, "sequential", prefill + `, "transfer_id": "ID"}`, decode + named + `, "transfer_id": "ID", "remote_block_ids": [[7]]}`},
		{"nixl", "xfer-" + uuid, "sequential", prefill + nulls, decode + named + `, "remote_block_ids": [[7]]}`},
		{"nixl-push", "xfer-" + uuid, "concurrent", prefill + `, "transfer_id": "ID"}`,
			decode + named + `, "transfer_id": "ID", "remote_request_id": "ID", "tp_size": 4, "pp_size": 1}`},
		{"mooncake", "xfer-" + uuid, "concurrent", prefill + `, "transfer_id": "ID"}, "min_tokens": 1`,
			decode + `, "transfer_id": "ID", "remote_engine_id": "p_dp2", "remote_bootstrap_addr": "http://p.example:8998"}`},
		{"mooncake-pull", "xfer-" + uuid, "concurrent", prefill + `, "transfer_id": "ID"}, "min_tokens": 1`,
			decode + `, "transfer_id": "ID", "remote_engine_id": "p_dp2", "remote_bootstrap_addr": "http://p.example:8998"}`},
		{"flagcx", "fgx-" + uuid, "concurrent", prefill + `, "transfer_id": "ID"}, "min_tokens": 1`,
			decode + `, "transfer_id": "ID", "remote_host": "192.0.2.12", "remote_port": 5602, "remote_tp_size": 4}`},
		{"ascend", "xfer-" + uuid, "sequential", prefill + nulls + `, "min_tokens": 1`, decode + named + `, "remote_block_ids": [[7]]}`},
		{"ascend-hybrid", "xfer-" + uuid, "sequential", prefill + nulls + `, "min_tokens": 1`, decode + named + `, "remote_block_ids": [[7]]}`},
		{"ascend-layerwise", "xfer-" + uuid, "consumer_first", prefill + `, "remote_block_ids": [[7]]}`, decode + `, "metaserver": "` + callback + `"}`},
		{"sglang", "34", "concurrent", room + `, "routed_dp_rank": 2`, room + `, "routed_dp_rank": 1, "disagg_prefill_dp_rank": 2`},
	} {
		t.Run(test.connector, func(t *testing.T) {
			p, c := summaries(test.connector, "dp=4 tp=4", "dp=2 tp=2")
			random, _ := hex.DecodeString("000102030405060708090a0b0c0d0e0f" + "00000006" + "00000003" + "0000000000000007")
			got, err := plan.NewTransfer(p, c, plan.TransferOptions{CallbackURL: callback, Rand: bytes.NewReader(random)})
			testkit.Check(t, err)
			if got.TransferID != test.id || got.Order != test.order || got.Producer.DP != 2 || got.Consumer.DP != 1 {
				t.Errorf("got %s, %s, DP ranks %d and %d", got.TransferID, got.Order, got.Producer.DP, got.Consumer.DP)
			}
			reply := object(t, `{"id": "cmpl-1", "kv_transfer_params": {"remote_block_ids": [[7]]}}`)
			for leg, want := range map[*plan.Leg]string{&got.Producer: test.producer, &got.Consumer: test.consumer} {
				checkJSON(t, "the body for "+leg.Name, leg.Apply(object(t, request), reply), "{"+strings.ReplaceAll(want, "ID", test.id)+"}")
				headers := fmt.Sprintf(`{"X-Request-Id": %q, "X-data-parallel-rank": "%d"}`, test.id, leg.DP)
				if test.connector == "sglang" {
					headers = "{}"
				}
				checkJSON(t, "the headers for "+leg.Name, leg.Headers, headers)
				for _, field := range leg.Remove {
					if _, ok := leg.Body[field]; ok {
						t.Errorf("%s is both set and removed", field)
					}
				}
			}
		})
	}
}

func TestALegAddsTheDPOffsetAndBracketsAnIPv6Host(t *testing.T) {
	p, c := summaries("mooncake", "dp=2 offset=4", "offset=3")
	p.Bootstrap.Host = "2001:db8::1"
	got, err := plan.NewTransfer(p, c, plan.TransferOptions{ProducerDP: new(1)})
	testkit.Check(t, err)
	if got.Producer.DP != 5 || got.Producer.Headers["X-data-parallel-rank"] != "5" {
		t.Errorf("the producer's leg is %+v, want DP rank 5", got.Producer)
	}
	checkJSON(t, "the consumer's leg", got.Consumer, fmt.Sprintf(`{
		"name": "d", "boot_id": "boot-of-d", "endpoint": "http://d.example:8000", "dp": 3, "remove": [], "forward": [],
		"headers": {"X-Request-Id": %[1]q, "X-data-parallel-rank": "3"},
		"body": {"kv_transfer_params": {"do_remote_decode": false, "do_remote_prefill": true, "transfer_id": %[1]q,
			"remote_engine_id": "p_dp1", "remote_bootstrap_addr": "http://[2001:db8::1]:8998"}}}`, got.TransferID))
}

func TestARoomFitsEveryIntegerTypeAndNamesTheProducersRank(t *testing.T) {
	for _, size := range []int{1, 2, 3, 7, 4096} {
		p, c := summaries("sglang", fmt.Sprintf("dp=%d", size), "dp=5")
		var sources []io.Reader
		// The extremes, and the values on either side of where the room wraps.
		wrap := uint64(1<<53-1) / uint64(size)
		for _, n := range []uint64{0, wrap - 2, wrap - 1, wrap, 1 << 63, 1<<64 - 1} {
			random, _ := hex.DecodeString(fmt.Sprintf("%032x%08x%08x%016x", 0, size-1, 0, n))
			sources = append(sources, bytes.NewReader(random))
		}
		random := io.MultiReader(append(sources, rand.NewChaCha8([32]byte{1}))...)
		for range 200 {
			got, err := plan.NewTransfer(p, c, plan.TransferOptions{Rand: random})
			testkit.Check(t, err)
			room := got.Consumer.Body["bootstrap_room"].(int64)
			if room < 1 || room > 1<<53-1 || int(room%int64(size)) != got.Producer.DP || got.Producer.Body["bootstrap_room"] != room {
				t.Fatalf("room %d for DP rank %d of %d", room, got.Producer.DP, size)
			}
			if body := got.Consumer.Body; body["disagg_prefill_dp_rank"] != got.Producer.DP || body["routed_dp_rank"] != got.Consumer.DP {
				t.Fatalf("DP ranks %d and %d gave %v", got.Producer.DP, got.Consumer.DP, body)
			}
		}
	}
}

func TestOmittedDPRanksArePickedApartAndIDsAreFresh(t *testing.T) {
	p, c := summaries("flagcx dp=3", "", "")
	pairs, ids := map[[2]int]bool{}, map[string]bool{}
	const draws = 500 // Missing one of nine pairs by chance is rarer than 1 in 10^24.
	for range draws {
		got, err := plan.NewTransfer(p, c, plan.TransferOptions{})
		testkit.Check(t, err)
		pairs[[2]int{got.Producer.DP, got.Consumer.DP}], ids[got.TransferID] = true, true
	}
	if len(pairs) != 9 || len(ids) != draws {
		t.Errorf("got the DP pairs %v and %d ids", pairs, len(ids))
	}
}

// A refusal makes one transfer fail, between two engines with two DP ranks each.
type refusal struct {
	connector, name string
	modify          func(p, c *engine.Summary, opts *plan.TransferOptions)
	code            engine.Code
	names           string
}

func refusals() []refusal {
	type (
		s = *engine.Summary
		o = *plan.TransferOptions
	)
	return []refusal{
		{"nixl", "down producer", func(p, _ s, _ o) { p.State, p.Reason = engine.Down, "expired" }, "down", "producer p is down (expired)"},
		{"nixl", "down before draining", func(p, c s, _ o) { p.State, c.State, c.Reason = engine.Draining, engine.Down, "crashed" }, "down", "consumer d"},
		{"nixl", "draining producer", func(p, _ s, _ o) { p.State = engine.Draining }, "not_routable", "draining"},
		{"nixl", "unready consumer", func(_, c s, _ o) { c.State = engine.Unready }, "not_routable", "unready"},
		{"nixl", "incomplete before incompatible", func(p, _ s, _ o) { p.State, p.Model.Name = engine.Incomplete, "x" }, "not_routable", "incomplete"},
		{"nixl", "incompatible before invalid", func(p, _ s, o o) { p.Model.Name, p.Role, o.ProducerDP = "x", engine.Decode, new(9) }, "incompatible", "model.name"},
		{"nixl", "producer rank too high", func(_, _ s, o o) { o.ProducerDP = new(2) }, "invalid", "producer_dp is 2"},
		{"nixl", "negative consumer rank", func(_, _ s, o o) { o.ConsumerDP = new(-1) }, "invalid", "consumer_dp is -1"},
		{"nixl-push", "workerless producer", func(p, _ s, _ o) { p.Workerless, p.Replicas = true, nil }, "invalid", "engine_id"},
		{"nixl-push", "no side channel", func(p, _ s, o o) { p.Replicas[1].Ports, o.ProducerDP = map[string]int{"rpc": 1}, new(1) }, "invalid", "side_channel"},
		{"mooncake", "no engine id", func(p, _ s, o o) { p.Replicas[0].EngineID, o.ProducerDP = "", new(0) }, "invalid", "engine_id"},
		{"mooncake", "no bootstrap server", func(p, _ s, _ o) { p.Bootstrap = nil }, "invalid", "bootstrap"},
		{"flagcx", "workerless producer", func(p, _ s, _ o) { p.Workerless, p.Replicas = true, nil }, "invalid", "side_channel"},
		{"sglang", "no bootstrap server", func(p, _ s, _ o) { p.Bootstrap = nil }, "invalid", "bootstrap"},
		{"ascend", "the consumer's own engine id", func(p, c s, _ o) { p.Replicas[1].EngineID = c.Replicas[0].EngineID }, "incompatible", "its own id"},
		{"nixl", "the consumer's own engine id", func(p, c s, _ o) { p.Replicas = c.Replicas }, "incompatible", "its own id"},
		{"ascend-layerwise", "no callback", func(_, _ s, o o) { o.CallbackURL = "" }, "invalid", "callback_url"},
		{"ascend-layerwise", "callback without a scheme", func(_, _ s, o o) { o.CallbackURL = "router.example:8000/x" }, "invalid", "callback_url"},
		{"ascend-layerwise", "callback without a host", func(_, _ s, o o) { o.CallbackURL = "http:///x" }, "invalid", "callback_url"},
	}
}

func TestATransferThatCannotWorkSaysWhy(t *testing.T) {
	for _, test := range refusals() {
		p, c := summaries(test.connector+" dp=2", "", "")
		var opts plan.TransferOptions
		test.modify(p, c, &opts)
		_, err := plan.NewTransfer(p, c, opts)
		e, ok := errors.AsType[*engine.Error](err)
		if !ok || e.Code != test.code || !strings.Contains(e.Detail, test.names) ||
			(e.Reason != "") != (e.Code == engine.CodeDown) || (len(e.Reasons) > 0) != (e.Code == engine.CodeIncompatible) {
			t.Errorf("%s, %s: got %#v, want %s naming %q", test.connector, test.name, err, test.code, test.names)
		}
	}
}

func TestTooFewRandomBytesAreAnError(t *testing.T) {
	p, c := summaries("nixl", "", "")
	if _, err := plan.NewTransfer(p, c, plan.TransferOptions{Rand: bytes.NewReader(make([]byte, 31))}); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("got %v", err)
	}
}

func TestApplyMergesAtEveryDepthAndLeavesItsInputsAlone(t *testing.T) {
	const (
		request = `{"a": {"b": {"kept": 1, "set": 1}}, "list": [{"x": 1}], "scalar": 1, "nulled": {"x": 1}, "dropped": 1}`
		body    = `{"a": {"b": {"set": 2}}, "scalar": {"x": 2}, "params": {"mine": 2, "theirs": 2}}`
		reply   = `{"params": {"theirs": [3]}, "nulled": null, "private": 3}`
	)
	in, other := object(t, request), object(t, reply)
	leg := plan.Leg{Body: object(t, body), Remove: []string{"dropped", "absent"}, Forward: []string{"params", "nulled", "absent"}}
	got := leg.Apply(in, other)
	checkJSON(t, "the result", got,
		`{"a": {"b": {"kept": 1, "set": 2}}, "list": [{"x": 1}], "scalar": {"x": 2}, "nulled": null, "params": {"mine": 2, "theirs": [3]}}`)

	clear(got["list"].([]any)[0].(map[string]any))
	clear(got["scalar"].(map[string]any))
	clear(got["params"].(map[string]any)["theirs"].([]any))
	checkJSON(t, "the request", in, request)
	checkJSON(t, "the leg's body", leg.Body, body)
	checkJSON(t, "the reply", other, reply)
	checkJSON(t, "the result for no request", leg.Apply(nil, nil), body)
}
