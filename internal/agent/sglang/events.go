package sglang

import (
	"net"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// publishers is kv_events in /server_info. A DP rank adds its number to each port.
type publishers struct {
	Host       string `json:"endpoint_host"`
	Port       int    `json:"endpoint_port_base"`
	ReplayPort int    `json:"replay_endpoint_port_base"`
	Topic      string `json:"topic"`
	BlockSize  int    `json:"block_size"`
	Ranks      int    `json:"dp_size"`
}

func describeEvents(e *stock.Engine, given *engine.Spec, r *stock.Report) {
	s := e.Settings
	var told publishers
	if err := s.Decode(stock.EventSourcesKey, &told); err != nil || told.Port == 0 {
		if e.PublishesEvents() && e.Answered() && len(given.KVEvents) == 0 {
			r.Warn("SGLang names no KV event source in /server_info: give %s the publisher zmq and the endpoint tcp://*:PORT, "+
				"or give kv_events in a file if this release does not tell them", stock.EventsFlag)
		}
		return
	}
	host := strings.Trim(told.Host, "[]")
	socket := func(port int) string { return "tcp://" + net.JoinHostPort(host, strconv.Itoa(port)) }
	// Only DP attention spreads the publishers, which are in the first pipeline stage, over nodes.
	nodes := 1
	if s.Size("attn_dp_size") > 1 || s.On("enable_dp_attention") {
		nodes = max(s.Size("nnodes")/s.Size("pp_size"), 1)
	}
	var all []stock.Publisher
	for dp := range min(max(told.Ranks, 1), engine.Limits{}.WithDefaults().Workers) {
		p := stock.Publisher{
			KVEventSource: engine.KVEventSource{DP: dp, Endpoint: socket(told.Port + dp), Topic: told.Topic, BlockSize: told.BlockSize},
			Connects:      host != "*" && host != "0.0.0.0" && !strings.Contains(host, "::"),
			Elsewhere:     dp > 0 && dp*nodes >= told.Ranks,
		}
		if told.ReplayPort != 0 {
			p.ReplayEndpoint = socket(told.ReplayPort + dp)
		}
		all = append(all, p)
	}
	r.AddEventSources(all, given, "/server_info")
}
