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
		seen view.Position
		err  error
	)
	c.view.Read(func(s *view.EtcdState) { seen, err = s.Position, c.checkReplicas(s, format, need) })
	if err != nil || seen.Format >= format {
		return err
	}
	return c.store.Upgrade(ctx, seen.Head, seen.Revision, format)
}

// checkReplicas refuses a format that some replica may be unable to read.
func (c *committer) checkReplicas(s *view.EtcdState, format int, need string) error {
	switch older := s.ReplicasBelow(format); {
	case s.Format >= format:
	case c.store.Embedded: // Any other presence key is left from before a restart.
	case older > 0:
		return engine.Errorf(engine.CodeUnavailable, "%s needs stored format %d, which %d of the running replicas cannot read: upgrade every replica, then try again", need, format, older)
	case !s.Health.Settled() && time.Since(s.Health.LastFault) <= presenceTime:
		return engine.Errorf(engine.CodeUnavailable, "%s needs stored format %d, and this replica does not yet know whether all replicas read it: try again", need, format)
	}
	return nil
}
