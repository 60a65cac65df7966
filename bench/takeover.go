package main

import (
	"bytes"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const takeoverKey = "/direct/engine"

// watcherGroup is many watchers of one engine, each on its own connection.
type watcherGroup struct {
	size     int
	announce func(boot) error
	// life is the boot that is awaited, and pending the watchers yet to hear of it.
	life, pending atomic.Int64
	heard         chan time.Time
	failed        chan error
	times         []float64
}

func newWatcherGroup(announce func(boot) error) *watcherGroup {
	return &watcherGroup{announce: announce, heard: make(chan time.Time, 1), failed: make(chan error, 1)}
}

// add starts a watcher, which ends when its connection is closed.
func (g *watcherGroup) add(next func() ([]byte, error)) {
	g.size++
	go func() {
		for last := 0; ; {
			data, err := next()
			got, ok := bootIn(data)
			if err == nil && (!ok || got.life != int(g.life.Load())) {
				err = fmt.Errorf("wrong answer: want boot %d, got %.200s", g.life.Load(), data)
			}
			if err != nil {
				select {
				case g.failed <- err:
				default:
				}
				return
			}
			if got.life > last && g.pending.Add(-1) == 0 {
				g.heard <- time.Now()
			}
			last = got.life
		}
	}()
}

// takeOver times from sending the write until the last watcher has the new boot.
func (g *watcherGroup) takeOver(ctx context.Context, life int) {
	retry.Sleep(ctx, 5*time.Millisecond) // The other side is still finishing its last round.
	g.life.Store(int64(life))
	g.pending.Store(int64(g.size))
	began := time.Now()
	check(g.announce(boot{life: life}))
	select {
	case at := <-g.heard:
		g.times = append(g.times, at.Sub(began).Seconds())
	case err := <-g.failed:
		check(err)
	case <-ctx.Done():
		check(ctx.Err())
	case <-time.After(waitTimeout):
		failf("%d watchers never heard of a takeover", g.pending.Load())
	}
}

func (g *watcherGroup) tail() float64 { return quantile(g.times, 0.99) }

func (g *watcherGroup) String() string {
	return fmt.Sprintf("p99 %s, median %s", span(g.tail()), span(median(g.times)))
}

// takeovers has a replica's watchers race watchers of the etcd under it.
func takeovers(ctx context.Context, b *bench) {
	r := b.startReplica(ctx)
	b.populate(ctx, r, 1)
	t, c := shape{}.templates(b.secret)[0], b.connect(r.address)
	summary := bytes.Clone(must(c.askUntilServed(ctx, r.get("/engines/"+boot{}.name()))))
	ours := newWatcherGroup(func(next boot) error { return t.register(ctx, c, next) })
	theirs := newWatcherGroup(func(next boot) error { return r.etcd.put(ctx, takeoverKey, next.relabel(summary)) })
	for range b.scaled(1000, 4) {
		b.progress.at("opening watch %d", ours.size)
		s := b.watch(r)
		ours.add(func() ([]byte, error) { return s.next(engine.EventEngine) })
		theirs.add(b.watchEtcd(ctx, r.etcd, takeoverKey))
	}
	rounds := b.scaled(40*b.repeats, 5)
	b.profiled(ctx, "takeover", r, func() {
		for life := 1; life <= rounds; life++ {
			b.progress.at("takeover %d of %d", life, rounds)
			ours.takeOver(ctx, life)
			theirs.takeOver(ctx, life)
		}
	})
	b.report(row{
		what: fmt.Sprintf("A restart reaches the last of %s watchers, %d times", count(ours.size), rounds), got: ours.String(),
		baseline: "etcd watchers: " + theirs.String(), ratio: theirs.tail() / ours.tail(),
	})
}

// watchEtcd returns what waits for a key's next value.
func (b *bench) watchEtcd(ctx context.Context, e *etcd, key string) func() ([]byte, error) {
	watch := must(pb.NewWatchClient(b.dialEtcd(e)).Watch(ctx))
	create := &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}
	check(watch.Send(&pb.WatchRequest{RequestUnion: create}))
	must(watch.Recv()) // It says that the watch exists.
	return func() ([]byte, error) {
		for {
			got, err := watch.Recv()
			if err != nil {
				return nil, err
			}
			if n := len(got.Events); n > 0 {
				return got.Events[n-1].Kv.Value, nil
			}
		}
	}
}
