package store

import (
	"context"
	"strconv"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/lease"
)

// FormatOf returns the format in the head's value, or 0 if it has none.
func FormatOf(value string) int { return parseHead(value).Format }

// IsUpgrade reports whether a head became another only by a rise to a format
// that this server knows. Nothing else has changed then, so it need not list again.
func IsUpgrade(from, to string) bool {
	old, next := parseHead(from), parseHead(to)
	return old.Epoch == next.Epoch && old.Format < next.Format && next.Format <= Format
}

func parseHead(value string) (h head) {
	if Unpack([]byte(value), &h) != nil {
		return head{}
	}
	return h
}

// Upgrade raises the stored format, unless the head has changed or a replica
// has appeared since the revision at which the caller looked at the replicas.
func (s *Store) Upgrade(ctx context.Context, oldHead string, revision int64, format int) error {
	guards := []clientv3.Cmp{
		clientv3.Compare(clientv3.Value(s.Keys.Head()), "=", oldHead),
		clientv3.Compare(clientv3.CreateRevision(s.Keys.Watched()+KindPresence+"/"), "<", revision+1).WithPrefix(),
	}
	put := clientv3.OpPut(s.Keys.Head(), pack(head{Format: format, Epoch: parseHead(oldHead).Epoch}))
	_, err := s.Do(ctx, "commit", SlowHedge, clientv3.OpTxn(guards, []clientv3.Op{put}, nil))
	return err
}

// PresenceSettled is the value of a presence key that says "the registry is settled".
const PresenceSettled = "settled"

// PutPresence writes the keys by which other replicas see this one, and the
// highest format that it reads. A replica of format 1 writes no such number.
func (s *Store) PutPresence(ctx context.Context, id lease.ID, value string) error {
	leased := clientv3.WithLease(clientv3.LeaseID(id))
	_, err := s.Do(ctx, "commit", SlowHedge, clientv3.OpTxn(nil, []clientv3.Op{
		clientv3.OpPut(s.Keys.presence(id), value, leased),
		clientv3.OpPut(s.Keys.replicaFormat(id), strconv.Itoa(Format), leased),
	}, nil))
	return err
}
