package store

import (
	"context"
	"crypto/rand"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
)

// EventBatch is the events of one commit, which share a key.
type EventBatch struct {
	Events []engine.FleetEvent `json:"events"`

	ID string `json:"-"`
	// Revision is the commit's. It orders the batches, which the replicas' clocks could not.
	Revision int64 `json:"-"`
	// Size is that of the stored value.
	Size int `json:"-"`
}

// At is the time of the batch's last event.
func (b *EventBatch) At() time.Time { return b.Events[len(b.Events)-1].At }

func (k Keys) putEvents(namespace string, events []engine.FleetEvent) clientv3.Op {
	// Ids that rise with time keep etcd's index compact.
	id := Now().Format("060102150405") + rand.Text()[:10]
	return clientv3.OpPut(k.events(Ref{namespace, id}), pack(EventBatch{Events: events}))
}

// DropEvents deletes batches of events, each named by its namespace and id.
func (s *Store) DropEvents(ctx context.Context, batches []Ref) error {
	for some := range slices.Chunk(batches, txnOps) {
		ops := make([]clientv3.Op, len(some))
		for i, batch := range some {
			ops[i] = clientv3.OpDelete(s.Keys.events(batch))
		}
		stepCtx, cancel := context.WithTimeout(ctx, s.Timeouts.Step)
		_, err := s.Do(stepCtx, "commit", s.Timeouts.SlowHedge, clientv3.OpTxn(nil, ops, nil))
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}
