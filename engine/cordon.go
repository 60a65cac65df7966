package engine

import (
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

func (c *Cordon) normalize() (err error) {
	c.Host, err = ParseHost("host", c.Host)
	return firstError(err, checkRequested(c.Reason, c.By, c.At))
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
