package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/client"
)

// peerCache returns the Go client's cache, once it is watching.
func (b *bench) peerCache(ctx context.Context, r *registry) *client.PeerCache {
	c := must(client.New(client.Options{Servers: []string{"http://" + r.address}, Namespace: "default", Token: r.secret}))
	b.atEnd(c.Close)
	peers := c.NewPeerCache(client.PeerCacheOptions{})
	b.atEnd(peers.Close)
	check(await(ctx, "the cache watches", func() error {
		if watch := peers.Stats().Watch; !watch.Synced {
			return errors.Join(errors.New("no snapshot"), watch.Err)
		}
		return nil
	}))
	return peers
}

func clientCacheHits(ctx context.Context, b *bench) {
	r := b.startRegistry(ctx, nil)
	b.populate(ctx, r, 1)
	b.goHits(ctx, r)
	b.pythonHits(ctx, r)
}

func (b *bench) goHits(ctx context.Context, r *registry) {
	peers := b.peerCache(ctx, r)
	query, id := client.LookupQuery{Name: boot{}.name()}, boot{}.id()
	lookUp := func(times int) {
		for range times {
			peer := must(peers.Lookup(ctx, query))
			if peer.Engine.BootID != id || len(peer.Workers) != engineWorkers {
				failf("wrong answer from the cache")
			}
			peer.Release()
		}
	}
	lookUp(1)
	hits := b.scaled(1_000_000, 100_000)
	var times, allocations []float64
	requestsBefore := r.requests()
	for range b.repeats {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		began := time.Now()
		lookUp(hits)
		elapsed := time.Since(began)
		runtime.ReadMemStats(&after)
		times, allocations = append(times, elapsed.Seconds()/float64(hits)), append(allocations, float64(after.Mallocs-before.Mallocs)/float64(hits))
	}
	requests := r.requests() - requestsBefore
	// The count is of the whole process, where a timer or a bookmark may add a few.
	each := median(allocations)
	b.report(row{
		what: "Client cache hit, Go", got: fmt.Sprintf("%s, %.2f allocations; %s requests in %s hits", span(median(times)), each, count(requests), count(hits*b.repeats)),
		goal: goal{"no network, no allocation", requests == 0 && each < 0.005},
	})
}

func (b *bench) pythonHits(ctx context.Context, r *registry) {
	b.progress.at("Python")
	python := filepath.Join(b.root, "python")
	cmd := exec.CommandContext(ctx, "python3", filepath.Join(python, "bench", "cache_hit.py"), "http://"+r.address, "--rounds", fmt.Sprint(b.scaled(2000, 20)))
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "KVREGISTRY_") })
	cmd.Env, cmd.Stderr = append(cmd.Env, "PYTHONPATH="+filepath.Join(python, "src"), "KVREGISTRY_TOKEN="+r.secret), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		failf("cache_hit.py: %w", err)
	}
	var got struct {
		Hit    float64 `json:"hit_median_ns"`
		Server float64 `json:"server_median_ns"`
	}
	if json.Unmarshal(out, &got) != nil || min(got.Hit, got.Server) <= 0 {
		failf("cache_hit.py printed no times: %.200q", out)
	}
	ratio := got.Server / got.Hit
	b.report(row{what: "Client cache hit, Python", got: span(got.Hit / 1e9), baseline: "asking the server: " + span(got.Server/1e9), ratio: ratio, goal: atLeast(100)(ratio)})
}
