package testcluster

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Replica is one `kvregistry serve` on the cluster.
type Replica struct {
	*testkit.Process
	URL string
	// Links has the replica's own proxy to each member, unless the cluster is Direct.
	Links []*testkit.Proxy
}

// NewReplica adds a replica that has not been started.
func (c *Cluster) NewReplica(binary string, flags ...string) (*Replica, error) {
	addr, err := c.reserve()
	if err != nil {
		return nil, err
	}
	r := &Replica{URL: "http://" + addr}
	var endpoints []string
	for _, m := range c.Members {
		endpoint := m.Addr
		if !c.opts.Direct {
			link, err := c.proxy(m.Addr)
			if err != nil {
				return nil, err
			}
			r.Links, endpoint = append(r.Links, link), link.Addr
		}
		endpoints = append(endpoints, c.url(endpoint))
	}
	r.Process = &testkit.Process{
		Path:    binary,
		Args:    slices.Concat([]string{"serve", "--listen", addr, "--etcd-endpoints", strings.Join(endpoints, ",")}, flags),
		LogFile: filepath.Join(c.Dir, fmt.Sprintf("replica-%d.log", len(c.Replicas))),
	}
	c.Replicas, c.closers = append(c.Replicas, r), append(c.closers, r.Kill)
	return r, nil
}

// StartReplica adds a replica, and returns once it is ready.
func (c *Cluster) StartReplica(ctx context.Context, binary string, flags ...string) (*Replica, error) {
	r, err := c.NewReplica(binary, flags...)
	if err != nil {
		return nil, err
	}
	return r, r.Resume(ctx)
}

// URLs returns those of all replicas.
func (c *Cluster) URLs() []string {
	var urls []string
	for _, r := range c.Replicas {
		urls = append(urls, r.URL)
	}
	return urls
}

// Resume starts or thaws the replica if it needs that, and waits until it is ready.
func (r *Replica) Resume(ctx context.Context) error {
	if err := r.Start(); err != nil {
		return err
	}
	return r.Until(ctx, func(ctx context.Context) error { return r.Probe(ctx, "/readyz") })
}

// Probe returns an error unless the path answers 200.
func (r *Replica) Probe(ctx context.Context, path string) error {
	_, err := testkit.Get(ctx, r.URL+path)
	return err
}

// Cut closes the replica's connections to etcd, and refuses new ones, until Heal.
func (r *Replica) Cut() {
	for _, link := range r.Links {
		link.Cut()
	}
}

// BlackHole silences the replica's connections to etcd until Heal.
func (r *Replica) BlackHole() {
	for _, link := range r.Links {
		link.BlackHole()
	}
}
