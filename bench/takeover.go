package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const takeoverKey = "/direct/engine"

// audience is many watchers of one engine, each on its own connection.
type audience struct {
	size     int
	announce func(boot) error
	// life is the boot that is awaited, and deaf the watchers yet to hear of it.
	life, deaf atomic.Int64
	heard      chan time.Time
	failed     chan error
	times      []float64
}

func newAudience(announce func(boot) error) *audience {
	return &audience{announce: announce, heard: make(chan time.Time, 1), failed: make(chan error, 1)}
}

// add starts a watcher, which ends when its connection is closed.
func (a *audience) add(next func() ([]byte, error)) {
	a.size++
	go func() {
		for last := 0; ; {
			data, err := next()
			got, ok := bootIn(data)
			if err == nil && (!ok || got.life != int(a.life.Load())) {
				err = fmt.Errorf("wrong answer: want boot %d, got %.200s", a.life.Load(), data)
			}
			if err != nil {
				select {
				case a.failed <- err:
				default:
				}
				return
			}
			if got.life > last && a.deaf.Add(-1) == 0 {
				a.heard <- time.Now()
			}
			last = got.life
		}
	}()
}

// takeOver times from sending the write until the last watcher has the new boot.
func (a *audience) takeOver(ctx context.Context, life int) error {
	retry.Sleep(ctx, 5*time.Millisecond) // The other side's last round is dying down.
	a.life.Store(int64(life))
	a.deaf.Store(int64(a.size))
	began := time.Now()
	if err := a.announce(boot{life: life}); err != nil {
		return err
	}
	select {
	case at := <-a.heard:
		a.times = append(a.times, at.Sub(began).Seconds())
		return nil
	case err := <-a.failed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(patience):
		return fmt.Errorf("%d watchers never heard of a takeover", a.deaf.Load())
	}
}

func (a *audience) tail() float64 { return quantile(a.times, 0.99) }

func (a *audience) String() string {
	return fmt.Sprintf("p99 %s, median %s", span(a.tail()), span(median(a.times)))
}

// takeovers has a replica's watchers race watchers of the etcd under it.
func takeovers(ctx context.Context, b *bench) error {
	r, err := b.startReplica(ctx)
	if err != nil {
		return err
	}
	if err := b.populate(ctx, r, 1); err != nil {
		return err
	}
	t, c := shape{}.templates(b.secret)[0], b.connect(r.address)
	summary, err := c.insist(ctx, r.get("/engines/"+boot{}.name()))
	if err != nil {
		return err
	}
	summary = bytes.Clone(summary)
	ours := newAudience(func(next boot) error { return t.register(ctx, c, next) })
	theirs := newAudience(func(next boot) error { return r.etcd.put(ctx, takeoverKey, next.relabel(summary)) })
	for range b.scaled(1000, 4) {
		b.progress.at("opening watch %d", ours.size)
		s, err := b.watch(r)
		if err != nil {
			return err
		}
		ours.add(func() ([]byte, error) { return s.next(engine.EventEngine) })
		next, err := b.watchEtcd(ctx, r.etcd, takeoverKey)
		if err != nil {
			return err
		}
		theirs.add(next)
	}
	rounds := b.scaled(40*b.repeats, 5)
	if err := b.profiled(ctx, "takeover", r, func() (err error) {
		for life := 1; life <= rounds && err == nil; life++ {
			b.progress.at("takeover %d of %d", life, rounds)
			err = errors.Join(ours.takeOver(ctx, life), theirs.takeOver(ctx, life))
		}
		return err
	}); err != nil {
		return err
	}
	ratio := theirs.tail() / ours.tail()
	b.report(row{
		what: fmt.Sprintf("Takeover to the last of %s watchers, %d times", count(ours.size), rounds), got: ours.String(),
		baseline: "etcd watchers: " + theirs.String(), ratio: ratio, goal: goal{"p99 no worse, and under 100 ms", ratio >= 1 && ours.tail() < 0.1},
	})
	return nil
}

// watchEtcd returns what waits for a key's next value.
func (b *bench) watchEtcd(ctx context.Context, e *etcd, key string) (func() ([]byte, error), error) {
	connection, err := b.dialEtcd(e)
	if err != nil {
		return nil, err
	}
	watch, err := pb.NewWatchClient(connection).Watch(ctx)
	if err != nil {
		return nil, err
	}
	if err := watch.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}}); err != nil {
		return nil, err
	}
	_, err = watch.Recv() // It says that the watch exists.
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
	}, err
}
