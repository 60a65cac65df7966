package registry

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	chunkBytes = 512 << 10
	// Data up to this size goes with its commit, which saves a round trip.
	inlineBytes = 256 << 10
	inlineOps   = 100
	// readBytes bounds one reply from etcd.
	readBytes = 8 << 20
)

// errBulkGone means that the workers' data has left etcd before the view noticed.
var errBulkGone = errors.New("the workers' data is gone")

// stage writes the workers' data under a new batch name, where nothing reads
// it until a commit points to it. So it is there whole, or not at all.
func (a *application) stage(ctx context.Context) error {
	h := a.holding
	h.Batch = rand.Text()[:10]
	var ops []clientv3.Op
	for worker, data := range a.encoded {
		for i := 0; i*chunkBytes < len(data); i++ {
			op := clientv3.OpPut(a.store.keys.chunk(h, worker, i), "", clientv3.WithLease(clientv3.LeaseID(h.id)))
			op.WithValueBytes(data[i*chunkBytes : min((i+1)*chunkBytes, len(data))]) // A string would be copied twice.
			ops = append(ops, op)
		}
	}
	if len(ops) <= inlineOps && sizeOf(ops) <= inlineBytes {
		a.inline = ops
		return nil
	}
	for len(ops) > 0 {
		n, size := 0, 0
		for ; n < min(len(ops), txnOps); n++ {
			if size += sizeOf(ops[n : n+1]); size > txnBytes {
				break
			}
		}
		stepCtx, cancel := context.WithTimeout(ctx, stepTimeout)
		_, err := a.store.do(stepCtx, "stage", slowHedge, clientv3.OpTxn(nil, ops[:n], nil))
		cancel()
		if err != nil {
			return err
		}
		if err := a.keepAlive(ctx); err != nil {
			return err
		}
		ops = ops[n:]
	}
	a.staged = true
	return nil
}

// dropOtherBatches deletes the data that h replaces, and any that a failed
// registration left under the same lease.
func (k keyspace) dropOtherBatches(h *holding) []clientv3.Op {
	all, own := k.bulk(h.id), k.batch(h)
	return []clientv3.Op{
		clientv3.OpDelete(all, clientv3.WithRange(own)),
		clientv3.OpDelete(clientv3.GetPrefixRangeEnd(own), clientv3.WithRange(clientv3.GetPrefixRangeEnd(all))),
	}
}

// readWorkers passes each member's encoded worker to take, in order. Digests
// prove the data, so any member of etcd may answer; the leader's word is needed
// only when one does not have it.
func (s *store) readWorkers(ctx context.Context, members []*member, take func(i int, worker []byte)) error {
	for done := 0; done < len(members); {
		n, size := 0, 0
		for ; done+n < len(members) && n < txnOps && size < readBytes; n++ {
			size += members[done+n].Size
		}
		workers, err := s.readBatch(ctx, members[done:done+n], clientv3.WithSerializable())
		if errors.Is(err, errBulkGone) {
			workers, err = s.readBatch(ctx, members[done:done+n])
		}
		if err != nil {
			return err
		}
		for i, worker := range workers {
			take(done+i, worker)
		}
		done += n
	}
	return nil
}

func (s *store) readBatch(ctx context.Context, members []*member, opts ...clientv3.OpOption) ([][]byte, error) {
	ops := make([]clientv3.Op, len(members))
	delay := quickHedge
	for i, m := range members {
		first, these := s.keys.chunk(m.holding, m.index, 0), opts
		if m.Size > chunkBytes {
			these, delay = append(slices.Clip(opts), clientv3.WithRange(s.keys.chunk(m.holding, m.index+1, 0))), slowHedge
		}
		ops[i] = clientv3.OpGet(first, these...)
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	resp, err := s.do(ctx, "read", delay, clientv3.OpTxn(nil, ops, nil))
	if err != nil {
		return nil, err
	}
	workers := make([][]byte, len(members))
	for i, m := range members {
		for _, kv := range resp.Txn().Responses[i].GetResponseRange().Kvs {
			if workers[i] == nil {
				workers[i] = slices.Clip(kv.Value)
			} else {
				workers[i] = append(workers[i], kv.Value...)
			}
		}
		if digestOf(workers[i]) != m.Digest {
			return nil, errBulkGone
		}
	}
	return workers, nil
}
