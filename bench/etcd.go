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

func (b *bench) startEtcd(ctx context.Context) (*etcd, error) {
	if _, err := testkit.EtcdBinary(); err != nil { // Built here, under no deadline.
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	cluster, err := testcluster.Start(ctx, testcluster.Options{Members: 1, Direct: true, Flags: []string{"--quota-backend-bytes", fmt.Sprint(int64(8) << 30)}})
	if err != nil {
		return nil, err
	}
	b.atEnd(cluster.Close)
	m := cluster.Members[0]
	status, err := m.Client.Status(ctx, m.Addr)
	if err != nil {
		return nil, err
	}
	b.etcdVersion = status.Version
	return &etcd{pid(m.Cmd.Process.Pid), m.Addr, m.Client, cluster.ClientConfig(m)}, nil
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
func (e *etcd) traffic() (requests, bytes float64, err error) {
	s := scrapeOf(e.address)
	requests = s.sum("grpc_server_started_total", `grpc_type="unary"`) + s.sum("grpc_server_started_total", `grpc_service="etcdserverpb.KV",grpc_type="server_stream"`)
	bytes = s.sum("etcd_network_client_grpc_received_bytes_total", "") + s.sum("etcd_network_client_grpc_sent_bytes_total", "")
	return requests, bytes, s.err
}

// dialEtcd opens another connection. Callers use the generated stubs on it,
// which are the leanest client that etcd has.
func (b *bench) dialEtcd(e *etcd) (*grpc.ClientConn, error) {
	client, err := clientv3.New(e.config)
	if err != nil {
		return nil, err
	}
	b.atEnd(func() { _ = client.Close() })
	return client.ActiveConnection(), nil
}

func (b *bench) etcdGetter(ctx context.Context, e *etcd) (etcdGetter, error) {
	connection, err := b.dialEtcd(e)
	if err != nil {
		return nil, err
	}
	kv := pb.NewKVClient(connection)
	return func(key string) ([]byte, error) {
		got, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte(key)})
		if err != nil {
			return nil, err
		}
		if len(got.Kvs) != 1 {
			return nil, fmt.Errorf("wrong answer: etcd has no key %s", key)
		}
		return got.Kvs[0].Value, nil
	}, nil
}

// etcdContender reads etcd directly, on -connections connections.
func (b *bench) etcdContender(ctx context.Context, e *etcd, call func(etcdGetter) error) (*contender, error) {
	c := &contender{name: "etcd gRPC Get", servers: []pid{e.pid}, etcd: e}
	for range b.connections {
		get, err := b.etcdGetter(ctx, e)
		if err != nil {
			return nil, err
		}
		c.callers = append(c.callers, func() error { return call(get) })
	}
	return c, nil
}
