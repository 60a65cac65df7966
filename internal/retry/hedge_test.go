package retry_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
)

func TestALaterTryAnswersForHungOnes(t *testing.T) {
	for hung, want := range map[int32]error{0: nil, 2: nil, 9: context.DeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			var calls atomic.Int32
			_, err := retry.Hedge(ctx, time.Second, func(ctx context.Context) (bool, error) {
				if calls.Add(1) <= hung {
					<-ctx.Done()
				}
				return true, ctx.Err()
			})
			if !errors.Is(err, want) || calls.Load() != min(hung+1, 4) {
				t.Errorf("%d hung: got %v after %d calls", hung, err, calls.Load())
			}
		})
	}
}
