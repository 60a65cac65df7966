package network

import (
	"net/netip"
	"strings"
	"testing"
)

func TestTheDefaultRouteIsTheOneWithTheLowestMetric(t *testing.T) {
	const ipv4 = `Iface Destination Gateway Flags RefCnt Use Metric Mask
ib0 0002A8C0 00000000 0001 0 0 0 00FFFFFF
eth1 00000000 010200C0 0003 0 0 200 00000000
eth0 00000000 010200C0 0003 0 0 100 00000000
`
	const ipv6 = `20010db8 40 00 00 00 00000100 1 0 1 ib0
00000000 00 00 00 00 000000ff 1 0 3 eth1
00000000 00 00 00 00 0000000a 1 0 3 eth0
00000000 00 00 00 00 00000001 1 0 200200 lo
`
	if a, b := ipv4Routes.defaultInterface(ipv4), ipv6Routes.defaultInterface(ipv6); a != "eth0" || b != "eth0" {
		t.Errorf("the default routes are on %q and %q", a, b)
	}
}

func TestTheUsualAddressIsOfTheListenersFamily(t *testing.T) {
	v4, v6, both := Family{}, Family{IPv6: true}, Family{IPv6: true, AlsoIPv4: true}
	for _, c := range []struct {
		interfaces string
		family     Family
		want       string
	}{
		{"ib0=198.51.100.1 eth0=2001:db8::1 eth0=192.0.2.1", v4, "192.0.2.1"},
		{"ib0=198.51.100.1 eth0=192.0.2.1 eth0=2001:db8::1", both, "2001:db8::1"},
		{"eth0=192.0.2.1", both, "192.0.2.1"},
		{"eth0=192.0.2.1", v6, "::1"},
		{"ib0=198.51.100.1 ib0=198.51.100.2", v4, "198.51.100.1"},
		{"ib0=2001:db8::1", v4, "127.0.0.1"},
		{"ib0=198.51.100.1 ib1=198.51.100.2", v4, ""},
	} {
		m := Machine{Default: "eth0"}
		for _, entry := range strings.Fields(c.interfaces) {
			name, address, _ := strings.Cut(entry, "=")
			m.Addresses = append(m.Addresses, Address{netip.MustParseAddr(address), name, true})
		}
		if got, err := m.Usual(c.family); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v: got %q and %v", c, got, err)
		}
	}
}
