package vllm

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

const (
	eventsRoute = "/kv_event_sources"
	// anyPort makes vLLM listen on its node's address and a free port, which eventsRoute then names.
	anyPort = "tcp://*:0"
	// firstFreePort is the lowest that Linux picks by default.
	firstFreePort = 32768
)

// eventsConfig is vLLM's --kv-events-config. eventsRoute has one for each DP rank that publishes.
type eventsConfig struct {
	Enabled  bool   `json:"enable_kv_cache_events"`
	Endpoint string `json:"endpoint"`
	Replay   string `json:"replay_endpoint"`
	Topic    string `json:"topic"`
}

func askEvents(ctx context.Context, at probe.Server, s settings.Settings) error {
	var reply json.RawMessage
	err := stock.AskJSON(ctx, at, eventsRoute, &reply)
	if err == nil {
		s.Set(stock.EventSourcesKey, eventsRoute, string(reply))
	}
	return err
}

func (e *instance) describeEvents(given *engine.Spec, r *stock.Report) {
	s := e.Settings
	var (
		config eventsConfig
		byRank map[int]eventsConfig
	)
	// What does not decode is warned of as missing.
	_, _ = s.Decode(stock.EventsConfigKey, &config), s.Decode(stock.EventSourcesKey, &byRank)
	maps.DeleteFunc(byRank, func(_ int, c eventsConfig) bool { return !c.Enabled })
	if len(byRank) == 0 && e.PublishesEvents() && e.Answered() && len(given.KVEvents) == 0 {
		r.Warn("vLLM names no KV event source at %s: set enable_kv_cache_events in %s, "+
			"or give kv_events in a file if this release lacks the route", eventsRoute, stock.EventsFlag)
	}
	blockSize, _ := r.Facts["kv.block_size"].Value.(int)
	local := e.localRanks()
	var publishers []stock.Publisher
	for _, dp := range slices.Sorted(maps.Keys(byRank)) {
		c := byRank[dp]
		p := stock.Publisher{KVEventSource: engine.KVEventSource{
			DP: dp, Endpoint: c.Endpoint, ReplayEndpoint: c.Replay, Topic: c.Topic, BlockSize: blockSize * s.Size("dcp"),
		}}
		// The reply spells a socket that anyPort has bound just like one that vLLM connects to.
		picked := config.Endpoint == anyPort || !e.Recognized && p.Address().Port >= firstFreePort
		p.Connects = !picked && !strings.Contains(c.Endpoint, "*") && !strings.Contains(c.Endpoint, "::")
		p.Elsewhere = e.Recognized && len(byRank) > 1 && (s.Text("dp_backend") == "ray" || !slices.Contains(local, dp))
		publishers = append(publishers, p)
	}
	r.AddEventSources(publishers, given, eventsRoute)
}
