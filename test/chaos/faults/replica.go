package faults

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

const (
	// SlowReplica makes one replica's view lag, which is when the safeguards of order matter most.
	SlowReplica = "slow a replica's links"
	// KillAll lets every lease lapse, if it lasts.
	KillAll = "kill -9 every replica"
)

func (in *Injector) replicaFaults() []fault {
	type replica = *testcluster.Replica
	return []fault{
		{name: "kill -9 a replica", inject: in.onReplica(replica.Kill)},
		{name: KillAll, inject: onAll(func(context.Context) error {
			for _, r := range in.Cluster.Replicas {
				r.Kill()
			}
			return nil
		})},
		{name: "SIGSTOP a replica", inject: in.onReplica(replica.Freeze)},
		{name: "squeeze a replica's CPU", inject: in.onReplica(func(r replica) { in.releases = append(in.releases, r.Squeeze(0.02)) })},
		{name: "squeeze every replica's CPU", inject: onAll(func(context.Context) error {
			for _, r := range in.Cluster.Replicas {
				in.releases = append(in.releases, r.Squeeze(0.001))
			}
			return nil
		})},
		{name: "cut a replica off from etcd", inject: in.onReplica(replica.Cut)},
		{name: "black-hole a replica's links", inject: in.onReplica(replica.BlackHole)},
		{name: "black-hole one link", inject: in.onReplica(func(r replica) { r.Links[in.Random.IntN(len(r.Links))].BlackHole() })},
		{name: "slow one link", inject: in.onReplica(func(r replica) { r.Links[in.Random.IntN(len(r.Links))].Slow(150 * time.Millisecond) })},
		{name: SlowReplica, inject: in.onReplica(func(r replica) {
			for _, link := range r.Links {
				link.Slow(150 * time.Millisecond)
			}
		})},
		{name: "lose a replica's replies", inject: in.onReplica(func(r replica) { in.LoseReplies(slices.Index(in.Cluster.Replicas, r), true) })},
		{name: "leave the replicas alone"},
		{name: "leave the replicas alone"},
	}
}

func (in *Injector) onReplica(do func(*testcluster.Replica)) func(context.Context) (string, error) {
	return func(context.Context) (string, error) {
		i := in.Random.IntN(len(in.Cluster.Replicas))
		do(in.Cluster.Replicas[i])
		return fmt.Sprint("replica-", i), nil
	}
}
