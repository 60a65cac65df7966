package store

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/lease"
)

// The states of a replica that has something to say.
const (
	// PresenceSettled says that the registry is settled.
	PresenceSettled = "settled"
	// PresenceShedding says that the replica has lately refused requests for lack of CPU.
	PresenceShedding = "shedding"
	// PresenceSheddingWrites says that it is refusing registrations too, so that live engines may be missing.
	PresenceSheddingWrites = "shedding writes"
	// PresenceLeaving says that the replica stops on purpose, so that the end of its key is no fault.
	PresenceLeaving = "leaving"
)

// Presence is the value of the key by which other replicas see one.
type Presence struct {
	State string `json:"state,omitzero"`
	Witness
}

// Witness is what a replica knows of the leases that have lapsed. Only the one that renewed a lease can tell if it went early.
type Witness struct {
	// Seen is the revision up to which it has judged every lapse.
	Seen int64 `json:"seen,omitzero"`
	// Dropped is the revision of the last lapse of a lease that it was renewing.
	Dropped int64 `json:"dropped,omitzero"`
}

// Sheds reports whether the replica is overloaded.
func (p Presence) Sheds() bool {
	return p.State == PresenceShedding || p.State == PresenceSheddingWrites
}

// UnpackPresence takes a value that it cannot read for a replica with nothing to say. The key's existence is what counts most.
func UnpackPresence(value []byte) (p Presence) {
	_ = Unpack(value, &p)
	return p
}

// PutPresence writes a replica's key.
func (s *Store) PutPresence(ctx context.Context, id lease.ID, p Presence) error {
	_, err := s.Do(ctx, "commit", s.Timeouts.SlowHedge,
		clientv3.OpPut(s.Keys.presence(id), pack(p), clientv3.WithLease(clientv3.LeaseID(id))))
	return err
}
