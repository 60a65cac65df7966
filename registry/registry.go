// Package registry keeps engines' boots in etcd and serves them from memory.
// Package api puts it on HTTP, and has an example that embeds both in a program.
//
// One watch feeds a view of every engine, without addresses or payloads. A
// write is decided on that view and committed by a compare-and-swap; a lookup
// takes its bytes from an LRU; watchers get the view's changes, encoded once.
// Refusals are *engine.Error values.
package registry

import (
	"context"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
	"github.com/kvregistry/kvregistry/registry/internal/follow"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Errors of Open that other Options would cure. Failed may deliver ErrForeignData too.
var (
	ErrDataDirInUse = etcd.ErrDirInUse
	ErrForeignData  = store.ErrForeignData
)

// Registry is one replica of the registry. It is safe for concurrent use.
type Registry struct {
	opts    Options
	started time.Time

	store     *store.Store
	view      *view.View
	barrier   *follow.Barrier
	reader    *reader
	resolver  *resolver
	committer *committer
	reclaimer *endpointReclaimer
	watchers  *watchers
	diagnoses *diagnoses
	census    *censusTaker
	roster    *rosterKeeper
	capacity  *admission.Capacity
	space     *admission.Space

	failed chan error
	close  func()
}

// Open starts a replica, which follows etcd until Close; ctx bounds only the
// start. If an external etcd is away, Open succeeds after two seconds, and the
// replica answers CodeUnavailable until Loaded is closed.
//
// It migrates data of an older format, which ends the replicas of older releases.
// So call it last, when nothing else can keep the program from serving.
func Open(ctx context.Context, opts Options) (*Registry, error) {
	conn, err := opts.connect(ctx)
	if err != nil {
		return nil, err
	}
	return open(ctx, conn, opts.WithDefaults())
}

func open(ctx context.Context, conn *etcd.Conn, opts Options) (*Registry, error) {
	r := start(conn, opts)
	var err error
	select {
	case <-r.Loaded():
		return r, nil
	case <-time.After(conn.Timeouts.FirstLoad):
		return r, nil
	case err = <-r.failed:
	case <-ctx.Done():
		err = ctx.Err()
	}
	r.Close()
	return nil, err
}

// start connects the parts, and runs their loops.
func start(conn *etcd.Conn, opts Options) *Registry {
	life, stop := context.WithCancel(context.Background())
	r := &Registry{
		opts: opts, started: time.Now(), failed: make(chan error, 1),
		store: store.New(conn, opts.Prefix), space: admission.NewSpace(),
		capacity: admission.NewCapacity(opts.MaxInFlightBytes, max(opts.MaxWrites/conn.WriteCost, 1)),
	}
	r.store.StatedQuota = opts.Etcd.QuotaBytes
	self := lease.Derive("", uuid.NewString())
	var presence *presence
	r.view = view.New(view.Options{
		Keys: r.store.Keys, Self: self, Keeper: r.store.Leases, Settle: opts.Settle, Log: opts.Log,
		OnChange: func(c *view.Change) {
			r.resolver.onChange(c)
			presence.onChange(c)
			r.watchers.enqueue(life, c)
		},
	})
	follower := &follow.Follower{Store: r.store, View: r.view, Log: opts.Log}
	presence = newPresence(r.store, r.view, r.capacity, self)
	r.barrier = follow.NewBarrier(follower.CatchUp, conn.Timeouts)
	r.reader = &reader{view: r.view, barrier: r.barrier, soleWriter: conn.Embedded}
	r.resolver = &resolver{
		life: life, reader: r.reader, store: r.store, capacity: r.capacity,
		cache: cache.New(opts.CacheEntries, opts.CacheBytes), waiters: newWaiters(opts.MaxWaits),
	}
	r.committer = newCommitter(r.store, r.view, r.barrier, r.space, r.capacity)
	r.reclaimer = newEndpointReclaimer(r.committer, &r.opts.Log)
	r.watchers = newWatchers(r.view.Snapshot, opts.MaxWatches, opts.MaxWatchBacklog)
	r.diagnoses = &diagnoses{view: r.view, pools: newPoolCache(), byNamespace: map[string]*diagnosis{}}
	prober := follow.Prober{Follower: follower, Barrier: r.barrier}
	reaper := &reaper{committer: r.committer, view: r.view, self: self, opts: &r.opts}
	feedReaper := &feedReaper{committer: r.committer, view: r.view, self: self, opts: &r.opts}
	monitor := &usageMonitor{store: r.store, view: r.view, space: r.space, minFree: opts.MinFreeBytes}
	r.roster = &rosterKeeper{store: r.store, view: r.view, self: store.Replica{ID: self, Name: opts.Name}, log: &r.opts.Log}
	r.census = &censusTaker{conn: conn}

	var running sync.WaitGroup
	for _, loop := range []func(context.Context){
		r.view.Run, r.barrier.Run, prober.Run, presence.run, reaper.run, r.reclaimer.run, r.watchers.run, monitor.run,
		r.roster.run, r.census.run, feedReaper.run,
	} {
		running.Go(func() { loop(life) })
	}
	running.Go(func() {
		if err := r.capacity.Run(life); err != nil {
			opts.Log.Error().Err(err).Msg("this replica cannot measure its load, and will shed none")
		}
	})
	running.Go(func() {
		if err := follower.Run(life); err != nil {
			r.failed <- err
		}
	})
	r.close = sync.OnceFunc(func() {
		stop()
		running.Wait()
		r.store.Leases.Close()
		conn.Close()
	})
	return r
}

// Loaded is closed once the replica has read etcd for the first time.
func (r *Registry) Loaded() <-chan struct{} { return r.view.Loaded() }

// Failed delivers the error that makes the replica useless for good: data in a
// format that is newer than it knows.
func (r *Registry) Failed() <-chan error { return r.failed }

// Close stops the replica, and its embedded etcd. It revokes no worker's lease.
func (r *Registry) Close() { r.close() }
