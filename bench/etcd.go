package main

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// etcd is one member as a process, with fsync on and room for the big fleet.
type etcd struct {
	pid
	address string
	client  *clientv3.Client
	config  clientv3.Config
}

// etcdGetter is a linearizable Get on a connection of its own.
type etcdGetter func(key string) ([]byte, error)

func (b *bench) startEtcd(ctx context.Context) *etcd {
	must(testkit.EtcdBinary()) // Built here, under no deadline.
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	cluster := must(testcluster.Start(ctx, testcluster.Options{Members: 1, Direct: true, Flags: []string{"--quota-backend-bytes", fmt.Sprint(int64(8) << 30)}}))
	b.atEnd(cluster.Close)
	m := cluster.Members[0]
	b.etcdVersion = must(m.Client.Status(ctx, m.Addr)).Version
	return &etcd{pid(m.Cmd.Process.Pid), m.Addr, m.Client, cluster.ClientConfig(m)}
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

// traffic is by etcd's own count: the requests other than renewals and watches,
// and the bytes of all gRPC messages, in and out.
func (e *etcd) traffic() (requests, bytes float64) {
	s := scrapeOf(e.address)
	requests = s.sum("grpc_server_started_total", `grpc_type="unary"`) + s.sum("grpc_server_started_total", `grpc_service="etcdserverpb.KV",grpc_type="server_stream"`)
	bytes = s.sum("etcd_network_client_grpc_received_bytes_total", "") + s.sum("etcd_network_client_grpc_sent_bytes_total", "")
	check(s.err)
	return requests, bytes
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
	c := &contender{name: "etcd gRPC Get", servers: []pid{e.pid}, etcd: e}
	for range b.connections {
		get := b.etcdGetter(ctx, e)
		c.callers = append(c.callers, func() error { return call(get) })
	}
	return c
}
