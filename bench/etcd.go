package main

import (
	"context"
	"crypto/x509"
	"fmt"
	"path/filepath"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// setup is one way to run a replica and its etcd.
type setup struct {
	name    string
	members int
	// secure puts TLS on every connection to the replica, and on every client's to etcd.
	secure bool
}

var (
	oneMember  = setup{name: "one etcd member", members: 1}
	production = setup{name: "three members with TLS", members: 3, secure: true}
)

// etcd is a cluster of processes, with fsync on.
type etcd struct {
	pids      []pid
	addresses []string
	// certificate is set if it has TLS. It is its own authority.
	certificate transport.TLSInfo
	// client and config are of the leader, which is the quickest member to read from.
	client *clientv3.Client
	config clientv3.Config
}

// etcdGetter is a linearizable Get on a connection of its own.
type etcdGetter func(key string) ([]byte, error)

func (b *bench) startEtcd(ctx context.Context, s setup) *etcd {
	must(testkit.EtcdBinary()) // Built here, under no deadline.
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	e, scheme := &etcd{}, ""
	options := testcluster.Options{Members: s.members, Direct: true}
	if s.secure {
		dir := filepath.Join(b.scratch, "tls")
		e.certificate = must(transport.SelfCert(zap.NewNop(), dir, []string{"127.0.0.1:0"}, 1, x509.ExtKeyUsageClientAuth))
		options.TLS, scheme = unverified, secureScheme
		options.Flags = []string{"--cert-file", e.certificate.CertFile, "--key-file", e.certificate.KeyFile}
	}
	cluster := must(testcluster.Start(ctx, options))
	b.atEnd(cluster.Close)
	for _, m := range cluster.Members {
		e.pids, e.addresses = append(e.pids, pid(m.Cmd.Process.Pid)), append(e.addresses, scheme+m.Addr)
	}
	leader := must(cluster.Leader(ctx))
	b.etcdVersion = must(leader.Client.Status(ctx, leader.Addr)).Version
	e.client, e.config = leader.Client, cluster.ClientConfig(leader)
	return e
}

func (e *etcd) put(ctx context.Context, key string, value []byte) error {
	_, err := e.client.Put(ctx, key, string(value))
	return err
}

// putAll is one transaction.
func (e *etcd) putAll(ctx context.Context, values map[string][]byte) error {
	var puts []clientv3.Op
	for key, value := range values {
		puts = append(puts, clientv3.OpPut(key, string(value)))
	}
	_, err := e.client.Txn(ctx).Then(puts...).Commit()
	return err
}

// dialEtcd opens another connection. Callers use the generated stubs on it,
// which are the leanest client that etcd has.
func (b *bench) dialEtcd(e *etcd) *grpc.ClientConn {
	client := must(clientv3.New(e.config))
	b.atEnd(func() { _ = client.Close() })
	return client.ActiveConnection()
}

func (b *bench) etcdGetter(ctx context.Context, e *etcd) etcdGetter {
	kv := pb.NewKVClient(b.dialEtcd(e))
	return func(key string) ([]byte, error) {
		got, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte(key)})
		if err != nil {
			return nil, err
		}
		if len(got.Kvs) != 1 {
			return nil, fmt.Errorf("wrong answer: etcd has no key %s", key)
		}
		return got.Kvs[0].Value, nil
	}
}

// etcdContender reads etcd directly, on -connections connections.
func (b *bench) etcdContender(ctx context.Context, e *etcd, call func(etcdGetter) error) *contender {
	c := &contender{name: "etcd gRPC Get", servers: e.pids}
	for range b.connections {
		get := b.etcdGetter(ctx, e)
		c.callers = append(c.callers, func() error { return call(get) })
	}
	return c
}
