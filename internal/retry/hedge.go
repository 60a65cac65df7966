package retry

import (
	"context"
	"sync"
	"time"
)

// tries is enough to get past two frozen members of five, and to outlast an
// election, which swallows the requests that were in flight.
const tries = 4

// Hedge returns the first result of call, starting it again after each delay.
// A frozen etcd member accepts requests and never answers, and gRPC keeps
// sending it its share for ten seconds or more; a second try goes to another.
// The call must be safe to repeat, and must return when its context ends.
func Hedge[T any](ctx context.Context, delay time.Duration, call func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	var (
		first  sync.Once
		result T
		err    error
	)
	var try func(left int)
	try = func(left int) {
		if left > 0 {
			next := time.AfterFunc(delay, func() { try(left - 1) })
			defer next.Stop()
		}
		v, e := call(ctx)
		first.Do(func() { result, err = v, e })
		cancel()
	}
	// The first try runs here, so that a quick answer costs no goroutine.
	try(tries - 1)
	return result, err
}
