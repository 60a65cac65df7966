package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/network"
)

// networks is this machine as it was before the engine's start. Routers reach the
// endpoint over the front network, and peers may reach the ranks over another, the fabric.
type networks struct {
	machine network.Machine
	// toRegistry is the address on the route to the registry. It is zero if that is loopback or unknown.
	toRegistry network.Address
	node       engine.Node
	// guessedHost is the address that the engine will pick for its ranks by itself, if that is known.
	guessedHost string
}

func (c *Config) hasRemoteRegistry() bool {
	return slices.ContainsFunc(c.RegistryHosts, func(host string) bool { return !engine.IsLoopback(host) })
}

func (c *Config) endpointHost() string {
	at, _ := c.Spec.EndpointAddress()
	return at.Host
}

func (c *Config) prepareEndpoint() error {
	c.machine, c.Interface = network.Read(), strings.TrimSpace(c.Interface)
	c.toRegistry, _ = c.machine.RouteTo(c.RegistryHosts)
	if c.Spec.Endpoint != "" || c.NodeRank > 0 || !c.engine.Recognized {
		return nil
	}
	endpoint, source, err := c.defaultEndpoint()
	if err != nil && (c.Name == "" || c.Interface != "") {
		return err
	}
	if err != nil { // A named engine can do without an endpoint.
		c.warnings = append(c.warnings, err.Error())
		return nil
	}
	// An engine that can be registered without an endpoint is not put at risk for one.
	optional := c.Name != "" && (c.hasSpec() || c.engine.SelfRegisters)
	if optional && strings.HasPrefix(endpoint, "https:") {
		return nil // Its certificate may not fit the address, and the engine would then never be ready.
	}
	c.Spec.Endpoint, c.Sources["endpoint"] = endpoint, source
	if engine.IsLoopback(c.endpointHost()) && c.hasRemoteRegistry() {
		c.warnings = append(c.warnings,
			fmt.Sprintf("no other machine can reach %s: give the engine --host, or the agent --endpoint", endpoint))
		if optional {
			c.Spec.Endpoint = ""
		}
	}
	return nil
}

// defaultEndpoint returns the URL that a recognized engine will answer on.
func (c *Config) defaultEndpoint() (endpoint, source string, err error) {
	e := c.engine
	if given := e.Endpoint.String(); e.Endpoint.Value != nil && given != "" {
		return given, e.Endpoint.Source, nil
	}
	if e.Listener.Port == 0 {
		return "", "", errors.New("the engine serves no HTTP on a TCP port: give --endpoint")
	}
	host, source := e.Listener.Host, e.Settings.Source("host")
	if ip, err := netip.ParseAddr(host); err == nil && ip.IsUnspecified() {
		host, source, err = c.frontAddress(network.Family{IPv6: ip.Is6(), AlsoIPv4: e.Listener.DualStack && ip.Is6()})
		if err != nil {
			return "", "", err
		}
	} else if !c.isOnInterface(host) {
		return "", "", fmt.Errorf("--interface is %q, but the engine listens only on %s: give the engine --host 0.0.0.0", c.Interface, host)
	}
	scheme := "http://"
	if e.Listener.TLS {
		scheme = "https://"
	}
	sources := slices.Compact([]string{source, e.Settings.Source("port")})
	return scheme + net.JoinHostPort(host, strconv.Itoa(e.Listener.Port)), strings.Join(sources, " and "), nil
}

// isOnInterface is false only for an address that is known not to be on --interface.
func (c *Config) isOnInterface(host string) bool {
	own, isOwn := c.machine.Find(host)
	return c.Interface == "" || own.IsOn(c.Interface) || !isOwn && !engine.IsLoopback(host)
}

// frontAddress returns an address of this machine that routers can reach. The engine's
// own variable often names the fabric, and so comes after the route to the registry.
func (c *Config) frontAddress(family network.Family) (host, source string, err error) {
	if c.Interface != "" {
		a, ok := c.machine.On(c.Interface, family)
		if !ok {
			return "", "", fmt.Errorf("--interface is %q, which has no address that the engine listens on: this machine has %s",
				c.Interface, c.machine)
		}
		return a.IP.String(), "--interface", nil
	}
	const byRoute = "the route to the registry"
	if route := c.toRegistry.IP; route.IsValid() && route.Is6() == family.IPv6 {
		return route.String(), byRoute, nil
	}
	if a, ok := c.machine.On(c.toRegistry.Interface, family); ok {
		return a.IP.String(), byRoute, nil
	}
	if host, variable := c.engine.HostIP(); host != "" && family.Takes(host) {
		return host, variable, nil
	}
	host, err = c.machine.Usual(family)
	if err != nil {
		return "", "", fmt.Errorf("%w: give --interface or --endpoint", err)
	}
	return host, "this machine's address", nil
}

