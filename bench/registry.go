package main

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

const namespacePath = "/v1/namespaces/default"

// registry is `kvregistry serve`, with tokens on.
type registry struct {
	*process
	secret, pprof string
	// etcd is nil when it is embedded.
	etcd *etcd
}

// startRegistry starts a replica on store, or a server on its own etcd if that is nil.
func (b *bench) startRegistry(ctx context.Context, store *etcd) *registry {
	port := b.freePort()
	r := &registry{secret: b.secret, etcd: store}
	command := []string{b.binary, "serve", "--listen", port.Addr, "--tokens", b.tokens, "--settle", "0s"}
	if store != nil {
		command = append(command, "--etcd-endpoints", strings.Join(store.addresses, ","))
	} else {
		command = append(command, "--data-dir", must(os.MkdirTemp(b.scratch, "data")))
	}
	address := port.Addr
	if store != nil && !store.certificate.Empty() {
		address = secureScheme + address
		cert, key := store.certificate.CertFile, store.certificate.KeyFile
		command = append(command, "--etcd-ca", cert, "--tls-cert", cert, "--tls-key", key)
	}
	if b.profiles != "" {
		r.pprof = b.freePort().Addr
		command = append(command, "--pprof", r.pprof)
	}
	r.process = b.start(ctx, port, answers(address, "/readyz"), append(command, strings.Fields(b.serverFlags)...)...)
	r.address = address
	return r
}

// startReplica starts a replica on a new etcd.
func (b *bench) startReplica(ctx context.Context) *registry {
	return b.startRegistry(ctx, b.startEtcd(ctx, oneMember))
}

func answers(address, path string) func() error {
	return func() error {
		_, err := fetch(address, request(http.MethodGet, path, "", nil))
		return err
	}
}

// get encodes a request for a path in the namespace.
func (r *registry) get(path string) []byte {
	return request(http.MethodGet, namespacePath+path, r.secret, nil)
}

// status is answered from the replica's memory, so it adds no read of etcd.
func (r *registry) status() (s engine.Status) {
	body := must(fetch(r.address, request(http.MethodGet, "/v1/status?consistency=cached", r.secret, nil)))
	check(json.Unmarshal(body, &s))
	return s
}

// contender charges calls to the server and to its etcd.
func (r *registry) contender(name string, callers []caller) *contender {
	c := &contender{name: name, callers: callers, servers: []pid{r.pid}, registry: r}
	if r.etcd != nil {
		c.servers = append(c.servers, r.etcd.pids...)
	}
	return c
}
