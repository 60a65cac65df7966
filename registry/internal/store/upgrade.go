package store

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"strconv"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/lease"
)

// Needs returns the lowest stored format that can hold the change, and what in it asks for that.
//
// A lease's notes, a yielded endpoint and the details of an exit need none. An older
// replica that overlooks or drops them errs on the safe side, and an end must never be refused.
func (c *Change) Needs() (format int, what string) {
	switch {
	case c.CordonAt != Ref{}:
		return 2, "a cordon"
	case c.Lease != nil && c.Lease.Provisional:
		return 2, "a provisional registration"
	case c.Imported: // An older replica would let an imported boot take a live engine's endpoint.
		return 2, "an import"
	case c.Record != nil:
		spec := &c.Record.Spec
		field := cmp.Or(
			fieldBeyond("model", spec.Model, "name", "revision", "layers", "kv_heads", "mla"),
			fieldBeyond("kv", spec.KV, "dtype", "block_size", "layout", "hash"),
		)
		if field != "" {
			return 2, field
		}
	}
	return 1, ""
}

// fieldBeyond names a field that is set in a part of the spec, and is not among the known ones.
func fieldBeyond(part string, value any, known ...string) string {
	for field, v := range reflect.ValueOf(value).Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if !v.IsZero() && !slices.Contains(known, name) {
			return part + "." + name
		}
	}
	return ""
}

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
