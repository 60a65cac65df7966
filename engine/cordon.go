package engine

import (
	"slices"
	"strings"
	"time"
)

// ReasonCordoned is the reason of an engine that drains for a cordon without a reason of its own.
const ReasonCordoned = "cordoned"

// Cordon keeps every engine on a host out of routing, now and later.
type Cordon struct {
	// Host is in lower case, without brackets or a final dot.
	Host string `json:"host"`
	// Reason is the caller's text.
	Reason string `json:"reason,omitzero"`
	// By is the name of the token that asked.
	By string `json:"by,omitzero"`
	// At is when the cordon was asked for.
	At time.Time `json:"at"`
}

// Cordons lists a namespace's cordons, by host.
type Cordons struct {
	Cordons []Cordon `json:"cordons"`
}

// CordonRequest is the optional body of a cordon.
type CordonRequest struct {
	// Reason is shown to operators.
	Reason string `json:"reason,omitzero" jsonschema:"maxLength=512"`
}

// Normalize checks the request, as CodeInvalid.
func (r *CordonRequest) Normalize() error {
	r.Reason = strings.TrimSpace(r.Reason)
	return checkReason(r.Reason)
}

// ParseHost returns the canonical form of a host that an engine could run on, or CodeInvalid.
func ParseHost(field, s string) (string, error) {
	if s == "" {
		return "", invalid(field, s, "want an IP address or a DNS name")
	}
	host, err := parseHost(field, s)
	return CanonicalHost(host), err
}

// AllHosts returns the hosts that the engine runs on: those of its workers, its
// endpoint and its bootstrap server. They are canonical, distinct and sorted.
func (s *Summary) AllHosts() []string {
	hosts := slices.Clone(s.Hosts)
	if at, ok := s.EndpointAddress(); ok {
		hosts = append(hosts, at.Host)
	}
	if s.Bootstrap != nil {
		hosts = append(hosts, s.Bootstrap.Host)
	}
	for i, host := range hosts {
		hosts[i] = CanonicalHost(host)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}
