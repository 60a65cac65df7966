package faults

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// EtcdFlags give the members a quota that is quick to fill.
func EtcdFlags() []string { return []string{"--quota-backend-bytes", "33554432"} }

func (in *Injector) etcdFaults() []fault {
	c := in.Cluster
	type member = *testcluster.Member
	return []fault{
		{name: "kill -9 the leader", inject: in.onMember(0, member.Kill)},
		{name: "kill -9 every member", inject: onAll(func(context.Context) error { c.KillEtcd(); return nil })},
		{name: "SIGSTOP the leader", inject: in.onMember(0, member.Freeze)},
		{name: "SIGSTOP every member", inject: onAll(func(context.Context) error { c.FreezeEtcd(); return nil })},
		{name: "partition the leader", inject: in.onMember(0, c.Isolate)},
		{name: "partition a follower", inject: in.onMember(1, c.Isolate)},
		{name: "slow etcd", inject: onAll(func(context.Context) error {
			for _, r := range c.Replicas {
				for _, link := range r.Links {
					link.Slow(550 * time.Millisecond)
				}
			}
			return nil
		})},
		{name: "compact", inject: onAll(func(ctx context.Context) error {
			// Some history must pass first, for a stalled watch to miss.
			retry.Sleep(ctx, 300*time.Millisecond)
			return c.Compact(ctx)
		})},
		{name: "fill the quota", inject: onAll(func(ctx context.Context) error { in.full = true; return c.FillQuota(ctx) })},
		{name: "wipe", losesData: true, inject: onAll(func(ctx context.Context) error {
			return errors.Join(c.Wipe(), c.StartEtcd(ctx))
		})},
		{name: "restore a snapshot", losesData: true, inject: func(ctx context.Context) (string, error) {
			path := in.snapshots[max(len(in.snapshots)-1-in.Random.IntN(3), 0)]
			return filepath.Base(path), errors.Join(c.Restore(path), c.StartEtcd(ctx))
		}},
		{name: "leave etcd alone"},
	}
}

// onMember breaks the member that comes the given number of places after the leader.
func (in *Injector) onMember(places int, do func(*testcluster.Member)) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) {
		leader, err := in.Cluster.Leader(ctx)
		if err != nil {
			return "", err
		}
		members := in.Cluster.Members
		m := members[(slices.Index(members, leader)+places)%len(members)]
		do(m)
		return m.Name, nil
	}
}

func onAll(do func(context.Context) error) func(context.Context) (string, error) {
	return func(ctx context.Context) (string, error) { return "all", do(ctx) }
}
