// Package follow keeps the view in step with etcd. The Follower lists and
// watches, the Barrier lets a request wait until the view is current, and the
// Prober notices a watch that has silently stopped.
package follow

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	listPage   = 2000
	retryDelay = 50 * time.Millisecond
)

var errRewound = errors.New("etcd was restored to an earlier revision")

// Follower feeds the view.
type Follower struct {
	Store *store.Store
	View  *view.View
	Log   zerolog.Logger
	// etcdRevision is etcd's, as CatchUp last read it.
	etcdRevision atomic.Int64
}

// Run lists and watches, over and over, until ctx ends or it meets foreign
// or newer data. It never resumes a broken watch: after a restore the new
// history can reach the old revision unseen, so only a listing proves what etcd holds.
func (f *Follower) Run(ctx context.Context) error {
	var lastLogged string
	for {
		state := view.NewEtcdState(ctx, f.Store.Keys)
		err := f.list(state)
		if err == nil && state.Format < store.Format {
			err = f.migrate(state.Position)
		}
		listed := state.Position
		if err == nil {
			lastLogged = ""
			f.View.Install(state)
			err = f.watch(listed)
		}
		listed.Abandon(err)
		if errors.Is(err, store.ErrForeignData) || errors.Is(err, store.ErrNewerFormat) {
			return err
		}
		if cause := context.Cause(listed.Following); ctx.Err() == nil && cause.Error() != lastLogged {
			lastLogged = cause.Error()
			f.Log.Warn().Err(cause).Msg("reading etcd afresh")
		}
		if !retry.Sleep(ctx, retryDelay) {
			return nil
		}
	}
}

func (f *Follower) list(state *view.EtcdState) error {
	if err := f.Store.ClaimPrefix(state.Following); err != nil {
		return err
	}
	from := f.Store.Keys.Watched()
	end := clientv3.GetPrefixRangeEnd(from)
	for more := true; more; {
		ctx, cancel := context.WithTimeout(state.Following, f.Store.Timeouts.ListPage)
		read := clientv3.OpGet(from, clientv3.WithRange(end), clientv3.WithLimit(listPage), clientv3.WithRev(state.Revision))
		resp, err := f.Store.Do(ctx, "list", f.Store.Timeouts.SlowHedge, read)
		cancel()
		if err != nil {
			return fmt.Errorf("listing: %w", err)
		}
		page := resp.Get()
		if state.Revision == 0 {
			state.Revision, state.KeyCount = page.Header.Revision, page.Count
		}
		for _, kv := range page.Kvs {
			state.Load(kv, &f.Log)
			from = string(kv.Key) + "\x00"
		}
		more = page.More
	}
	if state.Head == "" {
		return view.ErrHeadChanged
	}
	return f.Store.Keys.CheckHead([]byte(state.Head))
}

// migrate comes after the listing, as it ends the older replicas and this one must take over at once.
// A full etcd takes no write of any format, so reads and renewals go on, and the first commit migrates.
func (f *Follower) migrate(listed view.Position) error {
	f.Log.Info().Int("from", listed.Format).Int("to", store.Format).Msg("migrating the stored format; older replicas will exit")
	if err := f.Store.Migrate(listed.Following, listed.Head); !errors.Is(err, rpctypes.ErrNoSpace) {
		return err
	}
	return nil
}

// watch applies events to the view until the stream breaks or the listing is abandoned.
func (f *Follower) watch(listed view.Position) error {
	stream, err := f.Store.Watch.Watch(clientv3.WithRequireLeader(listed.Following), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return fmt.Errorf("watching: %w", err)
	}
	prefix := f.Store.Keys.Watched()
	// Starting at the listing's own revision notices a compaction at the next
	// one, which some etcd versions let swallow a deletion.
	create := &pb.WatchCreateRequest{
		Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), StartRevision: listed.Revision,
	}
	if err := stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil {
		return fmt.Errorf("watching: %w", err)
	}
	for listed.Following.Err() == nil {
		resp, err := stream.Recv()
		switch {
		case err != nil:
			return fmt.Errorf("watching: %w", err)
		case resp.CompactRevision != 0:
			return errors.New("etcd was compacted past the watch")
		case resp.Canceled:
			return fmt.Errorf("etcd ended the watch: %s", resp.CancelReason)
		}
		f.View.Apply(resp.Events)
		if n := len(resp.Events); n > 0 {
			f.Store.Followed(resp.Events[n-1].Kv.ModRevision)
		}
	}
	return context.Cause(listed.Following)
}

// CatchUp returns once the view has every write acknowledged before the call,
// or with an error after the Round timeout. It reports the outcome to the view.
func (f *Follower) CatchUp(ctx context.Context) error {
	began := time.Now()
	roundCtx, cancel := context.WithTimeout(ctx, f.Store.Timeouts.Round)
	defer cancel()
	err := f.reachHead(roundCtx)
	if ctx.Err() == nil {
		f.View.NoteContact(began, err)
	}
	return err
}

// reachHead reads the head, and waits for the view to reach its revision.
func (f *Follower) reachHead(ctx context.Context) error {
	for {
		var at view.Position
		err := f.View.Await(ctx, func(s *view.EtcdState) bool {
			at = s.Position
			return at.Following.Err() == nil
		})
		if err != nil {
			return context.Cause(at.Following)
		}
		resp, err := f.Store.Do(ctx, "barrier", f.Store.Timeouts.QuickHedge, clientv3.OpGet(f.Store.Keys.Head()))
		if err != nil {
			if !retry.Sleep(ctx, retryDelay) {
				return err
			}
			continue
		}
		got := resp.Get()
		f.etcdRevision.Store(got.Header.Revision)
		f.View.NoteTerm(got.Header.RaftTerm)
		switch {
		case len(got.Kvs) == 0 || !at.Continues(got.Kvs[0].Value):
			at.Abandon(view.ErrHeadChanged)
		case got.Header.Revision < at.Revision:
			at.Abandon(errRewound)
		default:
			if reached, err := f.View.Reach(ctx, at, got.Kvs[0].ModRevision); reached || err != nil {
				return err
			}
		}
	}
}
