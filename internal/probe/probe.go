// Package probe sends one tiny real request through engines, and says which leg of it failed and how.
// `kvregistry probe` and a feed's --verify use it. The registry's server never does.
package probe

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// grace lets a request that is called off reach its end, as a prefill holds its blocks until they are pulled.
const grace = 2 * time.Second

// Failure says where a request went wrong.
type Failure struct {
	// Leg is prefill or decode, or both for an engine or a router that got the whole request. At names who got it.
	Leg engine.Role `json:"leg"`
	At  string      `json:"at"`
	How string      `json:"how"`
	// Inconclusive says that the failure may be the prober's own, or a matter of load, and so shows no fault in an engine.
	Inconclusive bool `json:"inconclusive"`
}

func (f *Failure) Error() string {
	if f.Leg == engine.Both {
		return fmt.Sprintf("the request to %s %s", f.At, f.How)
	}
	return fmt.Sprintf("the %s leg, to %s, %s", f.Leg, f.At, f.How)
}

// Result is what a request has shown so far.
type Result struct {
	Done bool
	// Failure is nil once the request has worked. Until Done, it names the leg that has not answered.
	Failure *Failure
	// Took is set with Done.
	Took time.Duration
}

// Worked reports whether the request has been answered with tokens.
func (r Result) Worked() bool { return r.Done && r.Failure == nil }

// Prober has what all requests share.
type Prober struct {
	// APIKey is sent as a bearer token.
	APIKey string
	// Timeout is for a whole request.
	Timeout time.Duration
}

// Request is one probe on its way.
type Request struct {
	Prober
	done chan struct{}

	mu     sync.Mutex
	result Result
	// silent has the legs that have been sent and not answered, the prefill's first.
	silent []*Failure
}

// Pair starts a request through two ready engines, with the legs of their connector.
func (p Prober) Pair(ctx context.Context, producer, consumer *engine.Summary) *Request {
	return p.start(ctx, func(ctx context.Context, r *Request) *Failure { return r.pair(ctx, producer, consumer) })
}

// Engine starts a request to an engine that does both legs itself.
func (p Prober) Engine(ctx context.Context, e *engine.Summary) *Request {
	return p.start(ctx, func(ctx context.Context, r *Request) *Failure {
		to := target{engine.Both, e.Name, e.Endpoint}
		model, failure := r.greet(ctx, to, e.Model.Name)
		if failure == nil {
			_, failure = r.complete(ctx, to, newCompletion(0).of(model), nil)
		}
		return failure
	})
}

// Router starts a request as a user would send it. It fails if another model answers.
func (p Prober) Router(ctx context.Context, url, model string) *Request {
	return p.start(ctx, func(ctx context.Context, r *Request) *Failure {
		to := routerAt(url)
		reply, failure := r.complete(ctx, to, newCompletion(0).of(model), nil)
		answered, _ := reply["model"].(string)
		if failure != nil || answered == "" || answered == model {
			return failure
		}
		return to.failure("was answered by the model %q, and not by %q", answered, model)
	})
}

// Models returns the models that a router lists.
func (p Prober) Models(ctx context.Context, url string) ([]string, error) {
	models, failure := (&Request{Prober: p}).models(ctx, routerAt(url))
	if failure != nil {
		return nil, failure
	}
	return models, nil
}

func (p Prober) start(calledOff context.Context, send func(context.Context, *Request) *Failure) *Request {
	r, began := &Request{Prober: p, done: make(chan struct{})}, time.Now()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(calledOff), p.Timeout)
	stop := context.AfterFunc(calledOff, func() { time.AfterFunc(grace, cancel) })
	go func() {
		defer close(r.done)
		defer stop()
		defer cancel()
		failure := send(ctx, r)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.result = Result{Done: true, Failure: failure, Took: time.Since(began)}
	}()
	return r
}

// Wait returns the final result.
func (r *Request) Wait() Result {
	<-r.done
	return r.Result()
}

// Result returns the result so far. Its Failure is nil, too, while no leg is out.
func (r *Request) Result() Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.result.Done {
		return r.result
	}
	return Result{Failure: r.silence()}
}

// silence blames the prefill if neither leg has answered, as the decoder waits for it. It needs mu.
func (r *Request) silence() *Failure {
	if len(r.silent) == 0 {
		return nil
	}
	first := *r.silent[0]
	if first.Leg == engine.Prefill && len(r.silent) > 1 {
		first.How += ", nor did the decode leg"
	}
	return &first
}

func (r *Request) pair(ctx context.Context, producer, consumer *engine.Summary) *Failure {
	prefill, decode := target{engine.Prefill, producer.Name, producer.Endpoint}, target{engine.Decode, consumer.Name, consumer.Endpoint}
	// The decoder is greeted before any prefill is sent, so that no blocks wait for one that is not there.
	decodeModel, failure := r.greet(ctx, decode, consumer.Model.Name)
	if failure != nil {
		return failure
	}
	prefillModel, failure := r.greet(ctx, prefill, producer.Model.Name)
	if failure != nil {
		return failure
	}
	var back *callback
	var options plan.TransferOptions
	if consumer.Connector == engine.AscendLayerwise {
		var err error
		back, err = listenForCallback(ctx, consumer.Endpoint)
		if err != nil {
			return decode.unsure("has nowhere to call back: %v", err)
		}
		defer back.close()
		options.CallbackURL = back.url
	}
	t, err := plan.NewTransfer(producer, consumer, options)
	if refusal, ok := errors.AsType[*engine.Error](err); ok {
		return prefill.unsure("cannot be made: %s", refusal.Detail)
	} else if err != nil {
		return prefill.unsure("cannot be made: %v", err)
	}
	text := newCompletion(max(producer.KV.BlockSize, consumer.KV.BlockSize))
	legs := legs{
		prefill: func(ctx context.Context, other object) (object, *Failure) {
			return r.complete(ctx, prefill, t.Producer.Apply(text.of(prefillModel), other), t.Producer.Headers)
		},
		decode: func(ctx context.Context, other object) (object, *Failure) {
			return r.complete(ctx, decode, t.Consumer.Apply(text.of(decodeModel), other), t.Consumer.Headers)
		},
	}
	switch t.Order {
	case plan.Sequential:
		return legs.inTurn(ctx, prefill, producer.Connector)
	case plan.Concurrent:
		return legs.atOnce(ctx)
	default:
		return legs.decodeFirst(ctx, r, decode, back)
	}
}
