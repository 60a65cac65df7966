package follow

import (
	"context"
	"errors"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	probeInterval = 400 * time.Millisecond
	// stallProbes is how many probes in a row may find the watch stuck.
	stallProbes = 3
)

// Prober keeps asking etcd, because a watch says nothing when its member
// freezes or its packets vanish.
type Prober struct {
	Follower *Follower
	Barrier  *Barrier
}

// Run probes until ctx ends.
func (p Prober) Run(ctx context.Context) {
	var (
		last view.Position
		// verified is a revision of etcd at which the view was found to lack nothing.
		verified int64
		stuck    int
	)
	for retry.Sleep(ctx, probeInterval) {
		_ = p.Barrier.Sync(ctx) // The view notes the outcome.
		at, _ := p.Follower.View.Status()
		moved := at.Following != last.Following || at.Revision != last.Revision
		last = at
		latest := p.Follower.etcdRevision.Load()
		if moved || latest <= at.Revision || latest == verified {
			stuck = 0
			continue
		}
		// etcd moved on and the watch did not, which is fine if only other keys changed.
		switch behind, err := p.behind(ctx); {
		case err != nil:
		case behind:
			stuck++
		default:
			verified, stuck = latest, 0
		}
		if stuck >= stallProbes {
			at.Abandon(errors.New("the watch fell silent while etcd moved on"))
		}
	}
}

// behind reports whether the view lacks a commit or a lapse. A lapse does not
// write the head, but it lowers the number of keys.
func (p Prober) behind(ctx context.Context) (bool, error) {
	s := p.Follower.Store
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Round)
	defer cancel()
	resp, err := s.Do(ctx, "list", s.Timeouts.QuickHedge, clientv3.OpTxn(nil, []clientv3.Op{
		clientv3.OpGet(s.Keys.Head()),
		clientv3.OpGet(s.Keys.Watched(), clientv3.WithPrefix(), clientv3.WithCountOnly()),
	}, nil))
	if err != nil {
		return false, err
	}
	head, count := resp.Txn().Responses[0].GetResponseRange().Kvs, resp.Txn().Responses[1].GetResponseRange().Count
	at, _ := p.Follower.View.Status()
	return len(head) == 0 || head[0].ModRevision > at.Revision || count != at.KeyCount, nil
}
