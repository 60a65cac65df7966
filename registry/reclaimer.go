package registry

import (
	"context"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// endpointReclaimer returns an endpoint to an engine that has proved to be alive after every later
// boot on that endpoint went down. It has a loop of its own, as a renewal waits for no write.
type endpointReclaimer struct {
	committer *committer
	log       *zerolog.Logger
	// due has the down boots that hold the endpoint of a renewing engine, the earliest first.
	due chan []*view.Boot
}

func newEndpointReclaimer(c *committer, log *zerolog.Logger) *endpointReclaimer {
	return &endpointReclaimer{committer: c, log: log, due: make(chan []*view.Boot, 64)}
}

// deadOwners returns the boots that keep e from its endpoint, if all are down.
func deadOwners(s *view.EtcdState, e *view.Entry) (boots []*view.Boot) {
	if e.Boot.Summary.EndpointHolder == "" || !s.Health.Settled() {
		return nil
	}
	for _, later := range e.LaterClaims() {
		if later.Boot.Summary.State != engine.Down {
			return nil
		}
		boots = append(boots, later.Boot)
	}
	return boots
}

// request never blocks. The next renewal repeats a request that is dropped.
func (r *endpointReclaimer) request(boots []*view.Boot) {
	if len(boots) > 0 {
		select {
		case r.due <- boots:
		default:
		}
	}
}

func (r *endpointReclaimer) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case boots := <-r.due:
			if err := r.yield(ctx, boots); err != nil && ctx.Err() == nil {
				r.log.Debug().Err(err).Msg("reclaiming an endpoint failed, and will be tried again")
			}
		}
	}
}

func (r *endpointReclaimer) yield(ctx context.Context, boots []*view.Boot) error {
	for _, b := range boots {
		_, err := r.committer.write(ctx, b.Ref(), func(_ *view.EtcdState, e *view.Entry) (*store.Change, error) {
			now := e.Boot
			if now == nil || now.Summary.BootID != b.Summary.BootID || now.Summary.State != engine.Down || now.Record.EndpointYielded {
				return nil, nil
			}
			rec := *now.Record
			rec.EndpointYielded = true
			return &store.Change{Record: &rec}, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
