package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
	"github.com/kvregistry/kvregistry/internal/token"
)

const (
	noiseCommand = "noise"
	// quietPause separates the quiet namespace's writes, so that each meets the noise at its full strength.
	quietPause = 20 * time.Millisecond
)

// makeNoise is the noisy tenant's process. It prints its replies by status when it is told to stop.
func makeNoise(args []string) error {
	scale, err := strconv.ParseFloat(args[2], 64)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	b, tenant := bench{options: options{scale: scale}}, &noise.Tenant{URLs: args[:1], Token: args[1]}
	tenant.Run(ctx, noise.Load{Flood: b.scaled(256, 4), Crashing: b.scaled(2, 1), SlowReaders: b.scaled(160, 4), Wide: 8 * b.scaled(128, 1)})
	return json.NewEncoder(os.Stdout).Encode(tenant.Replies())
}

// quietTimes are those of the quiet namespace's writes, in seconds.
type quietTimes struct{ takeovers, crashes []float64 }

// noisyNeighbour times one namespace's writes, in turns, alone and beside a tenant that takes all it can.
func noisyNeighbour(ctx context.Context, b *bench) {
	secret := must(token.Add(b.tokens, api.Grant{Name: "noisy", Role: api.Worker, Namespaces: []string{noise.Namespace}}))
	for _, server := range []struct {
		name  string
		start func() *registry
	}{
		{"embedded etcd", func() *registry { return b.startRegistry(ctx, nil) }},
		{"replica", func() *registry { return b.startReplica(ctx) }},
	} {
		var idle, noisy quietTimes
		replies := map[int]int{}
		for turn := range b.repeats {
			b.progress.at("%s, turn %d of %d", server.name, turn+1, b.repeats)
			// A new server for each turn, as an old one would still be tidying up after the noise.
			mark := len(b.cleanups)
			r := server.start()
			c := must(client.New(client.Options{Servers: []string{"http://" + r.address}, Namespace: "default", Token: r.secret}))
			b.atEnd(c.Close)
			idle.measure(ctx, c, b.scaled(100, 3))
			stop := b.startNoise(ctx, r, secret)
			b.profiled(ctx, "neighbour", r, func() { noisy.measure(ctx, c, b.scaled(100, 3)) })
			stop(replies)
			b.cleanUpTo(mark)
		}
		report := func(what string, noisy, idle []float64) {
			describe := func(times []float64) string {
				return fmt.Sprintf("p99 %s, median %s", span(quantile(times, 0.99)), span(median(times)))
			}
			ratio := quantile(noisy, 0.99) / quantile(idle, 0.99)
			b.report(row{
				what: fmt.Sprintf("%s beside a noisy namespace, %s, %d times", what, server.name, len(noisy)),
				got:  describe(noisy), baseline: "idle: " + describe(idle), ratio: ratio, goal: atMost(10)(ratio),
			})
		}
		report("Takeover", noisy.takeovers, idle.takeovers)
		report("Crash report", noisy.crashes, idle.crashes)
		b.report(row{what: "The noisy namespace's writes meanwhile, " + server.name, got: fmt.Sprintf("%s taken, %s refused", count(replies[200]+replies[204]), count(replies[429]+replies[507]))})
	}
}

// measure fails on any refusal.
func (q *quietTimes) measure(ctx context.Context, c *client.Client, times int) {
	timed := func(write func() error) float64 {
		retry.Sleep(ctx, quietPause)
		began := time.Now()
		check(write())
		return time.Since(began).Seconds()
	}
	for range times {
		var next *engine.Registration
		start := func() error {
			next = &engine.Registration{
				BootID: uuid.NewString(), Lease: uuid.NewString(), Spec: engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "m"}},
				Workers: []engine.Worker{{Host: "node.example", Ports: map[string]int{"rpc": 1024}, Payload: make([]byte, 4<<10)}},
			}
			_, err := c.Publish(ctx, "quiet", next)
			return err
		}
		check(start())
		q.takeovers = append(q.takeovers, timed(start))
		q.crashes = append(q.crashes, timed(func() error { return c.Release(ctx, next.Lease, engine.ReasonCrashed) }))
	}
}

// startNoise returns once the noise is under way. Its process has the lowest priority, as
// it stands for other machines: it gets the CPU that it takes to keep the server busy.
func (b *bench) startNoise(ctx context.Context, r *registry, secret string) (stop func(replies map[int]int)) {
	p := &testkit.Process{
		Path: "nice", Args: []string{"-n", "19", must(os.Executable()), noiseCommand, "http://" + r.address, secret, fmt.Sprint(b.scale)},
		LogFile: filepath.Join(must(os.MkdirTemp(b.scratch, "noise")), "log"),
	}
	check(p.Start())
	b.atEnd(p.Kill)
	check(await(ctx, "the noise has begun", func() error {
		if engines := r.status().Engines[engine.Ready]; engines <= b.scaled(256, 4) {
			return fmt.Errorf("only %d engines are ready", engines)
		}
		return nil
	}))
	return func(replies map[int]int) {
		check(p.Crashed())
		p.Signal(syscall.SIGTERM)
		var got map[int]int
		check(await(ctx, "the noise has ended", func() error { return json.Unmarshal([]byte(p.Log()), &got) }))
		for status, n := range got {
			replies[status] += n
		}
	}
}
