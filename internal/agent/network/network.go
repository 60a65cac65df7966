// Package network knows this machine's interfaces and routes. It reads the kernel's tables, and sends no packet but to resolve a name.
package network

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// resolveTimeout is all that a name server can add to an engine's start, for each question.
const resolveTimeout = time.Second

// Address is one address of an interface.
type Address struct {
	IP        netip.Addr
	Interface string
	// Running is false while the interface is down, or has no carrier.
	Running bool
}

// IsOn reports whether the address is on an interface, or in a subnet.
func (a Address) IsOn(interfaceOrSubnet string) bool {
	subnet, _ := netip.ParsePrefix(interfaceOrSubnet) // A name contains nothing.
	return a.Interface == interfaceOrSubnet || subnet.Contains(a.IP) || a.IP.String() == interfaceOrSubnet
}

// Machine is the network as this process sees it at one moment.
type Machine struct {
	// Addresses are those that another machine could dial.
	Addresses []Address
	// Default is the interface of the default route, if there is one.
	Default string
}

// Read returns what it can. A machine whose tables cannot be read has only loopback.
func Read() (m Machine) {
	interfaces, _ := net.Interfaces()
	for _, i := range interfaces {
		addresses, _ := i.Addrs()
		for _, address := range addresses {
			if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
				m.Addresses = append(m.Addresses, Address{prefix.Addr(), i.Name, isRunning(&i)})
			}
		}
	}
	ipv4, _ := os.ReadFile("/proc/net/route") // Only Linux has them.
	ipv6, _ := os.ReadFile("/proc/net/ipv6_route")
	m.Default = cmp.Or(ipv4Routes.defaultInterface(string(ipv4)), ipv6Routes.defaultInterface(string(ipv6)))
	return m
}

func isRunning(i *net.Interface) bool { return i.Flags&net.FlagUp != 0 && i.Flags&net.FlagRunning != 0 }

// FirstDown returns the first of the interfaces that is down, has no carrier or is gone, or "".
func FirstDown(names []string) string {
	if len(names) == 0 {
		return ""
	}
	interfaces, err := net.Interfaces()
	for _, name := range names {
		if err == nil && !slices.ContainsFunc(interfaces, func(i net.Interface) bool { return i.Name == name && isRunning(&i) }) {
			return name
		}
	}
	return ""
}

// routeTable gives the columns of one of Linux's tables.
type routeTable struct{ name, mask, metric, metricBase int }

var (
	ipv4Routes = routeTable{name: 0, mask: 7, metric: 6, metricBase: 10}
	ipv6Routes = routeTable{name: 9, mask: 1, metric: 5, metricBase: 16}
)

// defaultInterface finds the default route with the lowest metric. Routes that only refuse are on lo or on no interface.
func (t routeTable) defaultInterface(routes string) (name string) {
	var lowest uint64
	for line := range strings.Lines(routes) {
		columns := strings.Fields(line)
		isDefault := len(columns) > max(t.name, t.mask) && strings.Trim(columns[t.mask], "0") == ""
		if !isDefault || columns[t.name] == "lo" || columns[t.name] == "*" {
			continue
		}
		if n, _ := strconv.ParseUint(columns[t.metric], t.metricBase, 32); name == "" || n < lowest {
			name, lowest = columns[t.name], n
		}
	}
	return name
}

// Find returns the machine's address that host spells, if it is one.
func (m Machine) Find(host string) (Address, bool) {
	ip, _ := netip.ParseAddr(host) // A name is none of them.
	return m.first(func(a Address) bool { return a.IP == ip.Unmap() })
}

func (m Machine) first(fits func(Address) bool) (Address, bool) {
	if i := slices.IndexFunc(m.Addresses, fits); i >= 0 {
		return m.Addresses[i], true
	}
	return Address{}, false
}

// Resolve returns the addresses of a host, or none if a name server is slow or does not know it.
func Resolve(hosts ...string) (all []netip.Addr) {
	ctx, cancel := context.WithTimeout(context.Background(), resolveTimeout)
	defer cancel()
	for _, host := range hosts {
		found, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		for _, ip := range found {
			all = append(all, ip.Unmap())
		}
	}
	return all
}

// RouteTo returns the address from which this machine reaches the first of the hosts that has a route, other than loopback.
func (m Machine) RouteTo(hosts []string) (Address, bool) {
	for _, ip := range Resolve(hosts...) {
		// Connecting a UDP socket only picks its source.
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(ip, 1)))
		if err != nil {
			continue
		}
		source := conn.LocalAddr().(*net.UDPAddr).IP.String()
		_ = conn.Close()
		if a, ok := m.Find(source); ok {
			return a, true
		}
	}
	return Address{}, false
}

// Family is the set of IP versions that a listener takes.
type Family struct {
	IPv6 bool
	// AlsoIPv4 is for a listener on IPv6 that takes both.
	AlsoIPv4 bool
}

// Takes reports whether the listener can be reached at host. A name may have addresses of either version.
func (f Family) Takes(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err != nil || ip.Unmap().Is6() == f.IPv6 || f.AlsoIPv4 && ip.Unmap().Is4()
}

// Loopback is the listener's loopback address.
func (f Family) Loopback() string {
	if f.IPv6 && !f.AlsoIPv4 { // Many containers have no ::1.
		return "::1"
	}
	return "127.0.0.1"
}

// On returns an address of the family on an interface, or in a subnet. It prefers the listener's own IP version.
func (m Machine) On(interfaceOrSubnet string, f Family) (Address, bool) {
	for _, f := range []Family{{IPv6: f.IPv6}, f} {
		if a, ok := m.first(func(a Address) bool { return a.IsOn(interfaceOrSubnet) && f.Takes(a.IP.String()) }); ok {
			return a, true
		}
	}
	return Address{}, false
}

// Usual returns the address on the default route's interface, or else on the only interface that has one, or else loopback.
func (m Machine) Usual(f Family) (string, error) {
	if a, ok := m.On(m.Default, f); ok {
		return a.IP.String(), nil
	}
	var found []string
	for _, own := range m.Addresses {
		if a, ok := m.On(own.Interface, f); ok && a == own && a.Running {
			found = append(found, a.IP.String())
		}
	}
	if len(found) > 1 {
		return "", fmt.Errorf("this machine has no default route to choose among its addresses %s", strings.Join(found, ", "))
	}
	return append(found, f.Loopback())[0], nil
}

// String lists the addresses with their interfaces.
func (m Machine) String() string {
	var all []string
	for _, a := range m.Addresses {
		all = append(all, fmt.Sprintf("%s on %s", a.IP, a.Interface))
	}
	return cmp.Or(strings.Join(all, ", "), "only loopback")
}
