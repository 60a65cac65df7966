package feed

import (
	"context"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/internal/probe"
)

// requestTimeout allows for an engine that compiles its kernels on its first request.
const requestTimeout = 30 * time.Second

// sender sends the real requests that Decide asks for.
type sender struct {
	prober  probe.Prober
	running sync.WaitGroup
	// wake is called when a request has ended.
	wake func()
	// sent is by Request.ID.
	sent map[string]sent
}

type sent struct {
	*probe.Request
	callOff context.CancelFunc
}

func newSender(apiKey string, wake func()) *sender {
	return &sender{prober: probe.Prober{APIKey: apiKey, Timeout: requestTimeout}, wake: wake}
}

// follow starts those of the requests that are new, and calls off all that are not among them.
func (s *sender) follow(ctx context.Context, requests []Request) {
	next := map[string]sent{}
	for _, r := range requests {
		started, known := s.sent[r.ID]
		if !known {
			ctx, callOff := context.WithCancel(ctx)
			started = sent{s.prober.Pair(ctx, r.Producer, r.Consumer), callOff}
			s.running.Go(func() {
				started.Wait()
				s.wake()
			})
		}
		next[r.ID] = started
		delete(s.sent, r.ID)
	}
	for _, old := range s.sent {
		old.callOff()
	}
	s.sent = next
}

func (s *sender) results() map[string]probe.Result {
	results := make(map[string]probe.Result, len(s.sent))
	for id, r := range s.sent {
		results[id] = r.Result()
	}
	return results
}
