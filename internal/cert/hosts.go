package cert

import (
	"crypto/x509"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// dnsName may start with a wildcard. Its last label starts with a letter, or it would be a mistyped address.
var dnsName = regexp.MustCompile(`^(\*\.)?(\w[\w-]{0,62}\.)*[a-z][\w-]{0,62}$`)

// parseHosts also splits each argument at commas and spaces, as "$(hostname -I)" has them.
func parseHosts(arguments []string) (hosts []string, err error) {
	for given := range strings.FieldsSeq(strings.ReplaceAll(strings.Join(arguments, " "), ",", " ")) {
		host := engine.CanonicalHost(given)
		if ip := net.ParseIP(host); ip.IsUnspecified() || ip == nil && (len(host) > 253 || !dnsName.MatchString(host)) {
			return nil, fmt.Errorf("the host is %q: want a DNS name or an IP address that clients dial, with no scheme or port", given)
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

// Hosts returns the names and addresses that a certificate is good for.
func Hosts(c *x509.Certificate) []string {
	hosts := slices.Clone(c.DNSNames)
	for _, ip := range c.IPAddresses {
		hosts = append(hosts, ip.String())
	}
	return hosts
}

func setHosts(c *x509.Certificate, hosts []string) {
	slices.Sort(hosts)
	for _, host := range slices.Compact(hosts) {
		if ip := net.ParseIP(host); ip != nil {
			c.IPAddresses = append(c.IPAddresses, ip)
		} else {
			c.DNSNames = append(c.DNSNames, host)
		}
	}
}
