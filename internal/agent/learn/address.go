package learn

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// listener is where an engine's command line makes it listen.
type listener struct {
	// host is empty or a wildcard for every address.
	host string
	port int
	tls  bool
	// hostVariable tells the engine this machine's address.
	hostVariable string
}

// Endpoint returns the URL that a recognized engine will answer on.
func (e *Engine) Endpoint() (Fact, error) {
	s := e.settings
	switch {
	case s.has("endpoint"):
		return Fact{Value: s.text("endpoint"), Source: s.source("endpoint")}, nil
	case !e.recognized:
		return Fact{}, errors.New("the command is not one that the agent can read")
	case e.NodeRank > 0:
		return Fact{}, errors.New("this node of the engine has no API server")
	case s.has("uds") || s.on("grpc"):
		return Fact{}, errors.New("the engine serves no HTTP on a TCP port")
	}
	l := e.kind.listener(e)
	host, source := strings.Trim(l.host, "[]"), s.source("host")
	if ip, err := netip.ParseAddr(host); host == "" || err == nil && ip.IsUnspecified() {
		host, source, err = e.ownAddress(l.hostVariable)
		if err != nil {
			return Fact{}, err
		}
	}
	scheme := "http://"
	if l.tls {
		scheme = "https://"
	}
	sources := slices.Compact([]string{source, s.source("port")})
	return Fact{Value: scheme + net.JoinHostPort(host, strconv.Itoa(l.port)), Source: strings.Join(sources, " and ")}, nil
}

// ownAddress reads the kernel's tables, and sends no packet.
func (e *Engine) ownAddress(variable string) (host, source string, err error) {
	if host := e.getenv(variable); host != "" {
		return host, variable, nil
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return "", "", fmt.Errorf("listing this machine's addresses: %w", err)
	}
	byInterface := map[string][]netip.Addr{}
	for _, i := range interfaces {
		if addresses, err := i.Addrs(); err == nil && i.Flags&net.FlagUp != 0 {
			byInterface[i.Name] = plainAddresses(addresses)
		}
	}
	routes, _ := os.ReadFile("/proc/net/route") // Other systems have none.
	host, err = chooseAddress(byInterface, defaultInterface(string(routes)))
	return host, "this machine's address", err
}

func plainAddresses(addresses []net.Addr) (all []netip.Addr) {
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			all = append(all, prefix.Addr())
		}
	}
	return all
}

// isOwnAddress reports whether host is an IP address that a process here can listen on.
func isOwnAddress(host string) bool {
	ip, err := netip.ParseAddr(host)
	addresses, _ := net.InterfaceAddrs()
	return err == nil && slices.Contains(plainAddresses(addresses), ip)
}

// defaultInterface finds the default route with the lowest metric in Linux's table.
func defaultInterface(routes string) (name string) {
	const destination, metric, mask = 1, 6, 7
	lowest := 0
	for line := range strings.Lines(routes) {
		columns := strings.Fields(line)
		if len(columns) <= mask || columns[destination] != "00000000" || columns[mask] != "00000000" {
			continue
		}
		if n, _ := strconv.Atoi(columns[metric]); name == "" || n < lowest {
			name, lowest = columns[0], n
		}
	}
	return name
}

// chooseAddress takes the default route's address, or else the only one. It prefers IPv4.
func chooseAddress(byInterface map[string][]netip.Addr, preferred string) (string, error) {
	for _, wantIPv4 := range []bool{true, false} {
		var found []string
		for name, addresses := range byInterface {
			i := slices.IndexFunc(addresses, func(a netip.Addr) bool { return a.IsGlobalUnicast() && a.Is4() == wantIPv4 })
			if i >= 0 && name == preferred {
				return addresses[i].String(), nil
			}
			if i >= 0 {
				found = append(found, addresses[i].String())
			}
		}
		slices.Sort(found)
		if len(found) > 1 {
			return "", fmt.Errorf("this machine has no default route to choose among its addresses %s", strings.Join(found, ", "))
		}
		if len(found) == 1 {
			return found[0], nil
		}
	}
	return "127.0.0.1", nil
}

func (s settings) port(byDefault int) int { return cmp.Or(s.number("port"), byDefault) }
