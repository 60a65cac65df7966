package main

import (
	"bytes"
	"cmp"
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
func (b *bench) addConsumer(ctx context.Context, r *registry) {
	t := shape{role: engine.Decode, parallel: engine.Parallel{TP: 1}}.templates(b.secret)[0]
	check(t.register(ctx, b.connect(r.address), boot{engine: consumerNumber}))
}

func (r *registry) handshake(producer boot, more string) []byte {
	return r.get("/handshake?producer_dp=0&producer=" + producer.name() + "&consumer=" + boot{engine: consumerNumber}.name() + more)
}

// stopwatch collects the seconds that some calls took, but not those that were shed.
type stopwatch []float64

func (s *stopwatch) time(call func() error) {
	began := time.Now()
	if err := call(); !errors.Is(err, errShed) {
		check(err)
		*s = append(*s, time.Since(began).Seconds())
	}
}

// handshakeTimer times first handshakes with one server.
type handshakeTimer struct {
	*registry
	label      string
	conn       *conn
	cold, warm stopwatch
}

// coldHandshakes times one client that meets a producer for the first time.
func coldHandshakes(ctx context.Context, b *bench) {
	embedded, replica := b.startRegistry(ctx, nil), b.startReplica(ctx)
	name, perRank, producer := b.perRankBaseline(ctx, replica.etcd)
	timers := []*handshakeTimer{
		{registry: embedded, label: "embedded etcd"}, {registry: replica, label: oneMember.name},
		{registry: b.startRegistry(ctx, b.startEtcd(ctx, production)), label: production.name},
	}
	for _, h := range timers {
		b.addConsumer(ctx, h.registry)
		h.conn = b.connect(h.address)
	}
	var baseline stopwatch
	t, samples := producer.templates(b.secret)[0], b.scaled(40*b.repeats, 5)
	b.profiled(ctx, "handshake replica", replica, func() {
		for life := range samples {
			b.progress.at("handshake %d of %d", life+1, samples)
			for _, h := range timers {
				h.timeNewBoot(ctx, t, boot{life: life})
			}
			if err := attempt(func() { baseline.time(perRank) }); err != nil {
				failf("%s: %w", name, err)
			}
		}
	})
	for _, h := range timers {
		if misses := h.status().Cache.Misses; misses < int64(len(h.cold)) {
			failf("%d handshakes should have missed the cache, and %d did", len(h.cold), misses)
		}
		for i, times := range []stopwatch{h.cold, h.warm} {
			ratio := median(baseline) / median(times)
			r := row{
				what: fmt.Sprintf("Cold handshake, TP%d, %s, LRU %s", producerRanks, h.label, [...]string{"cold", "warm"}[i]),
				got:  span(median(times)), baseline: name + ": " + span(median(baseline)), ratio: ratio, goal: atLeast(5)(ratio),
			}
			if i == 0 && h.etcd != nil {
				r.got += fmt.Sprintf(", or %s times one trip to etcd (the LRU warm)", digits(median(h.cold)/median(h.warm)))
				b.headline(func() { b.report(r) })
			} else {
				b.report(r)
			}
		}
	}
	b.countRoundTrips(ctx, replica)
}

// perRankBaseline returns a handshake that makes a request for each rank, and a producer with the same data.
func (b *bench) perRankBaseline(ctx context.Context, store *etcd) (name string, handshake func() error, producer shape) {
	producer.parallel.TP = producerRanks
	if sglang := b.startSGLang(ctx, producerRanks); sglang != nil {
		producer.portsOnly = true
		return fmt.Sprintf("bootstrap server of %s, %d requests", sglangWheel, 1+producerRanks), sglangHandshake(sglang.address, producerRanks), producer
	}
	values := map[string][]byte{}
	for tp := range producerRanks {
		values[fmt.Sprint("/direct/", tp)] = encode(producer.worker(engine.Rank{TP: tp}))
	}
	check(store.putAll(ctx, values))
	get := b.etcdGetter(ctx, store)
	return fmt.Sprintf("etcd, %d Gets (no SGLang here)", producerRanks), func() error {
		for key, want := range values {
			got, err := get(key)
			if err := errors.Join(err, same(got, want)); err != nil {
				return err
			}
		}
		return nil
	}, producer
}

// timeNewBoot starts a new boot, which is in no cache, and asks for it twice.
func (h *handshakeTimer) timeNewBoot(ctx context.Context, t *template, producer boot) {
	check(t.register(ctx, h.conn, producer))
	retry.Sleep(ctx, 2*time.Millisecond) // The server is still deleting the last boot.
	request := h.handshake(producer, "")
	for _, watch := range []*stopwatch{&h.cold, &h.warm} {
		watch.time(func() error {
			body, err := h.conn.ask(request)
			return cmp.Or(err, checkHandshake(body, producer, producerRanks))
		})
	}
}

func checkHandshake(body []byte, producer boot, peers int) error {
	if got := bytes.Count(body, []byte(`"links":`)); got != peers {
		return fmt.Errorf("wrong answer: want %d peers, got %d: %.200s", peers, got, body)
	}
	return producer.check(body, 0)
}

// countRoundTrips asks the server what the Go client's first handshake took.
func (b *bench) countRoundTrips(ctx context.Context, r *registry) {
	peers := b.peerCache(ctx, r)
	before := r.requests()
	peer := must(peers.Handshake(ctx, client.HandshakeQuery{Producer: boot{}.name(), Consumer: boot{engine: consumerNumber}.name()}))
	defer peer.Release()
	if len(peer.Workers) != producerRanks {
		failf("wrong answer: want %d peers, got %d", producerRanks, len(peer.Workers))
	}
	requests := r.requests() - before
	b.report(row{what: "Cold handshake, requests by the Go client", got: count(requests), goal: goal{"one round trip", requests == 1}})
}
