package store

import (
	"cmp"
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

// OwnEvents stands for a namespace in the keys of the registry's own events.
const OwnEvents = ""

// At is when the batch's last event was over.
func (b *EventBatch) At() time.Time {
	last := &b.Events[len(b.Events)-1]
	return cmp.Or(last.Until, last.At)
}

func (k Keys) putEvents(namespace string, events []engine.FleetEvent) clientv3.Op {
	// Ids that rise with time keep etcd's index compact.
	id := Now().Format("060102150405") + rand.Text()[:10]
	return clientv3.OpPut(k.events(Ref{namespace, id}), pack(EventBatch{Events: events}))
}

// EventGaps is the stored value of a namespace's gaps.
type EventGaps struct {
	Gaps []engine.EventGap `json:"gaps"`
}

// EventCut is the batches that go from a namespace's log, and all its gaps afterwards.
type EventCut struct {
	Namespace string
	IDs       []string
	Gaps      []engine.EventGap
}

// CutEvents writes each cut's gaps no later than it deletes the batches.
func (s *Store) CutEvents(ctx context.Context, cuts []EventCut) error {
	var ops []clientv3.Op
	for _, cut := range cuts {
		if key := s.Keys.eventGaps(cut.Namespace); len(cut.Gaps) > 0 {
			ops = append(ops, clientv3.OpPut(key, pack(EventGaps{cut.Gaps})))
		} else {
			ops = append(ops, clientv3.OpDelete(key))
		}
		for _, id := range cut.IDs {
			ops = append(ops, clientv3.OpDelete(s.Keys.events(Ref{cut.Namespace, id})))
		}
	}
	for some := range slices.Chunk(ops, txnOps) {
		stepCtx, cancel := context.WithTimeout(ctx, s.Timeouts.Step)
		_, err := s.Do(stepCtx, "commit", s.Timeouts.SlowHedge, clientv3.OpTxn(nil, some, nil))
		cancel()
		if err != nil {
			return err
		}
	}
	return nil
}
