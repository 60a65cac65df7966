// Package faults breaks a cluster, in an order that a seed decides.
package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// fault is one way to break things. Healing is the same for all.
type fault struct {
	name      string
	losesData bool
	// inject returns the name of what it broke.
	inject func(ctx context.Context) (target string, err error)
}

// Injector takes faults from two shuffled queues, one of etcd's and one of the
// replicas', so that a short run already has every kind.
type Injector struct {
	Cluster *testcluster.Cluster
	Log     *history.Log
	Random  *rand.Rand
	// LoseReplies makes a replica's answers to the engines vanish, or arrive again.
	LoseReplies func(replica int, lose bool)
	// MaxHold is the longest that a round's faults last.
	MaxHold time.Duration
	// Only, if given, names the one fault to inject.
	Only string

	etcdQueue, replicaQueue []fault
	snapshots               []string
	full                    bool
	// releases end the round's squeezes.
	releases []func()
}

// Kinds returns the name of every fault.
func Kinds() []string {
	var in Injector
	var names []string
	for _, f := range slices.Concat(in.etcdFaults(), in.replicaFaults()) {
		if f.inject != nil {
			names = append(names, f.name)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// Round injects a fault of etcd and a fault of a replica together, holds them,
// and heals them. It reports whether etcd lost data.
func (in *Injector) Round(ctx context.Context) (lostData bool, err error) {
	// The replica's fault comes first, so that a compaction can pass a stalled watch.
	pair := []fault{in.next(&in.replicaQueue, in.replicaFaults), in.next(&in.etcdQueue, in.etcdFaults)}
	hold := in.MaxHold/10 + time.Duration(in.Random.Int64N(int64(in.MaxHold*9/10)))
	var injected []history.Fault
	for _, f := range pair {
		if f.inject == nil {
			continue
		}
		record := history.Fault{Name: f.name, LosesData: f.losesData, From: in.Log.Now()}
		record.Target, err = f.inject(ctx)
		if err != nil {
			return false, fmt.Errorf("injecting %q: %w", f.name, err)
		}
		injected, lostData = append(injected, record), lostData || f.losesData
	}
	retry.Sleep(ctx, hold)
	err = in.heal(ctx)
	for _, record := range injected {
		in.Log.AddFault(record)
	}
	return lostData, err
}

func (in *Injector) next(queue *[]fault, all func() []fault) fault {
	if len(*queue) == 0 {
		shuffled := slices.DeleteFunc(all(), func(f fault) bool { return in.Only != "" && f.name != in.Only })
		if len(shuffled) == 0 {
			return fault{}
		}
		in.Random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		*queue = shuffled
	}
	f := (*queue)[0]
	*queue = (*queue)[1:]
	return f
}

// SaveSnapshot takes a snapshot for a later restore. Call it once before the first Round.
func (in *Injector) SaveSnapshot(ctx context.Context) error {
	path, err := in.Cluster.Save(ctx)
	if err == nil {
		in.snapshots = append(in.snapshots, path)
	}
	return err
}

func (in *Injector) heal(ctx context.Context) error {
	c := in.Cluster
	for _, release := range in.releases {
		release()
	}
	in.releases = nil
	if err := errors.Join(ctx.Err(), c.Crashed()); err != nil {
		return err
	}
	c.Heal()
	for i, r := range c.Replicas {
		in.LoseReplies(i, false)
		if err := r.Start(); err != nil {
			return err
		}
	}
	if err := c.StartEtcd(ctx); err != nil {
		return err
	}
	if in.full {
		if err := c.FreeQuota(ctx); err != nil {
			return err
		}
		in.full = false
	}
	for _, r := range c.Replicas {
		if err := r.Resume(ctx); err != nil {
			return err
		}
	}
	return nil
}
