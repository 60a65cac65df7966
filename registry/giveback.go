package registry

import (
	"context"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// giveBack returns an endpoint to an engine that has proved to be alive after every later
// boot on that endpoint went down. It has a loop of its own, as a renewal waits for no write.
type giveBack struct {
	committer *committer
	log       *zerolog.Logger
	// due has the down boots that one renewal has found in its way, the earliest first.
	due chan []*view.Boot
}

func newGiveBack(c *committer, log *zerolog.Logger) *giveBack {
	return &giveBack{committer: c, log: log, due: make(chan []*view.Boot, 64)}
}

// downClaims returns the boots that keep e from its endpoint, if all are down.
func downClaims(s *view.EtcdState, e *view.Entry) (boots []*view.Boot) {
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

// request never waits. What it drops, the next renewal finds again.
func (g *giveBack) request(boots []*view.Boot) {
	if len(boots) > 0 {
		select {
		case g.due <- boots:
		default:
		}
	}
}

func (g *giveBack) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case boots := <-g.due:
			if err := g.yield(ctx, boots); err != nil && ctx.Err() == nil {
				g.log.Debug().Err(err).Msg("giving an endpoint back failed, and will be tried again")
			}
		}
	}
}

func (g *giveBack) yield(ctx context.Context, boots []*view.Boot) error {
	for _, b := range boots {
		_, err := g.committer.write(ctx, b.Ref(), func(_ *view.EtcdState, e *view.Entry) (*store.Change, error) {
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
