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
func (b *bench) peerCache(ctx context.Context, r *registry) (*client.PeerCache, error) {
	c, err := client.New(client.Options{Servers: []string{"http://" + r.address}, Namespace: "default", Token: r.secret})
	if err != nil {
		return nil, err
	}
	peers := c.NewPeerCache(client.PeerCacheOptions{})
	b.atEnd(func() {
		peers.Close()
		c.Close()
	})
	return peers, await(ctx, "the cache watches", func() error {
		if watch := peers.Stats().Watch; !watch.Synced {
			return errors.Join(errors.New("no snapshot"), watch.Err)
		}
		return nil
	})
}

func clientCacheHits(ctx context.Context, b *bench) error {
	r, err := b.startRegistry(ctx, nil)
	if err != nil {
		return err
	}
	if err := b.populate(ctx, r, 1); err != nil {
		return err
	}
	if err := b.goHits(ctx, r); err != nil {
		return err
	}
	return b.pythonHits(ctx, r)
}

func (b *bench) goHits(ctx context.Context, r *registry) error {
	peers, err := b.peerCache(ctx, r)
	if err != nil {
		return err
	}
	query, id := client.LookupQuery{Name: boot{}.name()}, boot{}.id()
	lookUp := func(times int) error {
		for range times {
			peer, err := peers.Lookup(ctx, query)
			if err != nil {
				return err
			}
			right := peer.Engine.BootID == id && len(peer.Workers) == engineWorkers
			if peer.Release(); !right {
				return errors.New("wrong answer from the cache")
			}
		}
		return nil
	}
	if err := lookUp(1); err != nil {
		return err
	}
	hits := b.scaled(1_000_000, 100_000)
	var times, allocations []float64
	requests, err := r.requestsDuring(func() error {
		for range b.repeats {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			began := time.Now()
			if err := lookUp(hits); err != nil {
				return err
			}
			elapsed := time.Since(began)
			runtime.ReadMemStats(&after)
			times, allocations = append(times, elapsed.Seconds()/float64(hits)), append(allocations, float64(after.Mallocs-before.Mallocs)/float64(hits))
		}
		return nil
	})
	if err != nil {
		return err
	}
	// The count is of the whole process, where a timer or a bookmark may add a few.
	each := median(allocations)
	b.report(row{
		what: "Client cache hit, Go", got: fmt.Sprintf("%s, %.2f allocations; %s requests in %s hits", span(median(times)), each, count(requests), count(hits*b.repeats)),
		goal: goal{"no network, no allocation", requests == 0 && each < 0.005},
	})
	return nil
}

func (b *bench) pythonHits(ctx context.Context, r *registry) error {
	b.progress.at("Python")
	python := filepath.Join(b.root, "python")
	cmd := exec.CommandContext(ctx, "python3", filepath.Join(python, "bench", "cache_hit.py"), "http://"+r.address, "--rounds", fmt.Sprint(b.scaled(2000, 20)))
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "KVREGISTRY_") })
	cmd.Env, cmd.Stderr = append(cmd.Env, "PYTHONPATH="+filepath.Join(python, "src"), "KVREGISTRY_TOKEN="+r.secret), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return fmt.Errorf("cache_hit.py: %w", err)
	}
	var got struct {
		Hit    float64 `json:"hit_median_ns"`
		Server float64 `json:"server_median_ns"`
	}
	if json.Unmarshal(out, &got) != nil || min(got.Hit, got.Server) <= 0 {
		return fmt.Errorf("cache_hit.py printed no times: %.200q", out)
	}
	ratio := got.Server / got.Hit
	b.report(row{what: "Client cache hit, Python", got: span(got.Hit / 1e9), baseline: "asking the server: " + span(got.Server/1e9), ratio: ratio, goal: atLeast(100)(ratio)})
	return nil
}
