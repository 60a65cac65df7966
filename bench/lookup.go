package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/http"
)

// hotKey is one size of reply, and the least ratio to etcd that is wanted for it.
type hotKey struct {
	label, query string
	workers      int
	overEtcd     float64
}

// hotLookups races five ways to fetch the same bytes.
func hotLookups(ctx context.Context, b *bench) {
	embedded, replica, consul := b.startRegistry(ctx, nil), b.startReplica(ctx), b.startConsul(ctx)
	b.populate(ctx, embedded, 1)
	b.populate(ctx, replica, 1)
	for _, key := range []hotKey{{"4 KiB", "?tp=0", 1, 2}, {"32 KiB", "", engineWorkers, 4}} {
		key.race(ctx, b, embedded, replica, consul)
	}
}

// referenceReply asks once, and returns the answer that every later one must equal.
func (b *bench) referenceReply(ctx context.Context, r *registry, get []byte, of boot, workers int) []byte {
	body := must(b.connect(r.address).askUntilServed(ctx, get))
	check(of.check(body, workers))
	return bytes.Clone(body)
}

func (k hotKey) race(ctx context.Context, b *bench, embedded, replica *registry, consul *process) {
	get := embedded.get("/engines/" + boot{}.name() + "/workers" + k.query)
	body := b.referenceReply(ctx, embedded, get, boot{}, k.workers)
	// The two differ in their start time, which is not always as long.
	replicaBody := b.referenceReply(ctx, replica, get, boot{}, k.workers)
	plain := b.startBare(ctx, body)
	check(replica.etcd.put(ctx, "/direct/hot", replicaBody))
	direct := b.etcdContender(ctx, replica.etcd, func(get etcdGetter) error {
		got, err := get("/direct/hot")
		return cmp.Or(err, same(got, replicaBody))
	})
	var (
		bare    = &contender{name: "bare net/http", callers: b.repeaters(plain.address, get, body), servers: []pid{plain.pid}}
		own     = embedded.contender("lookup "+k.label+" embedded", b.repeaters(embedded.address, get, body))
		through = replica.contender("lookup "+k.label+" replica", b.repeaters(replica.address, get, replicaBody))
		field   = []*contender{bare, own, through, direct}
		kv      *contender
	)
	if consul != nil {
		must(fetch(consul.address, request(http.MethodPut, "/v1/kv/hot", "", body)))
		kv = &contender{name: consul.name, callers: b.repeaters(consul.address, request(http.MethodGet, "/v1/kv/hot?raw", "", nil), body), servers: []pid{consul.pid}}
		field = append(field, kv)
	}
	b.race(ctx, field...)

	b.compare("Fresh lookup, "+k.label+", embedded etcd", own, bare, atLeast(0.85))
	b.compare("Fresh lookup, "+k.label+", replica", through, direct, atLeast(k.overEtcd))
	reads := through.spent.etcdRequests / through.answered
	b.report(row{
		what: "etcd reads per lookup, " + k.label, got: fmt.Sprintf("%.3f", reads),
		baseline: fmt.Sprintf("%s: %.3f", direct.name, direct.spent.etcdRequests/direct.answered), goal: goal{"at most 0.1", reads <= 0.1},
	})
	b.plot(k.label, bare.name, bare, false)
	b.plot(k.label, "kvregistry, embedded etcd", own, true)
	b.plot(k.label, "kvregistry, replica", through, true)
	if kv != nil {
		b.compare("Fresh lookup, "+k.label+", embedded etcd, against Consul", own, kv, nil)
		b.plot(k.label, kv.name, kv, false)
	}
	b.plot(k.label, direct.name, direct, false)
}
