package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httputil"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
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
	registered, smallest := peersInUse, 0.0
	for life, engines := range []int{b.scaled(2048, 32), b.scaled(20480, 64)} {
		b.populateLightly(ctx, r, registered, engines)
		registered = engines
		chosen, whole := b.countedClient(r), b.countedClient(r)
		peers, table := chosen.NewPeerCache(client.PeerCacheOptions{}), whole.NewTable(client.TableOptions{})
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
		want := goal{"under 100 KiB", ours < 100<<10}
		if life == 0 {
			smallest = ours
		} else {
			want = goal{"flat", ours < 1.05*smallest}
		}
		b.headline(func() {
			b.report(row{
				what: fmt.Sprintf("Bytes of a peer cache that uses %d peers among %s engines, while %d others restart", peersInUse, count(engines), b.scaled(100, 4)),
				got:  size(ours), baseline: "watching the namespace: " + size(theirs), ratio: theirs / ours, goal: want,
			})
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

// cost is what the server spent on some watchers.
type cost struct{ bytes, cpu float64 }

func (c cost) String() string { return fmt.Sprintf("%s, CPU %s", size(c.bytes), span(c.cpu)) }

// ranksReconnect opens the watches of many ranks at once, and then restarts engines.
func ranksReconnect(ctx context.Context, b *bench) {
	r := b.startReplica(ctx)
	engines, ranks, restarts := b.scaled(2048, 32), b.scaled(4096, 8), b.scaled(100, 4)
	b.populateLightly(ctx, r, 0, engines)
	chosen := b.watchAndRestart(ctx, r, ranks, restarts, 1, func() []byte {
		// The last engine to restart stands for the rank's own.
		choice := engine.Choice{Engines: []string{boot{engine: restarts - 1}.name()}}
		for _, i := range rand.Perm(engines)[:peersInUse] {
			choice.Engines = append(choice.Engines, boot{engine: i}.name())
		}
		return request(http.MethodPost, namespacePath+"/watch?lean=true", r.secret, encode(choice))
	})
	whole := b.watchAndRestart(ctx, r, ranks, restarts, 2, func() []byte { return r.get("/watch") })
	for i, what := range []string{count(ranks) + " such ranks connect", fmt.Sprintf("Then %d engines restart", restarts)} {
		b.headline(func() {
			b.report(row{
				what: what, got: chosen[i].String(), baseline: "watching the namespace: " + whole[i].String(), ratio: whole[i].bytes / chosen[i].bytes,
				goal: goal{"a fiftieth of the bytes, a tenth of the CPU", whole[i].bytes >= 50*chosen[i].bytes && whole[i].cpu >= 10*chosen[i].cpu},
			})
		})
	}
}

// watchAndRestart returns the cost until all have their snapshots, and from then until all have heard of the last restart.
func (b *bench) watchAndRestart(ctx context.Context, r *registry, ranks, restarts, life int, watch func() []byte) (costs [2]cost) {
	defer b.cleanUpTo(len(b.cleanups))
	var received atomic.Int64
	streams := make([]io.Reader, ranks)
	phase := func(each func(rank int) error, meanwhile func()) cost {
		before := cpuSeconds(r.pid)
		var group errgroup.Group
		for rank := range ranks {
			group.Go(func() error { return each(rank) })
		}
		meanwhile()
		check(group.Wait())
		return cost{float64(received.Swap(0)), cpuSeconds(r.pid) - before}
	}
	conns := make([]*conn, ranks)
	for i := range conns {
		conns[i] = b.connect(r.address)
	}
	b.progress.at("%d ranks connect", ranks)
	costs[0] = phase(func(rank int) (err error) {
		streams[rank], err = conns[rank].openStream(ctx, watch())
		if err != nil {
			return err
		}
		return readUntil(streams[rank], []byte(`],"settled":`), &received)
	}, func() {})
	last := []byte(`"boot_id":"` + boot{engine: restarts - 1, life: life}.id())
	costs[1] = phase(func(rank int) error { return readUntil(streams[rank], last, &received) }, func() { b.restart(ctx, r, restarts, 0, life) })
	return costs
}

// openStream returns a watch's body. It waits out an overloaded server.
func (c *conn) openStream(ctx context.Context, watch []byte) (io.Reader, error) {
	for {
		if err := c.send(watch); err != nil {
			return nil, err
		}
		r, _, err := c.head()
		if err == nil && r.status == http.StatusOK {
			return httputil.NewChunkedReader(c.reader), nil
		}
		c.close()
		if err != nil || r.status != http.StatusTooManyRequests || !retry.Sleep(ctx, time.Second) {
			return nil, errors.Join(err, r.failure())
		}
	}
}

// readUntil reads and counts a stream until it has had a mark, and keeps next to none of it.
func readUntil(stream io.Reader, mark []byte, received *atomic.Int64) error {
	buffer, kept := make([]byte, 32<<10), 0
	for {
		n, err := stream.Read(buffer[kept:])
		received.Add(int64(n))
		if bytes.Contains(buffer[:kept+n], mark) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading a watch: %w", err)
		}
		kept = copy(buffer, buffer[max(kept+n-len(mark), 0):kept+n])
	}
}
