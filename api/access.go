package api

import (
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

func (s *Server) authorize(c *call, rt *route) error {
	if s.opts.Authenticate == nil {
		return s.checkBrowser(c.Request())
	}
	return s.checkToken(c, rt.role, rt.operation)
}

func (s *Server) checkToken(c *call, role Role, operation string) error {
	scheme, secret, _ := strings.Cut(c.Request().Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return engine.Errorf(engine.CodeUnauthenticated,
			"this registry needs a token: send the header `Authorization: Bearer TOKEN`, or set KVREGISTRY_TOKEN")
	}
	g := s.opts.Authenticate(strings.TrimSpace(secret))
	c.grant = g
	switch {
	case g == nil:
		return engine.Errorf(engine.CodeUnauthenticated,
			"the token is not in this registry's token file: ask its operator for one from `kvregistry token`")
	case g.Refusal != nil:
		return g.Refusal
	case !g.Expires.IsZero() && !time.Now().Before(g.Expires):
		return engine.Errorf(engine.CodeUnauthenticated, "token %s expired at %s", g.Name, g.Expires.UTC().Format(time.RFC3339))
	case c.namespace != "" && !g.covers(c.namespace):
		return c.checkCovers(c.namespace)
	case !g.Role.Includes(role) && (operation == "drain" || operation == "undrain"):
		return engine.Errorf(engine.CodeForbidden,
			"token %s has the role %s, and %s needs the role admin, unless the engine asks for it itself", g.Name, g.Role, operation)
	case !g.Role.Includes(role):
		return engine.Errorf(engine.CodeForbidden, "token %s has the role %s, and %s needs the role %s", g.Name, g.Role, operation, role)
	}
	return nil
}

func (c *call) covers(namespace string) bool { return c.grant == nil || c.grant.covers(namespace) }

// selectedNamespaces accepts the namespace in the query or, without one, all that the token covers.
// Its error is also that of the parameters that were read before.
func (c *call) selectedNamespaces() (include func(namespace string) bool, err error) {
	only := c.query.name("namespace", c.query.values.Has("namespace"))
	if c.query.err != nil {
		return nil, c.query.err
	}
	if only == "" {
		return c.covers, nil
	}
	return func(namespace string) bool { return namespace == only }, c.checkCovers(only)
}

func (c *call) checkCovers(namespace string) error {
	if c.covers(namespace) {
		return nil
	}
	return engine.Errorf(engine.CodeForbidden, "token %s is for the namespaces %v, not %.128q",
		c.grant.Name, c.grant.Namespaces, namespace)
}

// checkBrowser keeps web pages out of a server that has no tokens. A page on
// another site sends its Origin; one that has pointed its own DNS name at this
// server sends that name as the Host.
func (s *Server) checkBrowser(r *http.Request) error {
	if host := (&url.URL{Host: r.Host}).Hostname(); !s.knowsHost(host) {
		return engine.Errorf(engine.CodeForbidden, "the Host is %.253q, and a server without tokens answers only to names that it knows: "+
			"add it to --allow-hosts, or use --tokens", host)
	}
	foreign := r.Header.Get("Sec-Fetch-Site") == "cross-site" || r.Header.Get("Sec-Fetch-Site") == "same-site"
	if origin := r.Header.Get("Origin"); origin != "" {
		u, err := url.Parse(origin)
		foreign = foreign || err != nil || !strings.EqualFold(u.Host, r.Host)
	}
	if foreign {
		return engine.Errorf(engine.CodeForbidden,
			"the request comes from a web page on another origin (%.253q), which a server without tokens refuses", r.Header.Get("Origin"))
	}
	return nil
}

func (s *Server) knowsHost(host string) bool {
	if _, err := netip.ParseAddr(host); err == nil || host == "" || engine.IsLoopback(host) {
		return true
	}
	host = engine.CanonicalHost(host)
	return slices.ContainsFunc(s.opts.Hosts, func(pattern string) bool {
		matched, _ := path.Match(strings.ToLower(pattern), host)
		return matched || pattern == UndottedHosts && !strings.Contains(host, ".")
	})
}

// UndottedHosts stands, in Options.Hosts, for every name without a dot.
const UndottedHosts = "."

// fromLoopback judges by the connection alone, as anyone can send a header.
func fromLoopback(r *http.Request) bool {
	client, err := netip.ParseAddrPort(r.RemoteAddr)
	return err == nil && client.Addr().IsLoopback()
}
