// Package mirror reads an engine's ranks from the engine's own bootstrap server,
// so that an unmodified engine can be registered.
package mirror

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/fetch"
)

// Kind names a bootstrap server's protocol.
type Kind string

// The protocols that can be mirrored.
const (
	SGLang   Kind = "sglang"
	Mooncake Kind = "vllm-mooncake"
)

// DefaultPort is where both kinds of server listen unless told otherwise.
const DefaultPort = 8998

// portName is what the sglang and mooncake connectors call a rank's port.
const portName = "zmq"

// ParseKind returns the Kind that s names.
func ParseKind(s string) (Kind, error) {
	switch k := Kind(strings.ToLower(strings.TrimSpace(s))); k {
	case SGLang, Mooncake:
		return k, nil
	default:
		return "", fmt.Errorf("the mirror is %q: want %s or %s", s, SGLang, Mooncake)
	}
}

// KindOf returns the kind of server that a connector's producers run, or "" if they run none.
func KindOf(c engine.Connector) Kind {
	return map[engine.Connector]Kind{engine.SGLang: SGLang, engine.Mooncake: Mooncake, engine.MooncakePull: Mooncake}[c]
}

// Connector is the usual connector of the engines that run this kind of server.
func (k Kind) Connector() engine.Connector {
	if k == Mooncake {
		return engine.Mooncake
	}
	return engine.SGLang
}

// Reading is what a bootstrap server knows at one moment.
type Reading struct {
	// Parallel and KV are zero where the server does not tell, or not yet.
	Parallel engine.Parallel
	KV       engine.KV
	// Workers are the ranks that have registered so far, in rank order.
	Workers []engine.Worker
}

// A Reader follows one bootstrap server. It is not safe for concurrent use.
type Reader interface {
	// Read fails when the server cannot be reached or understood. A server
	// that is still waiting for ranks is no error.
	Read(ctx context.Context) (Reading, error)
}

// NewReader returns a Reader of the server at the given address.
func (k Kind) NewReader(client *http.Client, at engine.HostPort) Reader {
	s := server{client, net.JoinHostPort(at.Host, strconv.Itoa(at.Port))}
	if k == Mooncake {
		return &mooncakeReader{s}
	}
	return &sglangReader{server: s}
}

type server struct {
	client  *http.Client
	address string
}

func (s server) get(ctx context.Context, path string, query url.Values) (status int, body []byte, err error) {
	u := url.URL{Scheme: "http", Host: s.address, Path: path, RawQuery: query.Encode()}
	return fetch.Get(ctx, s.client, u.String(), "")
}

func (s server) unexpected(k Kind, status int, body []byte) error {
	return fmt.Errorf("%s is not a bootstrap server of the kind %s: it answered %d %.80q", s.address, k, status, body)
}
