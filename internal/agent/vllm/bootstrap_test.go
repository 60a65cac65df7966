package vllm_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/agent/vllm"
)

func readerOf(t *testing.T, h http.HandlerFunc) stock.RankReader {
	return vllm.Kind{}.Bootstrap().NewReader(stocktest.Serve(t, h))
}

func TestMooncakeGivesThePresentRanksInOrder(t *testing.T) {
	got, err := readerOf(t, stocktest.Always(200, `{
		"10": {"engine_id": "b", "worker_addr": {"0": {"1": "tcp://[2001:db8::1]:7003"}}},
		"2": {"engine_id": "a", "worker_addr": {"1": {"0": "tcp://node-1:7002"}, "0": {"0": "tcp://192.0.2.10:7001"}}}}`)).Read(t.Context())
	want := []engine.Worker{
		stocktest.Worker(2, 0, "192.0.2.10", 7001), stocktest.Worker(2, 1, "node-1", 7002), stocktest.Worker(10, 0, "2001:db8::1", 7003),
	}
	want[0].EngineID, want[1].EngineID, want[2].EngineID, want[2].Rank.PP = "a", "a", "b", 1
	if diff := cmp.Diff(stock.Reading{Workers: want}, got); err != nil || diff != "" {
		t.Errorf("error %v, diff:\n%s", err, diff)
	}
}

func TestRepliesThatMakeNoSenseAreNamed(t *testing.T) {
	for want, server := range map[string]http.HandlerFunc{
		"not a bootstrap server of the kind vllm-mooncake": stocktest.Always(404, `404: Not Found`),
		"want tcp://host:port":                             stocktest.Always(200, `{"0": {"worker_addr": {"0": {"0": ""}}}}`),
	} {
		if _, err := readerOf(t, server).Read(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
