package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

const (
	peersInUse = 16
	// lookupPause keeps a cache's first lookups apart, as they are when each follows a request.
	lookupPause = 100 * time.Millisecond
)

// peerCacheBytes counts all that a peer cache sends and receives, beside a client that watches the whole namespace.
func peerCacheBytes(ctx context.Context, b *bench) {
	r := b.startRegistry(ctx, nil)
	b.populate(ctx, r, peersInUse)
	registered := peersInUse
	for life, engines := range []int{b.scaled(2048, 32), b.scaled(20480, 64)} {
		b.populateLightly(ctx, r, registered, engines)
		registered = engines
		chosen, whole := b.countedClient(r), b.countedClient(r)
		peers, table := chosen.NewPeerCache(client.PeerCacheOptions{}), whole.NewTable(client.TableOptions{Lean: true})
		check(table.Wait(ctx))
		var last *client.Peer
		for i := range peersInUse {
			retry.Sleep(ctx, time.Duration(float64(lookupPause)*b.scale))
			query := client.LookupQuery{Name: boot{engine: i}.name(), TP: client.At(0)}
			last = must(peers.Lookup(ctx, query))
			_, _, err := whole.Lookup(ctx, query)
			check(err)
		}
		b.restart(ctx, r, b.scaled(100, 4), peersInUse, life+1)
		// When both have heard of this restart, they have heard of all the others.
		final := boot{engine: peersInUse - 1, life: life + 1}
		check(shape{}.templates(b.secret)[0].register(ctx, b.connect(r.address), final))
		check(await(ctx, "both have heard of the last restart", func() error {
			if s, _ := table.Get(final.name()); s.BootID != final.id() || peers.Stats().Entries != peersInUse-1 {
				return errors.New("one has not")
			}
			return nil
		}))
		last.Release()
		ours, theirs := float64(chosen.proxy.Bytes()), float64(whole.proxy.Bytes())
		peers.Close()
		table.Close()
		b.report(row{
			what: fmt.Sprintf("Bytes of a peer cache with %d peers among %s engines", peersInUse, count(engines)),
			got:  size(ours), baseline: "watching the namespace: " + size(theirs), ratio: theirs / ours,
		})
	}
}

type countedClient struct {
	*client.Client
	proxy *testkit.Proxy
}

func (b *bench) countedClient(r *registry) countedClient {
	proxy := must(testkit.NewProxy(r.address))
	b.atEnd(proxy.Close)
	c := must(client.New(client.Options{Servers: []string{"http://" + proxy.Addr}, Namespace: "default", Token: r.secret}))
	b.atEnd(c.Close)
	return countedClient{c, proxy}
}

// restart gives some engines, from a number on, a new boot, one after the other.
func (b *bench) restart(ctx context.Context, r *registry, engines, from, life int) {
	t, c := shape{portsOnly: true}.templates(b.secret)[0], b.connect(r.address)
	for i := range engines {
		check(t.register(ctx, c, boot{engine: from + i, life: life}))
	}
}
