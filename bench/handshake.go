package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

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

func (r *registry) handshake(producer boot) []byte {
	return r.get("/handshake?producer_dp=0&producer=" + producer.name() + "&consumer=" + boot{engine: consumerNumber}.name())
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
	label string
	conn  *conn
	times stopwatch
}

// coldHandshakes times one client that meets a producer for the first time.
func coldHandshakes(ctx context.Context, b *bench) {
	embedded, replica := b.startRegistry(ctx, nil), b.startReplica(ctx)
	perRank := sglangHandshake(b.connect(b.startSGLang(ctx, producerRanks).address), producerRanks)
	producer := shape{parallel: engine.Parallel{TP: producerRanks}, portsOnly: true}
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
			baseline.time(perRank)
		}
	})
	for _, h := range timers {
		if misses := h.status().Cache.Misses; misses < int64(len(h.times)) {
			failf("%d handshakes should have missed the cache, and %d did", len(h.times), misses)
		}
		b.report(row{
			what: fmt.Sprintf("Cold handshake, TP%d, %s", producerRanks, h.label), got: span(median(h.times)),
			baseline: sglangWheel + ": " + span(median(baseline)), ratio: median(baseline) / median(h.times),
		})
	}
}

// timeNewBoot starts a new boot, which is in no cache, and asks for it.
func (h *handshakeTimer) timeNewBoot(ctx context.Context, t *template, producer boot) {
	check(t.register(ctx, h.conn, producer))
	retry.Sleep(ctx, 2*time.Millisecond) // The server is still deleting the last boot.
	request := h.handshake(producer)
	h.times.time(func() error {
		body, err := h.conn.ask(request)
		if err != nil {
			return err
		}
		return checkHandshake(body, producer, producerRanks)
	})
}

func checkHandshake(body []byte, producer boot, peers int) error {
	if got := bytes.Count(body, []byte(`"links":`)); got != peers {
		return fmt.Errorf("wrong answer: want %d peers, got %d: %.200s", peers, got, body)
	}
	return producer.check(body, 0)
}
