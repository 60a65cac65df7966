package store

import (
	"cmp"
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
)

// ErrRestage means that the workers' data must be written (again) before the commit.
var ErrRestage = errors.New("the lease lapsed while its data was being written")

// Change is what one commit does to a name.
type Change struct {
	// Record is set if it changes.
	Record *Record
	// Forget removes the name altogether.
	Forget bool
	// Lease is written, or with Release deleted, if its key is still at its Revision.
	Lease   *LeaseRecord
	Release bool
	// Data, if set, replaces the workers' data under Lease.
	Data *WorkerData
	// CordonAt, if set, is a namespace and a host. It gets Cordon, or with nil loses its cordon.
	CordonAt Ref
	Cordon   *engine.Cordon
	// Feeds is for a commit to FeedsOf a namespace.
	Feeds *FeedChange
	// Events say what the change means to an operator.
	Events []engine.FleetEvent
}

// Repeatable reports whether the change does no harm if it is decided and stored twice.
// That holds for a registration, which the retired boots and its seq keep from undoing a later one.
func (c *Change) Repeatable() bool { return c.Lease != nil && !c.Release }

// Commit applies a change if the head's value and the name's fence are as the
// caller saw them. It returns the commit's revision, or 0 if they are not.
func (s *Store) Commit(ctx context.Context, head string, at Ref, fence int64, c *Change) (int64, error) {
	keys := s.Keys
	guards := []clientv3.Cmp{
		clientv3.Compare(clientv3.Value(keys.Head()), "=", head),
		clientv3.Compare(clientv3.ModRevision(keys.fence(at)), "=", fence),
	}
	if c.Lease != nil {
		guards = append(guards, clientv3.Compare(clientv3.ModRevision(keys.lease(c.Lease.ID)), "=", c.Lease.Revision))
	}
	// The head goes first, which is how the view tells a release from an expiry.
	ops := append([]clientv3.Op{clientv3.OpPut(keys.Head(), head)}, keys.operations(at, c)...)
	if n := sizeOf(ops); n > txnBytes {
		return 0, engine.Errorf(engine.CodeTooLarge, "the hosts, ports and engine ids of %s take %d bytes even when compressed, "+
			"over the %d that fit one etcd request: shorten them, or spread the workers over several leases", at.Name, n, txnBytes)
	}
	var otherwise []clientv3.Op
	if c.Data != nil && c.Data.staged {
		firstChunk := keys.chunk(c.Lease, 0, 0)
		guards = append(guards, clientv3.Compare(clientv3.CreateRevision(firstChunk), ">", 0))
		otherwise = []clientv3.Op{clientv3.OpGet(firstChunk, clientv3.WithCountOnly())}
	}
	resp, err := s.Do(ctx, "commit", s.Timeouts.SlowHedge, clientv3.OpTxn(guards, ops, otherwise))
	switch txn := resp.Txn(); {
	case err != nil:
		return 0, err
	case txn.Succeeded:
		return txn.Header.Revision, nil
	case otherwise != nil && txn.Responses[0].GetResponseRange().Count == 0:
		return 0, ErrRestage
	default:
		return 0, nil
	}
}

func (k Keys) operations(at Ref, c *Change) []clientv3.Op {
	if c.Forget {
		return []clientv3.Op{clientv3.OpDelete(k.fence(at)), clientv3.OpDelete(k.record(at))}
	}
	ops := []clientv3.Op{clientv3.OpPut(k.fence(at), "")}
	if c.Feeds != nil {
		if c.Feeds.Empties {
			ops[0] = clientv3.OpDelete(k.fence(at))
		}
		ops = append(ops, k.feedOperations(at, c.Feeds)...)
	}
	if c.Record != nil {
		ops = append(ops, clientv3.OpPut(k.record(at), pack(c.Record)))
	}
	if c.Cordon != nil {
		ops = append(ops, clientv3.OpPut(k.cordon(c.CordonAt), pack(c.Cordon)))
	} else if c.CordonAt != (Ref{}) {
		ops = append(ops, clientv3.OpDelete(k.cordon(c.CordonAt)))
	}
	if len(c.Events) > 0 {
		ops = append(ops, k.putEvents(cmp.Or(at.Namespace, c.CordonAt.Namespace), c.Events))
	}
	if c.Data != nil {
		ops = append(ops, c.Data.inline...)
		// A lease's first small registration has nothing to replace.
		if c.Lease.Revision != 0 || c.Data.staged {
			ops = append(ops, k.dropOtherBatches(c.Lease)...)
		}
	}
	if c.Release {
		ops = append(ops, clientv3.OpDelete(k.lease(c.Lease.ID)))
	} else if c.Lease != nil {
		ops = append(ops, clientv3.OpPut(k.lease(c.Lease.ID), pack(c.Lease), clientv3.WithLease(clientv3.LeaseID(c.Lease.ID))))
	}
	return ops
}

func sizeOf(ops []clientv3.Op) (n int) {
	for _, op := range ops {
		n += len(op.KeyBytes()) + len(op.ValueBytes()) + 32
	}
	return n
}
