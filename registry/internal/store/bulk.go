package store

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// chunkBytes is also the most that one step of staging writes, and so makes others wait for.
	chunkBytes = 512 << 10
	// Data up to this size goes with its commit, which saves a round trip.
	inlineBytes = 256 << 10
	inlineOps   = 100
	// ReadBytes bounds one reply from etcd.
	ReadBytes = 8 << 20
)

// ErrDataGone means that the workers' data has left etcd before the view noticed.
var ErrDataGone = errors.New("the workers' data is gone")

// WorkerData is the encoded workers of one registration, ready to be committed.
type WorkerData struct {
	// inline is data small enough to go with the commit; staged data is already in etcd.
	inline []clientv3.Op
	staged bool
}

// Staged reports whether some of the data may be in etcd already. It is false for nil.
func (d *WorkerData) Staged() bool { return d != nil && d.staged }

// Stage gives l a new batch name, and writes large data under it. Nothing reads
// a batch until a commit points to it, so it is there whole or not at all.
// It returns the data with an error too, as a part may have been staged.
func (s *Store) Stage(ctx context.Context, l *LeaseRecord, workers [][]byte) (*WorkerData, error) {
	l.Batch = rand.Text()[:10]
	var ops []clientv3.Op
	for worker, data := range workers {
		for i := 0; i*chunkBytes < len(data); i++ {
			op := clientv3.OpPut(s.Keys.chunk(l, worker, i), "", clientv3.WithLease(clientv3.LeaseID(l.ID)))
			op.WithValueBytes(data[i*chunkBytes : min((i+1)*chunkBytes, len(data))]) // A string would be copied twice.
			ops = append(ops, op)
		}
	}
	if len(ops) <= inlineOps && sizeOf(ops) <= inlineBytes {
		return &WorkerData{inline: ops}, nil
	}
	for len(ops) > 0 {
		n, size := 1, sizeOf(ops[:1])
		for n < min(len(ops), txnOps) && size+sizeOf(ops[n:n+1]) <= chunkBytes {
			size += sizeOf(ops[n : n+1])
			n++
		}
		// A step that was given up could land after Unstage.
		stepCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.Timeouts.Step)
		_, err := s.Do(stepCtx, "stage", s.Timeouts.SlowHedge, clientv3.OpTxn(nil, ops[:n], nil))
		cancel()
		if err == nil {
			err = ctx.Err()
		}
		if err != nil {
			return &WorkerData{staged: true}, err
		}
		ops = ops[n:]
	}
	return &WorkerData{staged: true}, nil
}

// Unstage deletes l's batch, unless a commit points to it. A commit that is still
// on its way then fails, as it requires the batch's first chunk.
func (s *Store) Unstage(ctx context.Context, l *LeaseRecord) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Step)
	defer cancel()
	key := s.Keys.lease(l.ID)
	for {
		resp, err := s.Do(ctx, "read", s.Timeouts.QuickHedge, clientv3.OpGet(key))
		if err != nil {
			return err
		}
		var stored LeaseRecord
		if kvs := resp.Get().Kvs; len(kvs) > 0 {
			if err := Unpack(kvs[0].Value, &stored); err != nil || stored.Batch == l.Batch {
				return err
			}
			stored.Revision = kvs[0].ModRevision
		}
		unchanged := []clientv3.Cmp{clientv3.Compare(clientv3.ModRevision(key), "=", stored.Revision)}
		drop := []clientv3.Op{clientv3.OpDelete(s.Keys.batch(l), clientv3.WithPrefix())}
		resp, err = s.Do(ctx, "stage", s.Timeouts.SlowHedge, clientv3.OpTxn(unchanged, drop, nil))
		if err != nil || resp.Txn().Succeeded {
			return err
		}
	}
}

// dropOtherBatches deletes the data that l replaces, and any that a failed
// registration left under the same lease.
func (k Keys) dropOtherBatches(l *LeaseRecord) []clientv3.Op {
	all, own := k.bulk(l.ID), k.batch(l)
	return []clientv3.Op{
		clientv3.OpDelete(all, clientv3.WithRange(own)),
		clientv3.OpDelete(clientv3.GetPrefixRangeEnd(own), clientv3.WithRange(clientv3.GetPrefixRangeEnd(all))),
	}
}

// ReadWorkers passes each encoded worker to take, in order. Digests prove the
// data, so any member of etcd may answer. The leader is asked only when that
// member does not have it.
func (s *Store) ReadWorkers(ctx context.Context, workers []*WorkerMeta, take func(i int, encoded []byte)) error {
	for done := 0; done < len(workers); {
		n, size := 0, 0
		for ; done+n < len(workers) && n < txnOps && size < ReadBytes; n++ {
			size += workers[done+n].Size
		}
		batch, err := s.readBatch(ctx, workers[done:done+n], clientv3.WithSerializable())
		if errors.Is(err, ErrDataGone) {
			batch, err = s.readBatch(ctx, workers[done:done+n])
		}
		if err != nil {
			return err
		}
		for i, encoded := range batch {
			take(done+i, encoded)
		}
		done += n
	}
	return nil
}

func (s *Store) readBatch(ctx context.Context, workers []*WorkerMeta, opts ...clientv3.OpOption) ([][]byte, error) {
	ops := make([]clientv3.Op, len(workers))
	delay := s.Timeouts.QuickHedge
	for i, w := range workers {
		these := opts
		if w.Size > chunkBytes {
			these, delay = append(slices.Clip(opts), clientv3.WithRange(s.Keys.chunk(w.Lease, w.Index+1, 0))), s.Timeouts.SlowHedge
		}
		ops[i] = clientv3.OpGet(s.Keys.chunk(w.Lease, w.Index, 0), these...)
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Step)
	defer cancel()
	resp, err := s.Do(ctx, "read", delay, clientv3.OpTxn(nil, ops, nil))
	if err != nil {
		return nil, err
	}
	encoded := make([][]byte, len(workers))
	for i, w := range workers {
		for _, kv := range resp.Txn().Responses[i].GetResponseRange().Kvs {
			if encoded[i] == nil {
				encoded[i] = slices.Clip(kv.Value)
			} else {
				encoded[i] = append(encoded[i], kv.Value...)
			}
		}
		if DigestOf(encoded[i]) != w.Digest {
			return nil, ErrDataGone
		}
	}
	return encoded, nil
}
