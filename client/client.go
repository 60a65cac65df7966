// Package client talks to a kvregistry.
//
// A Client has a method for each route, and builds three things that run in the
// background: a Registration for an engine's process, a Table for a router, and
// a PeerCache for a connector. None of them ends the process or forgets what it
// knows because the registry is away.
//
// Refusals are *engine.Error values; read their code with engine.CodeOf. A
// registry that cannot be reached is engine.CodeUnavailable.
package client

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/kvregistry/kvregistry/engine"
)

// Options configure a Client. An empty field takes the variable named beside
// it, and then its default.
type Options struct {
	// Servers are the replicas' URLs (KVREGISTRY_SERVER, comma-separated). The
	// default is http://127.0.0.1:7600.
	Servers []string
	// Namespace (KVREGISTRY_NAMESPACE) defaults to "default".
	Namespace string
	// Token is a bearer token (KVREGISTRY_TOKEN).
	Token string
	// CACert is a PEM file to trust instead of the system's roots (KVREGISTRY_CA_CERT).
	CACert string
	// ClientCert and ClientKey are PEM files for mutual TLS, read again for each
	// connection (KVREGISTRY_CLIENT_CERT, KVREGISTRY_CLIENT_KEY).
	ClientCert, ClientKey string
	// Timeout bounds one attempt on one server, beyond a lookup's own wait. The
	// default is 10 s. Renewals have shorter deadlines.
	Timeout time.Duration
	// Logger gets the failures that are retried in the background. Nil discards them.
	Logger *slog.Logger
}

// Client is safe for concurrent use.
type Client struct {
	servers   []string
	namespace string
	token     string
	timeout   time.Duration
	log       *slog.Logger
	http      *http.Client
	cached    bool
	// preferred indexes the server that answered last.
	preferred *atomic.Int32
	// silence is how long a watch may send nothing before it is reopened: two bookmark intervals and a margin.
	silence time.Duration
}

// New checks the options. It does not dial.
func New(o Options) (*Client, error) {
	c := &Client{
		namespace: cmp.Or(o.Namespace, os.Getenv("KVREGISTRY_NAMESPACE"), "default"),
		token:     strings.TrimSpace(cmp.Or(o.Token, os.Getenv("KVREGISTRY_TOKEN"))),
		timeout:   cmp.Or(o.Timeout, 10*time.Second),
		log:       cmp.Or(o.Logger, slog.New(slog.DiscardHandler)),
		preferred: new(atomic.Int32),
		silence:   12 * time.Second,
	}
	if err := engine.CheckName("the namespace", c.namespace); err != nil {
		return nil, err
	}
	if strings.ContainsFunc(c.token, unicode.IsControl) {
		return nil, errors.New("the token has a line break or another control character in it")
	}
	if c.timeout < 0 {
		return nil, fmt.Errorf("the timeout is %v: want a positive one", c.timeout)
	}
	servers, err := parseServers(cmp.Or(strings.Join(o.Servers, ","), os.Getenv("KVREGISTRY_SERVER"), "http://127.0.0.1:7600"))
	if err != nil {
		return nil, err
	}
	c.servers = servers
	config, err := tlsConfig(o)
	if err != nil {
		return nil, err
	}
	c.http = &http.Client{
		// HTTP/1.1 only, so that a renewal never shares a dead connection with a
		// watch; and no proxy, as the registry is inside the cluster.
		Transport: &http.Transport{
			DialContext:         (&net.Dialer{Timeout: c.timeout}).DialContext,
			TLSClientConfig:     config,
			TLSHandshakeTimeout: c.timeout,
			MaxIdleConnsPerHost: 64,
			IdleConnTimeout:     30 * time.Second,
			DisableCompression:  true,
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return c, nil
}

// Namespace returns the namespace that the client works in.
func (c *Client) Namespace() string { return c.namespace }

// Cached returns a client on the same connections whose reads are answered from
// a replica's memory. They may miss the latest writes.
func (c *Client) Cached() *Client {
	cached := *c
	cached.cached = true
	return &cached
}

// Close closes idle connections. Close what was built on the client first.
func (c *Client) Close() { c.http.CloseIdleConnections() }

func parseServers(list string) ([]string, error) {
	var servers []string
	for _, given := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		if !strings.Contains(given, "://") {
			given = "http://" + given
		}
		u, err := url.Parse(given)
		if err == nil && u.User != nil {
			return nil, fmt.Errorf("the server %s has credentials in its URL: use a token instead", u.Host)
		}
		if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || u.RawQuery != "" || u.Fragment != "" {
			return nil, fmt.Errorf("the server is %q: want a URL such as http://127.0.0.1:7600", given)
		}
		servers = append(servers, strings.TrimRight(u.String(), "/"))
	}
	if len(servers) == 0 {
		return nil, fmt.Errorf("the list of servers is %q: want a URL such as http://127.0.0.1:7600", list)
	}
	return servers, nil
}

func tlsConfig(o Options) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if path := cmp.Or(o.CACert, os.Getenv("KVREGISTRY_CA_CERT")); path != "" {
		pem, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("reading the CA certificate: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("the CA file %s holds no PEM certificate", path)
		}
	}
	cert := cmp.Or(o.ClientCert, os.Getenv("KVREGISTRY_CLIENT_CERT"))
	key := cmp.Or(o.ClientKey, os.Getenv("KVREGISTRY_CLIENT_KEY"))
	if cert == "" && key == "" {
		return config, nil
	}
	if cert == "" || key == "" {
		return nil, errors.New("mutual TLS needs both a client certificate and its key")
	}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(cert, key)
		if err != nil {
			return nil, fmt.Errorf("loading the client certificate: %w", err)
		}
		return &pair, nil
	}
	_, err := config.GetClientCertificate(nil)
	return config, err
}
