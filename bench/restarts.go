package main

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const restartsPerSecond = 50

// restarter returns what restarts random engines at a steady pace, and counts them.
func (s *lookupSet) restarter(done *tally, restart func(boot) error) func(context.Context) error {
	return func(ctx context.Context) error {
		began, n := time.Now(), 0
		const interval = time.Second / restartsPerSecond
		for ; n == 0 || retry.Sleep(ctx, time.Until(began.Add(time.Duration(n)*interval))) && ctx.Err() == nil; n++ {
			i := rand.N(len(s.lives))
			next := boot{i, int(s.lives[i].Load()) + 1}
			if err := restart(next); err != nil {
				return err
			}
			s.lives[i].Store(int64(next.life))
		}
		done.rates = append(done.rates, float64(n)/time.Since(began).Seconds())
		return nil
	}
}

// lookupsDuringRestarts reads many keys from one replica while new boots arrive through another.
func lookupsDuringRestarts(ctx context.Context, b *bench) {
	for _, s := range []setup{oneMember, production} {
		b.raceDuringRestarts(ctx, s)
	}
}

func (b *bench) raceDuringRestarts(ctx context.Context, s setup) {
	defer b.cleanUpTo(len(b.cleanups))
	writer := b.startRegistry(ctx, b.startEtcd(ctx, s))
	reader := b.startRegistry(ctx, writer.etcd)
	engines := b.scaled(256, peersInUse)
	b.populate(ctx, writer, engines)
	ours, theirs := newLookupSet(reader, engines), newLookupSet(reader, engines)
	keys := make([]string, len(theirs.requests))
	for i := range keys {
		keys[i] = fmt.Sprintf("/direct/%08x", i)
	}
	// This warms the replica, and gives etcd's own keys the same bytes.
	values := make([][]byte, len(keys))
	b.forEach(ctx, reader.address, len(keys), func(c *conn, i int) error {
		body, err := c.askUntilServed(ctx, ours.requests[i])
		if err != nil {
			return err
		}
		values[i] = append(values[i], body...)
		return writer.etcd.put(ctx, keys[i], body)
	})

	var restarts, rewrites tally
	through := b.readWhileRestarting(ctx, "restarts "+s.name, reader, writer, ours, &restarts, ours.lookUpAny)
	direct := b.etcdContender(ctx, writer.etcd, func(get etcdGetter) error {
		key := theirs.anyKey()
		want := theirs.current(key)
		body, err := get(keys[key])
		if err != nil {
			return err
		}
		return want.check(body, 1)
	})
	direct.meanwhile = theirs.restarter(&rewrites, func(next boot) error {
		puts := map[string][]byte{}
		for key := next.engine * engineWorkers; len(puts) < engineWorkers; key++ {
			puts[keys[key]] = next.relabel(values[key])
		}
		return writer.etcd.putAll(ctx, puts)
	})
	b.race(ctx, through, direct)
	b.compare(fmt.Sprintf("Fresh lookups of %s keys while %s engines a second restart (%s in the baseline), %s",
		count(len(keys)), count(restarts.rate()), count(rewrites.rate()), s.name), through, direct)
	b.raceBatches(ctx, s, reader, writer, ours)
}

func (b *bench) readWhileRestarting(
	ctx context.Context, name string, reader, writer *registry, set *lookupSet, restarts *tally, read func(*conn) error,
) *contender {
	through := reader.contender(name, b.callers(reader.address, read))
	through.servers = append(through.servers, writer.pid)
	t, c := shape{}.templates(b.secret)[0], b.connect(writer.address)
	through.meanwhile = set.restarter(restarts, func(next boot) error { return t.register(ctx, c, next) })
	return through
}

// raceBatches has each caller fetch whole engines as a node does. The baseline keeps each under one key.
func (b *bench) raceBatches(ctx context.Context, s setup, reader, writer *registry, ours *lookupSet) {
	theirs, t := newLookupSet(reader, len(ours.lives)), shape{}.templates(b.secret)[0]
	put := func(next boot) error { return writer.etcd.put(ctx, string(next.key()), t.fill(nil, next)) }
	b.forEach(ctx, writer.address, len(ours.lives), func(c *conn, i int) error {
		// The first race has used up much of the leases.
		return cmp.Or(t.register(ctx, c, boot{i, int(ours.lives[i].Add(1))}), put(boot{engine: i}))
	})
	var restarts, rewrites tally
	through := b.readWhileRestarting(ctx, "batches "+s.name, reader, writer, ours, &restarts, func(c *conn) error {
		return ours.fetchSome(func(engines []int) ([][]byte, error) {
			body, err := c.ask(reader.lookups(engines))
			if err != nil {
				return nil, err
			}
			return splitLookups(body, len(engines))
		})
	})
	direct := &contender{name: "etcd transaction of ranges", servers: writer.etcd.pids, meanwhile: theirs.restarter(&rewrites, put)}
	for range b.connections {
		kv := pb.NewKVClient(b.dialEtcd(writer.etcd))
		direct.callers = append(direct.callers, func() error {
			return theirs.fetchSome(func(engines []int) ([][]byte, error) { return fetchRanges(ctx, kv, engines) })
		})
	}
	b.race(ctx, through, direct)
	b.compare(fmt.Sprintf("A node fetches %d peers of %d ranks, fresh, while %s engines a second restart (%s in the baseline), %s",
		peersInUse, engineWorkers, count(restarts.rate()), count(rewrites.rate()), s.name), through, direct)
}
