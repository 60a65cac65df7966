package stock

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// EventsFlag is spelled alike by both kinds.
	EventsFlag = "--kv-events-config"
	// EventsConfigKey is the setting of EventsFlag.
	EventsConfigKey = "kv_events_config"
	// EventSourcesKey has the engine's own account of its publishers, as JSON.
	EventSourcesKey = "kv_events"
)

// Publisher is the KV event socket of one DP rank, with its endpoints as the engine spells them.
type Publisher struct {
	engine.KVEventSource
	// Connects says that the engine dials the endpoint, and does not listen on it.
	Connects bool
	// Elsewhere says that the rank may run on another machine than the API server.
	Elsewhere bool
}

// PublishesEvents reports whether the engine has a --kv-events-config.
func (e *Engine) PublishesEvents() bool { return e.Settings.Text(EventsConfigKey) != "" }

// AddEventSources sets kv_events to the publishers that others can subscribe to, and warns of the rest.
// A wildcard stands for the host of the given endpoint.
func (r *Report) AddEventSources(publishers []Publisher, given *engine.Spec, source string) {
	own, _ := given.EndpointAddress()
	var sources []engine.KVEventSource
	for _, p := range publishers {
		endpoint, obstacle := p.dialable(p.Endpoint, own.Host)
		if obstacle == "" && p.Connects {
			obstacle = "the engine connects to a named host and does not listen: set the endpoint in " + EventsFlag + " to tcp://*:PORT"
		}
		if obstacle == "" {
			p.Endpoint = endpoint
			p.ReplayEndpoint, _ = p.dialable(p.ReplayEndpoint, own.Host) // Subscribers do without a replay.
			sources = append(sources, p.KVEventSource)
			continue
		}
		warning := "nobody can subscribe to KV events, as " + obstacle
		if len(given.KVEvents) == 0 && !slices.Contains(r.Warnings, warning) {
			r.Warnings = append(r.Warnings, warning)
		}
	}
	r.Facts.Set("kv_events", sources, source)
}

// dialable returns a socket's endpoint as others must dial it, or else why they cannot.
func (p *Publisher) dialable(socket, ownHost string) (endpoint, obstacle string) {
	address, isTCP := strings.CutPrefix(socket, "tcp://")
	host, port, err := net.SplitHostPort(address)
	switch {
	case !isTCP || err != nil:
		return "", fmt.Sprintf("their endpoint is no TCP address with a port: set it in %s to tcp://*:PORT", EventsFlag)
	case !slices.Contains([]string{"*", "0.0.0.0", "::"}, host):
		return socket, ""
	case p.Elsewhere:
		return "", "the engine does not tell the hosts of its DP ranks on other nodes: " +
			"give kv_events in a file, or give vLLM the endpoint tcp://*:0"
	case host != "::" && strings.Contains(ownHost, ":"):
		return "", "they are published over IPv4, and the engine's endpoint is IPv6: give kv_events in a file"
	}
	return "tcp://" + net.JoinHostPort(ownHost, port), ""
}
