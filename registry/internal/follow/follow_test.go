package follow_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry/internal/follow"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// silentOnce passes watches to real etcd, but the first one never delivers.
type silentOnce struct {
	pb.WatchClient
	used atomic.Bool
}

func (s *silentOnce) Watch(ctx context.Context, opts ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	stream, err := s.WatchClient.Watch(ctx, opts...)
	if s.used.Swap(true) {
		return stream, err
	}
	return silentStream{stream, ctx}, err
}

type silentStream struct {
	pb.Watch_WatchClient
	ctx context.Context
}

func (s silentStream) Recv() (*pb.WatchResponse, error) {
	<-s.ctx.Done()
	return nil, s.ctx.Err()
}

// start lists an etcd that has these keys.
func start(t *testing.T, silent bool, keys ...string) *follow.Follower {
	t.Parallel()
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: t.TempDir()})
	testkit.Check(t, err)
	if silent {
		conn.Watch = &silentOnce{WatchClient: conn.Watch}
	}
	s := store.New(conn, "/k")
	t.Cleanup(s.Leases.Close)
	for _, key := range keys {
		testkit.Check(t, s.ClaimPrefix(t.Context()))
		_, err := s.KV.Put(t.Context(), s.Keys.Watched()+key, "")
		testkit.Check(t, err)
	}
	f := &follow.Follower{Store: s, View: view.New(view.Options{Keys: s.Keys, Keeper: s.Leases, OnChange: func(*view.Change) {}})}
	barrier := follow.NewBarrier(f.CatchUp, etcd.ExternalProfile().Timeouts)
	var running sync.WaitGroup
	running.Go(func() { _ = f.Run(t.Context()) })
	running.Go(func() { barrier.Run(t.Context()) })
	running.Go(func() { follow.Prober{Follower: f, Barrier: barrier}.Run(t.Context()) })
	t.Cleanup(func() { running.Wait(); conn.Close() })
	<-f.View.Loaded()
	return f
}

func TestCatchUpWaitsForEveryCommit(t *testing.T) {
	f := start(t, false)
	var fence int64
	for range 50 {
		at, _ := f.View.Status()
		revision, err := f.Store.Commit(t.Context(), at.Head, store.Ref{Namespace: "ns", Name: "p"}, fence, &store.Change{})
		testkit.Check(t, err)
		testkit.Eventually(t, "etcd answers", func() bool { return f.CatchUp(t.Context()) == nil })
		if at, _ := f.View.Status(); revision == 0 || at.Revision < revision {
			t.Fatalf("the view is at %d after a commit at %d", at.Revision, revision)
		}
		fence = revision
	}
}

func TestAWipedEtcdIsListedAgain(t *testing.T) {
	f := start(t, false)
	before, _ := f.View.Status()
	_, err := f.Store.KV.Delete(t.Context(), f.Store.Keys.Head())
	testkit.Check(t, err)
	testkit.Eventually(t, "the view has a new epoch", func() bool {
		at, _ := f.View.Status()
		return at.Head != before.Head && at.Following.Err() == nil
	})
}

// Neither a lapse nor these writes move the head, and together they leave the count of keys as it was.
func TestTheProberReplacesAWatchThatMissesALapse(t *testing.T) {
	for name, written := range map[string]string{"alone": "", "and a new replica": "replica/2", "and the first roster": "roster"} {
		t.Run(name, func(t *testing.T) {
			f := start(t, true, "replica/1")
			ops := []clientv3.Op{clientv3.OpDelete(f.Store.Keys.Watched() + "replica/1")}
			if written != "" {
				ops = append(ops, clientv3.OpPut(f.Store.Keys.Watched()+written, "{}"))
			}
			before, _ := f.View.Status()
			resp, err := f.Store.KV.Txn(t.Context()).Then(ops...).Commit()
			testkit.Check(t, err)
			testkit.Eventually(t, "etcd is listed again", func() bool {
				at, _ := f.View.Status()
				return at.Following != before.Following && at.Revision >= resp.Header.Revision
			})
		})
	}
}
