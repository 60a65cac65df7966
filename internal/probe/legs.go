package probe

import (
	"context"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

const kvParams = "kv_transfer_params"

// legs sends the two legs of one request. Each takes the other's reply, if that comes first.
type legs struct {
	prefill, decode func(ctx context.Context, other object) (object, *Failure)
}

func (l legs) inTurn(ctx context.Context, prefill target, connector engine.Connector) *Failure {
	reply, failure := l.prefill(ctx, nil)
	if failure != nil {
		return failure
	}
	// The decoder would compute the prompt itself. Only a generic connector may find its KV some other way.
	if reply[kvParams] == nil && connector != engine.Generic && connector != "" {
		return prefill.failure("was answered without %s, so no KV would move", kvParams)
	}
	_, failure = l.decode(ctx, reply)
	return failure
}

// atOnce returns the first failure. It hangs up on the other leg then, which makes that engine free the request's blocks.
func (l legs) atOnce(ctx context.Context) (first *Failure) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	var once sync.Once
	var running sync.WaitGroup
	for _, send := range []func(context.Context, object) (object, *Failure){l.prefill, l.decode} {
		running.Go(func() {
			if _, failure := send(ctx, nil); failure != nil {
				once.Do(func() { first = failure })
				hangUp()
			}
		})
	}
	running.Wait()
	return first
}

// decodeFirst sends the prefill leg when the decoder has posted its blocks to the callback.
func (l legs) decodeFirst(ctx context.Context, r *Request, decode target, back *callback) *Failure {
	// A firewall may keep the decoder from the prober's port, though not from its router's.
	silence := decode.unsure("did not call back to %s", back.host)
	answered, prefill := r.expect(silence), l.prefill
	l.prefill = func(ctx context.Context, _ object) (object, *Failure) {
		select {
		case params := <-back.posted:
			answered()
			return prefill(ctx, object{kvParams: params})
		case <-ctx.Done():
			return nil, silence
		}
	}
	return l.atOnce(ctx)
}
