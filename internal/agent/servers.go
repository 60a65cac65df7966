package agent

import (
	"fmt"
	"maps"
	"net"
	"net/url"
	"strconv"

	"github.com/kvregistry/kvregistry/internal/agent/monitor"
)

// servers returns a Config for each API server that the agent registers. There are several where vLLM
// gives each DP rank a port: the endpoint's plus its local rank.
func (c *Config) servers() []*Config {
	ranks := c.engine.Ranks()
	at, hasEndpoint := c.Spec.EndpointAddress()
	if len(ranks) == 0 || !hasEndpoint || c.selfRegisters() || c.isLiteral() {
		return []*Config{c}
	}
	var all []*Config
	for local, rank := range ranks {
		u, _ := url.Parse(c.Spec.Endpoint) // It has an address.
		u.Host = net.JoinHostPort(at.Host, strconv.Itoa(at.Port+local))
		server := *c
		server.Name, server.Spec.Endpoint, server.logged = fmt.Sprintf("%s-dp%d", c.Name, rank), u.String(), maps.Clone(c.logged)
		if c.HealthURL == monitor.DefaultHealthURL(c.Spec.Endpoint) {
			server.HealthURL = monitor.DefaultHealthURL(server.Spec.Endpoint)
		}
		all = append(all, &server)
	}
	return all
}
