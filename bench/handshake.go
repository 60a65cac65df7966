package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	producerRanks = 16
	// consumerNumber is clear of every producer's.
	consumerNumber = 1 << 20
)

// addConsumer registers a TP1 decoder, which needs every TP rank of a producer.
func (b *bench) addConsumer(ctx context.Context, r *registry) error {
	t := shape{role: engine.Decode, parallel: engine.Parallel{TP: 1}}.templates(b.secret)[0]
	return t.register(ctx, b.connect(r.address), boot{engine: consumerNumber})
}

func (r *registry) handshake(producer boot) []byte {
	return r.get("/handshake?producer_dp=0&producer=" + producer.name() + "&consumer=" + boot{engine: consumerNumber}.name())
}

// stopwatch collects the seconds that some calls took, but not those that were shed.
type stopwatch []float64

func (s *stopwatch) time(call func() error) error {
	began := time.Now()
	err := call()
	if err == nil {
		*s = append(*s, time.Since(began).Seconds())
	}
	if errors.Is(err, errShed) {
		return nil
	}
	return err
}

// greeter times first handshakes with one server.
type greeter struct {
	*registry
	label      string
	conn       *conn
	cold, warm stopwatch
}

// coldHandshakes times one client that meets a producer for the first time.
func coldHandshakes(ctx context.Context, b *bench) error {
	embedded, replica, err := b.startBoth(ctx)
	if err != nil {
		return err
	}
	name, perRank, producer, err := b.perRankBaseline(ctx, replica.etcd)
	if err != nil {
		return err
	}
	greeters := []*greeter{{registry: embedded, label: "embedded etcd"}, {registry: replica, label: "replica"}}
	for _, g := range greeters {
		if err := b.addConsumer(ctx, g.registry); err != nil {
			return err
		}
		g.conn = b.connect(g.address)
	}
	var baseline stopwatch
	t, samples := producer.templates(b.secret)[0], b.scaled(40*b.repeats, 5)
	if err := b.profiled(ctx, "handshake replica", replica, func() error {
		for life := range samples {
			b.progress.at("handshake %d of %d", life+1, samples)
			for _, g := range greeters {
				if err := g.meet(ctx, t, boot{life: life}); err != nil {
					return err
				}
			}
			if err := baseline.time(perRank); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		return nil
	}); err != nil {
		return err
	}
	for _, g := range greeters {
		s, err := g.status()
		if err != nil {
			return err
		}
		if s.Cache.Misses < int64(len(g.cold)) {
			return fmt.Errorf("%d handshakes should have missed the cache, and %d did", len(g.cold), s.Cache.Misses)
		}
		for i, times := range []stopwatch{g.cold, g.warm} {
			ratio := median(baseline) / median(times)
			b.report(row{
				what: fmt.Sprintf("Cold handshake, TP%d, %s, LRU %s", producerRanks, g.label, [...]string{"cold", "warm"}[i]),
				got:  span(median(times)), baseline: name + ": " + span(median(baseline)), ratio: ratio, goal: atLeast(5)(ratio),
			})
		}
	}
	return b.countRoundTrips(ctx, replica)
}

// perRankBaseline returns a handshake of a request for each rank, and the producer that has the same to tell.
func (b *bench) perRankBaseline(ctx context.Context, store *etcd) (name string, handshake func() error, producer shape, err error) {
	producer.parallel.TP = producerRanks
	sglang, err := b.startSGLang(ctx, producerRanks)
	if err != nil {
		return "", nil, producer, err
	}
	if producer.portsOnly = sglang != nil; sglang != nil {
		return fmt.Sprintf("bootstrap server of %s, %d requests", sglang.name, 1+producerRanks), sglangHandshake(sglang.address, producerRanks), producer, nil
	}
	values := map[string][]byte{}
	for tp := range producerRanks {
		values[fmt.Sprint("/direct/", tp)] = encode(producer.worker(engine.Rank{TP: tp}))
	}
	get, err := b.etcdGetter(ctx, store)
	return fmt.Sprintf("etcd, %d Gets (no SGLang here)", producerRanks), func() error {
		for key, want := range values {
			got, err := get(key)
			if err := errors.Join(err, same(got, want)); err != nil {
				return err
			}
		}
		return nil
	}, producer, errors.Join(err, store.putAll(ctx, values))
}

// meet starts a new boot, which is in no cache, and asks for it twice.
func (g *greeter) meet(ctx context.Context, t *template, producer boot) error {
	if err := t.register(ctx, g.conn, producer); err != nil {
		return err
	}
	retry.Sleep(ctx, 2*time.Millisecond) // The server is still tidying up after the last boot.
	request := g.handshake(producer)
	for _, watch := range []*stopwatch{&g.cold, &g.warm} {
		if err := watch.time(func() error {
			body, err := g.conn.ask(request)
			if err != nil {
				return err
			}
			return checkHandshake(body, producer, producerRanks)
		}); err != nil {
			return err
		}
	}
	return nil
}

func checkHandshake(body []byte, producer boot, peers int) error {
	if got := bytes.Count(body, []byte(`"links":`)); got != peers {
		return fmt.Errorf("wrong answer: want %d peers, got %d: %.200s", peers, got, body)
	}
	return producer.check(body, 0)
}

// countRoundTrips asks the server what the Go client's first handshake took.
func (b *bench) countRoundTrips(ctx context.Context, r *registry) error {
	peers, err := b.peerCache(ctx, r)
	if err != nil {
		return err
	}
	requests, err := r.requestsDuring(func() error {
		peer, err := peers.Handshake(ctx, client.HandshakeQuery{Producer: boot{}.name(), Consumer: boot{engine: consumerNumber}.name()})
		if err != nil {
			return err
		}
		defer peer.Release()
		if len(peer.Workers) != producerRanks {
			return fmt.Errorf("wrong answer: want %d peers, got %d", producerRanks, len(peer.Workers))
		}
		return nil
	})
	if err != nil {
		return err
	}
	b.report(row{what: "Cold handshake, requests by the Go client", got: count(requests), goal: goal{"one round trip", requests == 1}})
	return nil
}
