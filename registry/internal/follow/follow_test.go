package follow_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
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

func start(t *testing.T, silent bool) *follow.Follower {
	t.Parallel()
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: t.TempDir()})
	testkit.Check(t, err)
	if silent {
		conn.Watch = &silentOnce{WatchClient: conn.Watch}
	}
	s := store.New(conn, "/k")
	t.Cleanup(s.Leases.Close)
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

func TestTheProberReplacesAWatchThatMissesAKey(t *testing.T) {
	f := start(t, true)
	// As with a lapse, the head does not move, so only the count of keys shows it.
	_, err := f.Store.KV.Put(t.Context(), f.Store.Keys.Watched()+"replica/1", "")
	testkit.Check(t, err)
	testkit.Eventually(t, "the view has the key", func() (has bool) {
		f.View.Read(func(s *view.EtcdState) { _, has = s.Replicas[1] })
		return has
	})
}
