package engine

import (
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
)

// parseHost returns a host that a peer could dial, without IPv6 brackets.
func parseHost(field, given string) (string, error) {
	host := strings.TrimSpace(given)
	bracketed := strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]")
	if bracketed {
		host = host[1 : len(host)-1]
	}
	if err := checkIdentifier(field, host, 253); err != nil {
		return "", err
	}
	ip, err := netip.ParseAddr(host)
	switch {
	case host == "*" || host == "0" || err == nil && ip.WithZone("").Unmap().IsUnspecified():
		return "", invalid(field, given, "a wildcard is for listening; give the address that peers can dial")
	case err != nil && (bracketed || !isHostname(host)):
		return "", invalid(field, given, "want an IP address or a DNS name, with no scheme or port")
	}
	return host, nil
}

// isHostname refuses names that end in a number, since resolvers read "127.1"
// and "0x0" as addresses.
func isHostname(host string) bool {
	var last string
	for last = range strings.SplitSeq(strings.TrimSuffix(host, "."), ".") {
		if last == "" || len(last) > 63 || last[0] == '-' || strings.ContainsFunc(last, notInHostname) {
			return false
		}
	}
	digits, hex := strings.CutPrefix(strings.ToLower(last), "0x")
	if hex {
		return strings.Trim(digits, "0123456789abcdef") != ""
	}
	return strings.Trim(digits, "0123456789") != ""
}

func notInHostname(c rune) bool {
	return (c|0x20 < 'a' || c|0x20 > 'z') && (c < '0' || c > '9') && c != '-' && c != '_'
}

// CanonicalHost gives the same string for two spellings of one host. It
// resolves nothing.
func CanonicalHost(host string) string {
	host = strings.Trim(host, "[]")
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.Unmap().String()
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

// IsLoopback reports whether host means "this machine" wherever it is used.
func IsLoopback(host string) bool {
	host = CanonicalHost(host)
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.IsLoopback()
	}
	switch host {
	case "localhost", "localhost.localdomain", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback":
		return true
	}
	return strings.HasSuffix(host, ".localhost")
}

// EndpointAddress returns the host and port of the endpoint, or false if the
// spec has none.
func (s *Spec) EndpointAddress() (HostPort, bool) {
	u, err := url.Parse(s.Endpoint)
	if err != nil || u.Host == "" {
		return HostPort{}, false
	}
	return addressOf(u), true
}

func addressOf(u *url.URL) HostPort {
	port, err := strconv.Atoi(u.Port())
	if err != nil {
		port = 80
		if u.Scheme == "https" {
			port = 443
		}
	}
	return HostPort{Host: u.Hostname(), Port: port}
}

// CanonicalEndpoint gives the same string for two spellings of one endpoint.
// They may differ in the host's spelling, a default port or a final slash.
func CanonicalEndpoint(endpoint string) string {
	u, err := url.Parse(endpoint)
	if err != nil || u.Host == "" {
		return endpoint
	}
	at := addressOf(u)
	return u.Scheme + "://" + net.JoinHostPort(CanonicalHost(at.Host), strconv.Itoa(at.Port)) + strings.TrimRight(u.Path, "/")
}

// isMistypedHTTP knows schemes such as htp and htttps. Others, such as grpc, are a router's business.
func isMistypedHTTP(scheme string) bool {
	return scheme != "http" && scheme != "https" && strings.Trim(scheme, "htps") == "" && strings.Contains(scheme, "t")
}

func checkEndpoint(endpoint string) error {
	if err := checkIdentifier("endpoint", endpoint, 1024); err != nil {
		return err
	}
	u, err := url.Parse(endpoint)
	if err != nil || u.Scheme == "" || u.Host == "" {
		return invalid("endpoint", endpoint, "want a URL such as http://192.0.2.10:8100")
	}
	if isMistypedHTTP(u.Scheme) {
		return invalid("endpoint's scheme", u.Scheme, "did you mean http or https?")
	}
	if u.User != nil {
		return invalid("endpoint", u.Redacted(), "every reader sees the endpoint; remove the credentials")
	}
	if _, err := parseHost("endpoint's host", u.Hostname()); err != nil {
		return err
	}
	if u.Port() == "" {
		return nil
	}
	port, _ := strconv.Atoi(u.Port()) // url.Parse let only digits through, and too many give the largest int.
	return checkRange("endpoint's port", port, 1, maxPort)
}