func (c *Config) prepareNode() error {
	hostname, _ := os.Hostname() // Without one, the check below asks for a name.
	c.node = engine.Node{Name: cmp.Or(strings.TrimSpace(c.Node), hostname), Rank: c.NodeRank}
	// A machine may have more than fit, as with an address for each Service of a cluster.
	addresses := slices.Clone(c.machine.Addresses)
	slices.SortStableFunc(addresses, func(a, b network.Address) int { return c.nodeOrder(a) - c.nodeOrder(b) })
	for _, a := range addresses[:min(len(addresses), engine.MaxNodeAddresses)] {
		c.node.Addresses = append(c.node.Addresses, a.IP.String())
	}
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), Provisional: true, Node: &c.node}
	if err := r.Normalize(engine.Limits{}); err != nil {
		return fmt.Errorf("--node or --node-rank: %w", err)
	}
	return nil
}

func (c *Config) nodeOrder(a network.Address) int {
	switch {
	case a == c.toRegistry:
		return 0
	case a.Running:
		return 1
	}
	return 2
}

// prepareRankAddress sees to it that the ranks give peers an address that they can dial. It sets a variable
// only where the engine's default cannot work, and otherwise warns, as the engine's choice may be the fabric.
func (c *Config) prepareRankAddress() error {
	e, host := c.engine, c.endpointHost()
	if !e.Recognized || engine.IsLoopback(host) {
		return nil
	}
	own, isOwn := c.machine.Find(host)
	if !isOwn {
		host, _, _ = c.frontAddress(network.Family{})
		own, _ = c.machine.Find(host)
	}
	if host == "" || engine.IsLoopback(host) {
		return nil
	}
	maps.Copy(c.env, e.Variables(host))
	if given, variable := e.HostIP(); e.GuessesAddress && given == "" {
		c.checkGuess(own, variable)
	} else if e.GuessesAddress && engine.IsLoopback(given) {
		c.warnings = append(c.warnings, fmt.Sprintf("%s is %s, so a peer on another machine would dial itself: unset it", variable, given))
	}
	c.engine = e.With(c.env)
	return nil
}

func (c *Config) checkGuess(front network.Address, variable string) {
	guess, ok := c.machine.On(c.machine.Default, network.Family{})
	if !ok {
		guess, ok = c.machine.On(c.machine.Default, network.Family{IPv6: true})
	}
	if hostname, _ := os.Hostname(); !ok && c.engine.GuessesByHostname {
		if found := network.Resolve(hostname); len(found) > 0 {
			guess, ok = c.machine.Find(found[0].String())
		}
	}
	switch {
	case !front.IP.IsValid():
	case !ok:
		c.env[variable] = front.IP.String()
	case guess.Interface != front.Interface:
		c.guessedHost = guess.IP.String()
		c.warnings = append(c.warnings, fmt.Sprintf("the engine picks %s on %s for its ranks, while routers reach it at %s on %s: "+
			"set %s to the address that its peers can reach", guess.IP, guess.Interface, front.IP, front.Interface, variable))
	}
}

// fabric knows the interfaces that carry the addresses of this node's ranks.
type fabric struct {
	// interfaces is by address, and empty for one that is not this machine's.
	// It is kept, as a link loses its IPv6 addresses when it goes down.
	interfaces map[string]string
}

// downLink returns an interface of the hosts that is down, or "". The front network is left to the
// lease and to the routers' probes, and an engine on loopback has no peers on other machines.
func (f *fabric) downLink(c *Config, hosts []string) string {
	if engine.IsLoopback(c.endpointHost()) {
		return ""
	}
	endpoint, _ := c.machine.Find(c.endpointHost())
	front := cmp.Or(c.toRegistry.Interface, endpoint.Interface)
	var watched []string
	for _, host := range hosts {
		name, known := f.interfaces[host]
		if !known {
			a, ok := c.machine.Find(host)
			if !ok {
				a, _ = network.Read().Find(host)
			}
			name = a.Interface
			f.interfaces[host] = name
		}
		if name != "" && name != front {
			watched = append(watched, name)
		}
	}
	return network.FirstDown(watched)
}
