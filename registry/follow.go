package registry

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/google/uuid"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	listPage    = 2000
	listTimeout = 15 * time.Second
)

// The reasons to list etcd again.
var (
	errNotLoaded   = errors.New("etcd has not been read yet")
	errHeadChanged = errors.New("etcd was wiped, or its data was upgraded")
	errRewound     = errors.New("etcd was restored to an earlier revision")
	errStalled     = errors.New("the watch fell silent while etcd moved on")
)

// follow lists and watches, over and over. It never resumes a broken watch:
// after a restore the new history can reach the old revision unseen, and a
// listing is the only proof of what etcd holds.
func (r *Registry) follow(ctx context.Context) {
	var last string
	for {
		m := newMirror(ctx)
		err := r.list(m)
		if err == nil {
			last = ""
			r.view.install(m)
			err = r.watch(m)
		}
		m.abandon(err)
		if _, fatal := errors.AsType[*formatError](err); fatal {
			r.failed <- err
			return
		}
		if err = context.Cause(m.following); ctx.Err() == nil && err.Error() != last {
			last = err.Error()
			r.opts.Log.Warn().Err(err).Msg("reading etcd afresh")
		}
		if !retry.Sleep(ctx, 50*time.Millisecond) {
			return
		}
	}
}

func (r *Registry) list(m *mirror) error {
	keys := r.store.keys
	if err := r.claimPrefix(m.following); err != nil {
		return err
	}
	from, end := keys.watched(), clientv3.GetPrefixRangeEnd(keys.watched())
	for more := true; more; {
		ctx, cancel := context.WithTimeout(m.following, listTimeout)
		resp, err := r.store.do(ctx, "list", slowHedge, clientv3.OpGet(from, clientv3.WithRange(end), clientv3.WithLimit(listPage), clientv3.WithRev(m.revision)))
		cancel()
		if err != nil {
			return fmt.Errorf("listing: %w", err)
		}
		page := resp.Get()
		if m.revision == 0 {
			m.revision, m.keyCount = page.Header.Revision, page.Count
		}
		for _, kv := range page.Kvs {
			if err := m.put(keys, kv); err != nil {
				r.opts.Log.Error().Err(err).Msg("ignoring a damaged value")
			}
			from = string(kv.Key) + "\x00"
		}
		more = page.More
	}
	if m.head == "" {
		return errHeadChanged
	}
	for _, e := range m.dirty {
		m.rebuild(e)
	}
	m.dirty = nil
	return checkHead(keys.head(), []byte(m.head))
}

// claimPrefix checks the stored format, or writes it to an empty etcd.
func (r *Registry) claimPrefix(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	key := r.store.keys.head()
	// Read first: a full etcd refuses any transaction that could write.
	resp, err := r.store.do(ctx, "list", quickHedge, clientv3.OpGet(key))
	if err != nil {
		return fmt.Errorf("reaching etcd: %w", err)
	}
	if kvs := resp.Get().Kvs; len(kvs) > 0 {
		return checkHead(key, kvs[0].Value)
	}
	absent := []clientv3.Cmp{clientv3.Compare(clientv3.CreateRevision(key), "=", 0)}
	put := []clientv3.Op{clientv3.OpPut(key, pack(head{Format: format, Epoch: uuid.NewString()}))}
	if _, err := r.store.do(ctx, "commit", slowHedge, clientv3.OpTxn(absent, put, nil)); err != nil {
		return fmt.Errorf("writing %s: %w", key, err)
	}
	return nil
}

// watch applies events to the view until the stream breaks or m is abandoned.
func (r *Registry) watch(m *mirror) error {
	stream, err := r.store.Watch.Watch(clientv3.WithRequireLeader(m.following), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return fmt.Errorf("watching: %w", err)
	}
	prefix := r.store.keys.watched()
	// Starting at the listing's own revision notices a compaction at the next
	// one, which some etcd versions let swallow a deletion.
	create := &pb.WatchCreateRequest{Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), StartRevision: m.revision}
	if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil {
		return fmt.Errorf("watching: %w", err)
	}
	for m.following.Err() == nil {
		resp, err := stream.Recv()
		switch {
		case err != nil:
			return fmt.Errorf("watching: %w", err)
		case resp.CompactRevision != 0:
			return errors.New("etcd was compacted past the watch")
		case resp.Canceled:
			return fmt.Errorf("etcd ended the watch: %s", resp.CancelReason)
		}
		r.view.apply(resp.Events)
	}
	return context.Cause(m.following)
}
