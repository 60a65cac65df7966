package engine_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

func normalizedSources(sources ...engine.KVEventSource) ([]engine.KVEventSource, error) {
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), Provisional: true, Spec: engine.Spec{KVEvents: sources}}
	err := r.Normalize(engine.Limits{})
	return r.KVEvents, err
}

func TestKVEventSourcesHaveOneForm(t *testing.T) {
	given := []engine.KVEventSource{{DP: 9, Endpoint: " tcp://gpu-1:05558"}, {DP: 8, Endpoint: "tcp://[2001:db8::1]:5557", Topic: "a b"}}
	got, err := normalizedSources(given...)
	want := []engine.KVEventSource{given[1], {DP: 9, Endpoint: "tcp://gpu-1:5558"}}
	if err != nil || !slices.Equal(got, want) || given[0].DP != 9 {
		t.Fatalf("got %v and %v, and the caller's list is now %v", got, err, given)
	}
	if at := got[0].Address(); at != (engine.HostPort{Host: "2001:db8::1", Port: 5557}) {
		t.Errorf("the address is %v", at)
	}
}

func TestABadKVEventSourceIsRefusedByName(t *testing.T) {
	const good = "tcp://192.0.2.10:5557"
	var large []engine.KVEventSource
	for dp := range 200 {
		large = append(large, engine.KVEventSource{DP: dp, Endpoint: good, Topic: strings.Repeat("t", 1000)})
	}
	for _, c := range []struct {
		want    string
		sources []engine.KVEventSource
	}{
		{"a wildcard is for listening", []engine.KVEventSource{{Endpoint: "tcp://*:5557"}}},
		{"kv_events[0].endpoint", []engine.KVEventSource{{}}},
		{"kv_events[0].endpoint", []engine.KVEventSource{{Endpoint: "ipc:///tmp/events"}}},
		{"kv_events[0].endpoint", []engine.KVEventSource{{Endpoint: "tcp://192.0.2.10:0"}}},
		{"kv_events[0].replay_endpoint", []engine.KVEventSource{{Endpoint: good, ReplayEndpoint: "192.0.2.10:5558"}}},
		{"kv_events[0].dp", []engine.KVEventSource{{DP: -1, Endpoint: good}}},
		{"kv_events[0].block_size", []engine.KVEventSource{{Endpoint: good, BlockSize: -1}}},
		{"kv_events[0].topic", []engine.KVEventSource{{Endpoint: good, Topic: strings.Repeat("t", 1025)}}},
		{"the same rank", []engine.KVEventSource{{Endpoint: good}, {Endpoint: good}}},
		{"at most 1024", make([]engine.KVEventSource, 1025)},
		{"over the limit", large},
	} {
		if _, err := normalizedSources(c.sources...); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}
