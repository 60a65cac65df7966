package main

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"slices"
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
func (b *bench) startRegistry(ctx context.Context, store *etcd, flags ...string) (*registry, error) {
	addresses, err := b.freeAddresses(2)
	if err != nil {
		return nil, err
	}
	r := &registry{secret: b.secret, pprof: addresses[1], etcd: store}
	command := []string{b.binary, "serve", "--listen", addresses[0], "--tokens", b.tokens, "--settle", "0s"}
	if store != nil {
		command = append(command, "--etcd-endpoints", store.address)
	} else {
		dir, err := os.MkdirTemp(b.scratch, "data")
		if err != nil {
			return nil, err
		}
		command = append(command, "--data-dir", dir)
	}
	if b.profiles != "" {
		command = append(command, "--pprof", r.pprof)
	}
	r.process, err = b.start(ctx, addresses[0], answers(addresses[0], "/readyz"), slices.Concat(command, flags, strings.Fields(b.serverFlags))...)
	return r, err
}

// startReplica starts a replica on a new etcd.
func (b *bench) startReplica(ctx context.Context) (*registry, error) {
	store, err := b.startEtcd(ctx)
	if err != nil {
		return nil, err
	}
	return b.startRegistry(ctx, store)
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
func (r *registry) status() (s engine.Status, err error) {
	body, err := fetch(r.address, request(http.MethodGet, "/v1/status?consistency=cached", r.secret, nil))
	if err != nil {
		return s, err
	}
	return s, json.Unmarshal(body, &s)
}

// counter reads one of the replica's metrics.
func (r *registry) counter(metric, label string) (float64, error) {
	s := scrapeOf(r.address)
	total := s.sum(metric, label)
	return total, s.err
}

// contender charges calls to the server and to its etcd.
func (r *registry) contender(name string, callers []caller) *contender {
	c := &contender{name: name, callers: callers, servers: []pid{r.pid}, registry: r, etcd: r.etcd}
	if r.etcd != nil {
		c.servers = append(c.servers, r.etcd.pid)
	}
	return c
}

// requestsDuring is the server's own count of the requests that work made.
func (r *registry) requestsDuring(work func() error) (float64, error) {
	const metric = "kvregistry_requests_total"
	before, err := r.counter(metric, "")
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := r.counter(metric, "")
	return after - before, err
}
