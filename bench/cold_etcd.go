package main

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/kvregistry/kvregistry/engine"
)

// startEtcdFleet starts nodes that use etcd directly. Each has one lease, and one key with the bytes of its registration.
func (b *bench) startEtcdFleet(ctx context.Context, store *etcd) *coldFleet {
	t := shape{ttl: engine.DefaultTTL}.templates("")[0]
	return b.startColdFleet(ctx, b.coldEngines(), 1, func(of boot, _ bool, _ int) member {
		conn := must(grpc.NewClient(store.addresses[0], grpc.WithTransportCredentials(insecure.NewCredentials())))
		return &etcdMember{conn: conn, template: t, boot: of}
	})
}

type etcdMember struct {
	conn     *grpc.ClientConn
	template *template
	boot     boot
	lease    int64
	renewals pb.Lease_LeaseKeepAliveClient
}

func (m *etcdMember) close() { _ = m.conn.Close() }

// later takes any failure of etcd for overload.
func later(err error) error {
	if err != nil {
		return laterError(time.Second)
	}
	return nil
}

func (m *etcdMember) register(ctx context.Context) error {
	granted, err := pb.NewLeaseClient(m.conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: engine.DefaultTTL})
	if err == nil {
		m.lease = granted.ID
		_, err = pb.NewKVClient(m.conn).Put(ctx, &pb.PutRequest{Key: m.boot.key(), Value: m.template.fill(nil, m.boot), Lease: m.lease})
	}
	return later(err)
}

func (m *etcdMember) renew(ctx context.Context) (held bool, err error) {
	if m.renewals == nil {
		m.renewals, err = pb.NewLeaseClient(m.conn).LeaseKeepAlive(ctx)
	}
	if err == nil {
		err = m.renewals.Send(&pb.LeaseKeepAliveRequest{ID: m.lease})
	}
	var renewed *pb.LeaseKeepAliveResponse
	if err == nil {
		renewed, err = m.renewals.Recv()
	}
	if err != nil {
		m.renewals = nil
	}
	return renewed.GetTTL() > 0, later(err)
}

func (m *etcdMember) meet(ctx context.Context, prefills []int, _ time.Time) ([]int, error) {
	values, err := fetchRanges(ctx, pb.NewKVClient(m.conn), prefills)
	if err != nil {
		return prefills, later(err)
	}
	return leftToMeet(prefills, values)
}
