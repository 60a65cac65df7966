// Package faults breaks a cluster, in an order that a seed decides.
package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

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

// Injector deals faults from two shuffled decks, one of etcd's and one of the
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

	etcdDeck, replicaDeck []fault
	snapshots             []string
	full                  bool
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
	pair := []fault{in.deal(&in.replicaDeck, in.replicaFaults), in.deal(&in.etcdDeck, in.etcdFaults)}
	hold := in.MaxHold/10 + time.Duration(in.Random.Int64N(int64(in.MaxHold*9/10)))
	var injected []history.Fault
	for _, f := range pair {
		if f.inject == nil {
			continue
		}
		record := history.Fault{Name: f.name, LosesData: f.losesData, From: in.Log.Now()}
		if record.Target, err = f.inject(ctx); err != nil {
			return false, fmt.Errorf("injecting %q: %w", f.name, err)
		}
		injected, lostData = append(injected, record), lostData || f.losesData
	}
	if err = sleep(ctx, hold); err == nil {
		err = in.heal(ctx)
	}
	for _, record := range injected {
		in.Log.AddFault(record)
	}
	return lostData, err
}

func (in *Injector) deal(deck *[]fault, all func() []fault) fault {
	if len(*deck) == 0 {
		cards := slices.DeleteFunc(all(), func(f fault) bool { return in.Only != "" && f.name != in.Only })
		if len(cards) == 0 {
			return fault{}
		}
		in.Random.Shuffle(len(cards), func(i, j int) { cards[i], cards[j] = cards[j], cards[i] })
		*deck = cards
	}
	f := (*deck)[0]
	*deck = (*deck)[1:]
	return f
}

// Remember takes a snapshot for a later restore. Call it once before the first Round.
func (in *Injector) Remember(ctx context.Context) error {
	path, err := in.Cluster.Save(ctx)
	if err == nil {
		in.snapshots = append(in.snapshots, path)
	}
	return err
}

func (in *Injector) heal(ctx context.Context) error {
	c := in.Cluster
	if err := c.Crashed(); err != nil {
		return err
	}
	c.Heal()
	for i, r := range c.Replicas {
		in.LoseReplies(i, false)
		if err := r.Start(); err != nil {
			return err
		}
		r.Thaw()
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

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
