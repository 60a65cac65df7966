package registry

import (
	"context"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// presenceTime is how long after a start or a fault every running replica has its presence key again.
const presenceTime = 2 * time.Second

// upgrade tries to raise the stored format, for a write that needs it. A replica
// that cannot read the new format would exit, so it refuses while one is present.
// The caller learns the outcome from the view.
func (c *committer) upgrade(ctx context.Context, format int, need string) error {
	if err := c.barrier.Sync(ctx); err != nil {
		return err
	}
	var (
		seen    view.Position
		older   int
		certain bool
	)
	c.view.Read(func(s *view.EtcdState) {
		seen, older = s.Position, s.ReplicasBelow(format)
		certain = s.Health.Settled() || time.Since(s.Health.LastFault) > presenceTime
	})
	switch {
	case seen.Format >= format:
		return nil
	case c.store.Embedded: // Any other presence key is left from before a restart.
	case older > 0:
		return engine.Errorf(engine.CodeUnavailable, "%s needs stored format %d, which %d of the running replicas cannot read: upgrade every replica, then try again", need, format, older)
	case !certain:
		return engine.Errorf(engine.CodeUnavailable, "%s needs stored format %d, and this replica does not yet know whether all replicas read it: try again", need, format)
	}
	return c.store.Upgrade(ctx, seen.Head, seen.Revision, format)
}
