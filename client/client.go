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
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Options configure a Client. An empty field takes the variable named beside
// it, and then its default.
type Options struct {
	// Servers are the replicas' URLs (KVREGISTRY_SERVER, comma-separated). The
	// default is http://127.0.0.1:7600.
	Servers []string
	// ServerFile lists the replicas' URLs in place of Servers, and is read again when
	// it changes (KVREGISTRY_SERVER_FILE). Either field wins over both variables.
	ServerFile string
	// Namespace (KVREGISTRY_NAMESPACE) defaults to "default".
	Namespace string
	// Token is a bearer token (KVREGISTRY_TOKEN).
	Token string
	// TokenFile holds the token in place of Token, in the same way as ServerFile
	// (KVREGISTRY_TOKEN_FILE).
	TokenFile string
	// CACert is a PEM file to trust instead of the system's roots, read again for
	// each connection (KVREGISTRY_CA_CERT).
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
	// servers, which is never empty, and token may give another value at each call.
	servers   func() []string
	token     func() string
	namespace string
	timeout   time.Duration
	log       *slog.Logger
	http      *http.Client
	cached    bool
	// preferred is the URL of the server that answered last.
	preferred *atomic.Pointer[string]
	// silence is how long a watch may send nothing before it is reopened: two bookmark intervals and a margin.
	silence time.Duration
}

// New checks the options. It does not dial.
func New(o Options) (*Client, error) {
	c := &Client{
		namespace: cmp.Or(o.Namespace, os.Getenv("KVREGISTRY_NAMESPACE"), "default"),
		timeout:   cmp.Or(o.Timeout, 10*time.Second),
		log:       cmp.Or(o.Logger, slog.New(slog.DiscardHandler)),
		preferred: new(atomic.Pointer[string]),
		silence:   12 * time.Second,
	}
	if err := engine.CheckName("the namespace", c.namespace); err != nil {
		return nil, err
	}
	if c.timeout < 0 {
		return nil, fmt.Errorf("the timeout is %v: want a positive one", c.timeout)
	}
	var err error
	c.token, err = tokenSetting(o, c.log)
	if err != nil {
		return nil, err
	}
	c.servers, err = serversSetting(o, c.log)
	if err != nil {
		return nil, err
	}
	c.preferred.Store(new(c.servers()[0]))
	tlsConfig, err := tlsSetting(o, c.log)
	if err != nil {
		return nil, err
	}
	dialer := &net.Dialer{Timeout: c.timeout}
	c.http = &http.Client{
		// HTTP/1.1 only, so that a renewal never shares a dead connection with a
		// watch; and no proxy, as the registry is inside the cluster.
		Transport: &http.Transport{
			DialContext: dialer.DialContext,
			DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
				return (&tls.Dialer{NetDialer: dialer, Config: tlsConfig()}).DialContext(ctx, network, address)
			},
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

// In returns a client on the same connections that works in another namespace.
func (c *Client) In(namespace string) *Client {
	other := *c
	other.namespace = namespace
	return &other
}

// Cached returns a client on the same connections whose reads are answered from
// a replica's memory. They may miss the latest writes.
func (c *Client) Cached() *Client {
	cached := *c
	cached.cached = true
	return &cached
}

// Close closes idle connections. Close what was built on the client first.
func (c *Client) Close() { c.http.CloseIdleConnections() }
