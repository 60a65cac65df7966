// Package testcluster runs etcd members and registry replicas as processes on
// loopback, and breaks them. It needs no testing.T.
package testcluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Options describe a cluster. The zero value is three members with etcd's defaults.
type Options struct {
	Members int
	// Flags are added to each member's, such as --quota-backend-bytes.
	Flags []string
	// TLS is how to reach members whose Flags give them a certificate.
	TLS *tls.Config
	// Direct leaves out the proxies, and so the network faults, for benchmarks.
	Direct bool
}

// Cluster is one etcd and the replicas on it.
type Cluster struct {
	Members  []*Member
	Replicas []*Replica
	// Dir holds the data and the logs until Close.
	Dir string

	opts    Options
	closers []func()
}

// Member is one etcd process.
type Member struct {
	*testkit.Process
	Name string
	// Addr is the host and port for clients.
	Addr string
	// Client talks to this member alone, through no proxy.
	Client *clientv3.Client

	dir     string
	peerURL string
	inbound *testkit.Proxy
	// fullSize is the largest that its database has been seen.
	fullSize int64
}

// Start returns once every member answers. The cluster must be closed.
func Start(ctx context.Context, opts Options) (*Cluster, error) {
	dir, err := os.MkdirTemp("", "testcluster-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{Dir: dir, opts: opts}
	for i := 0; i < cmp.Or(opts.Members, 3) && err == nil; i++ {
		err = c.addMember(fmt.Sprintf("etcd-%d", i))
	}
	if err == nil {
		for _, m := range c.Members {
			m.Args = slices.Concat(m.Args, []string{"--initial-cluster", c.initialCluster()}, opts.Flags)
		}
		err = c.StartEtcd(ctx)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) addMember(name string) error {
	binary, err := testkit.EtcdBinary()
	if err != nil {
		return err
	}
	addr, err := c.reserve()
	if err != nil {
		return err
	}
	peer, err := c.reserve()
	if err != nil {
		return err
	}
	m := &Member{Name: name, Addr: addr, dir: filepath.Join(c.Dir, name), peerURL: "http://" + peer}
	if !c.opts.Direct {
		m.inbound, err = c.proxy(peer)
		if err != nil {
			return err
		}
		m.peerURL = "http://" + m.inbound.Addr
	}
	m.Process = &testkit.Process{Path: binary, LogFile: m.dir + ".log", Args: []string{
		"--name", name, "--data-dir", m.dir,
		"--listen-client-urls", c.url(addr), "--advertise-client-urls", c.url(addr),
		"--listen-peer-urls", "http://" + peer, "--initial-advertise-peer-urls", m.peerURL,
	}}
	m.Client, err = clientv3.New(c.ClientConfig(m))
	if err != nil {
		return err
	}
	c.Members = append(c.Members, m)
	c.closers = append(c.closers, m.Kill, func() { _ = m.Client.Close() })
	return nil
}

// ClientConfig is that of a client that redials m as soon as it is back.
func (c *Cluster) ClientConfig(m *Member) clientv3.Config {
	const redial = 100 * time.Millisecond
	return clientv3.Config{
		Endpoints: []string{c.url(m.Addr)}, TLS: c.opts.TLS, Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: redial, Multiplier: 1, MaxDelay: redial}, MinConnectTimeout: 5 * time.Second,
		})},
	}
}

func (c *Cluster) reserve() (addr string, err error) {
	port, err := testkit.ReservePort()
	if err != nil {
		return "", err
	}
	c.closers = append(c.closers, port.Close)
	return port.Addr, nil
}

func (c *Cluster) proxy(target string) (*testkit.Proxy, error) {
	p, err := testkit.NewProxy(target)
	if err == nil {
		c.closers = append(c.closers, p.Close)
	}
	return p, err
}

func (c *Cluster) url(addr string) string {
	if c.opts.TLS != nil {
		return "https://" + addr
	}
	return "http://" + addr
}

func (c *Cluster) initialCluster() string {
	var peers []string
	for _, m := range c.Members {
		peers = append(peers, m.Name+"="+m.peerURL)
	}
	return strings.Join(peers, ",")
}

// Close kills every process and removes Dir.
func (c *Cluster) Close() {
	for _, end := range slices.Backward(c.closers) {
		end()
	}
	c.closers = nil
	_ = os.RemoveAll(c.Dir)
}

// Crashed returns an error for each process that ended by itself.
func (c *Cluster) Crashed() error {
	var errs []error
	for _, m := range c.Members {
		errs = append(errs, m.Crashed())
	}
	for _, r := range c.Replicas {
		errs = append(errs, r.Crashed())
	}
	return errors.Join(errs...)
}
