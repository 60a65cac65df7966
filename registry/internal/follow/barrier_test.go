package follow_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/registry/internal/follow"
)

var timeouts = etcd.ExternalProfile().Timeouts

func TestCallersShareAReadButNeverOneSentBeforeTheyCame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reads atomic.Int32
		b := follow.NewBarrier(func(context.Context) error {
			first := reads.Add(1) == 1
			time.Sleep(10 * time.Millisecond)
			if first {
				return errors.New("the first read")
			}
			return nil
		}, timeouts)
		go b.Run(t.Context())
		var callers sync.WaitGroup
		callers.Go(func() { _ = b.Sync(t.Context()) })
		time.Sleep(time.Millisecond)
		for range 100 {
			callers.Go(func() {
				if err := b.Sync(t.Context()); err != nil {
					t.Errorf("a later caller was served by %v", err)
				}
			})
		}
		callers.Wait()
		if reads.Load() != 2 {
			t.Errorf("%d reads", reads.Load())
		}
	})
}

func TestAReadGivesUpInTimeEvenBehindAStuckRound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := follow.NewBarrier(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }, timeouts)
		ctx, stop := context.WithCancel(t.Context())
		go b.Run(ctx)
		for range 2 {
			began := time.Now()
			if b.SyncPromptly() || time.Since(began) != timeouts.Round {
				t.Errorf("it returned after %v", time.Since(began))
			}
		}
		stop()
		if err := b.Sync(t.Context()); !errors.Is(err, context.Canceled) {
			t.Errorf("after the stop: %v", err)
		}
	})
}
