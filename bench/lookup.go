package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
)

// hotKey is one size of reply, and the least ratio to etcd that is wanted for it.
type hotKey struct {
	label, query string
	workers      int
	overEtcd     float64
}

func hotKeys() []hotKey { return []hotKey{{"4 KiB", "?tp=0", 1, 2}, {"32 KiB", "", engineWorkers, 4}} }

func (k hotKey) request(r *registry) []byte {
	return r.get("/engines/" + boot{}.name() + "/workers" + k.query)
}

// hotLookups races the ways to fetch the same bytes.
func hotLookups(ctx context.Context, b *bench) {
	embedded := b.startRegistry(ctx, nil)
	b.populate(ctx, embedded, 1)
	for _, k := range hotKeys() {
		body := b.referenceReply(ctx, embedded, k.request(embedded), boot{}, k.workers)
		own, bare := embedded.contender("lookup "+k.label+" embedded", b.repeaters(embedded.address, k.request(embedded), body)), b.bareContender(ctx, body, "joined")
		b.race(ctx, bare, own)
		b.compare("Hot key, "+k.label+", embedded etcd", own, bare, atLeast(0.85))
	}
	b.onEachSetup(func(s setup) {
		replica := b.startRegistry(ctx, b.startEtcd(ctx, s))
		b.populate(ctx, replica, 1)
		for _, k := range hotKeys() {
			k.raceEtcd(ctx, b, replica, s)
		}
	})
}

// referenceReply asks once, and returns the answer that every later one must equal.
func (b *bench) referenceReply(ctx context.Context, r *registry, get []byte, of boot, workers int) []byte {
	body := must(b.connect(r.address).askUntilServed(ctx, get))
	check(of.check(body, workers))
	return bytes.Clone(body)
}

func (k hotKey) raceEtcd(ctx context.Context, b *bench, replica *registry, s setup) {
	body := b.referenceReply(ctx, replica, k.request(replica), boot{}, k.workers)
	check(replica.etcd.put(ctx, "/direct/hot", body))
	direct := b.etcdContender(ctx, replica.etcd, func(get etcdGetter) error {
		got, err := get("/direct/hot")
		return cmp.Or(err, same(got, body))
	})
	through := replica.contender("lookup "+k.label+" "+s.name, b.repeaters(replica.address, k.request(replica), body))
	b.race(ctx, through, direct)
	b.headline(func() { b.compare("Hot key, "+k.label+", "+s.name, through, direct, atLeast(k.overEtcd)) })
	reads := through.spent.etcdRequests / through.answered
	b.report(row{
		what: "etcd reads per lookup, " + k.label + ", " + s.name, got: fmt.Sprintf("%.3f", reads),
		baseline: fmt.Sprintf("%s: %.3f", direct.name, direct.spent.etcdRequests/direct.answered), goal: goal{"at most 0.1", reads <= 0.1},
	})
	b.plot("One hot key, "+k.label+", "+s.name, through, direct)
}
