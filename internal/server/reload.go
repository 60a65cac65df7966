package server

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/internal/reload"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// keepReloaded opens the source, and polls it every second until ctx ends.
func keepReloaded[T any](
	ctx context.Context, background *sync.WaitGroup, log zerolog.Logger, source reload.Source[T],
) (*reload.Value[T], error) {
	value, err := reload.Open(source)
	if err != nil {
		return nil, err
	}
	background.Go(func() {
		for retry.Sleep(ctx, time.Second) {
			if changed, err := value.Poll(); err != nil {
				log.Error().Err(err).Msg("keeping the previous " + source.What)
			} else if changed {
				log.Info().Msg("reloaded the " + source.What)
			}
		}
	})
	return value, nil
}
