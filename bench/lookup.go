package main

import (
	"bytes"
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
func hotLookups(ctx context.Context, b *bench) error {
	embedded, replica, err := b.startBoth(ctx)
	if err != nil {
		return err
	}
	consul, err := b.startConsul(ctx)
	if err != nil {
		return err
	}
	for _, r := range []*registry{embedded, replica} {
		if err := b.populate(ctx, r, 1); err != nil {
			return err
		}
	}
	for _, key := range []hotKey{{"4 KiB", "?tp=0", 1, 2}, {"32 KiB", "", engineWorkers, 4}} {
		if err := key.race(ctx, b, embedded, replica, consul); err != nil {
			return err
		}
	}
	return nil
}

// startBoth starts the registry in each of its two forms.
func (b *bench) startBoth(ctx context.Context) (embedded, replica *registry, err error) {
	if embedded, err = b.startRegistry(ctx, nil); err != nil {
		return nil, nil, err
	}
	replica, err = b.startReplica(ctx)
	return embedded, replica, err
}

// learn asks once, and returns the answer that every later one must equal.
func (b *bench) learn(ctx context.Context, r *registry, get []byte, of boot, workers int) ([]byte, error) {
	body, err := b.connect(r.address).insist(ctx, get)
	if err != nil {
		return nil, err
	}
	return bytes.Clone(body), of.check(body, workers)
}

func (k hotKey) race(ctx context.Context, b *bench, embedded, replica *registry, consul *process) error {
	get := embedded.get("/engines/" + boot{}.name() + "/workers" + k.query)
	body, err := b.learn(ctx, embedded, get, boot{}, k.workers)
	if err != nil {
		return err
	}
	// The two differ in their start time, which is not always as long.
	replicaBody, err := b.learn(ctx, replica, get, boot{}, k.workers)
	if err != nil {
		return err
	}
	plain, err := b.startBare(ctx, body)
	if err != nil {
		return err
	}
	if err := replica.etcd.put(ctx, "/direct/hot", replicaBody); err != nil {
		return err
	}
	direct, err := b.etcdContender(ctx, replica.etcd, func(get etcdGetter) error {
		got, err := get("/direct/hot")
		if err != nil {
			return err
		}
		return same(got, replicaBody)
	})
	if err != nil {
		return err
	}
	var (
		bare    = &contender{name: "bare net/http", callers: b.repeaters(plain.address, get, body), servers: []pid{plain.pid}}
		own     = embedded.contender("lookup "+k.label+" embedded", b.repeaters(embedded.address, get, body))
		through = replica.contender("lookup "+k.label+" replica", b.repeaters(replica.address, get, replicaBody))
		field   = []*contender{bare, own, through, direct}
		kv      *contender
	)
	if consul != nil {
		if _, err := fetch(consul.address, request(http.MethodPut, "/v1/kv/hot", "", body)); err != nil {
			return err
		}
		kv = &contender{name: consul.name, callers: b.repeaters(consul.address, request(http.MethodGet, "/v1/kv/hot?raw", "", nil), body), servers: []pid{consul.pid}}
		field = append(field, kv)
	}
	if err := b.race(ctx, field...); err != nil {
		return err
	}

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
	return nil
}
