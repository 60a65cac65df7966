package store

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// Roster is what the registry knows of itself. Unlike the presence keys, it outlasts the replicas.
type Roster struct {
	// ServedAt is a time at which some replica served.
	ServedAt time.Time `json:"served_at"`
	// Replicas have started and not stopped cleanly, the earliest first.
	Replicas []Replica `json:"replicas,omitempty"`

	// Revision is when the key was last written, or 0 if it is not in etcd.
	Revision int64 `json:"-"`
}

// Replica is one entry of the roster.
type Replica struct {
	// ID is the lease of its presence key.
	ID   lease.ID `json:"id,string"`
	Name string   `json:"name,omitzero"`
	// LostAt is when its presence key was found to be gone.
	LostAt time.Time `json:"lost_at,omitzero"`
}

// ReadRoster asks etcd, for a replica whose view has stopped.
func (s *Store) ReadRoster(ctx context.Context) (roster Roster, err error) {
	resp, err := s.Do(ctx, "read", s.Timeouts.QuickHedge, clientv3.OpGet(s.Keys.roster()))
	if err != nil || len(resp.Get().Kvs) == 0 {
		return roster, err
	}
	kv := resp.Get().Kvs[0]
	err = Unpack(kv.Value, &roster)
	roster.Revision = kv.ModRevision
	return roster, err
}

// SwapRoster writes the roster, with any events of the registry's own, if its key is still at its Revision.
func (s *Store) SwapRoster(ctx context.Context, head string, roster *Roster, events []engine.FleetEvent) (swapped bool, err error) {
	guards := []clientv3.Cmp{
		clientv3.Compare(clientv3.Value(s.Keys.Head()), "=", head),
		clientv3.Compare(clientv3.ModRevision(s.Keys.roster()), "=", roster.Revision),
	}
	ops := []clientv3.Op{clientv3.OpPut(s.Keys.roster(), pack(roster))}
	if len(events) > 0 {
		ops = append(ops, s.Keys.putEvents(OwnEvents, events))
	}
	resp, err := s.Do(ctx, "commit", s.Timeouts.SlowHedge, clientv3.OpTxn(guards, ops, nil))
	return err == nil && resp.Txn().Succeeded, err
}
