// Package registry keeps boots in etcd and serves them from memory.
//
// One watch feeds a view of every engine, without addresses or payloads. A
// write is decided on that view and committed by a compare-and-swap; a lookup
// takes its bytes from an LRU; watchers get the view's changes, encoded once.
// Refusals are *engine.Error values.
package registry

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/semaphore"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/lease"
)

// Options configure a replica. A zero field means its default, except Settle.
type Options struct {
	DataDir    string
	QuotaBytes int64
	// Prefix is where the registry's keys are in etcd.
	Prefix string
	// Settle is how long after a start or a fault the registry says that live
	// engines may be missing.
	Settle time.Duration
	// Retention is how long an ended boot is remembered.
	Retention time.Duration

	CacheEntries int
	CacheBytes   int64
	// InFlightBytes bounds the memory of all requests together.
	InFlightBytes int64
	Namespaces    int
	// These four are per namespace.
	Engines int
	Bytes   int64
	Watches int
	Waits   int
	// WatchBufferBytes is how far a watcher may fall behind before it is cut off.
	WatchBufferBytes int64

	Log zerolog.Logger
}

// WithDefaults returns o with its zero fields filled in.
func (o Options) WithDefaults() Options {
	o.Prefix = cmp.Or(o.Prefix, "/kvregistry")
	o.Retention = cmp.Or(o.Retention, 24*time.Hour)
	o.CacheEntries = cmp.Or(o.CacheEntries, 65536)
	o.CacheBytes = cmp.Or(o.CacheBytes, 256<<20)
	o.InFlightBytes = cmp.Or(o.InFlightBytes, 1<<30)
	o.Namespaces = cmp.Or(o.Namespaces, 1024)
	o.Engines = cmp.Or(o.Engines, 32768)
	o.Bytes = cmp.Or(o.Bytes, 1536<<20)
	o.Watches = cmp.Or(o.Watches, 20000)
	o.Waits = cmp.Or(o.Waits, 20000)
	o.WatchBufferBytes = cmp.Or(o.WatchBufferBytes, 16<<20)
	return o
}

// Registry is one replica.
type Registry struct {
	opts    Options
	store   *store
	leases  *lease.Leases
	view    *view
	cache   *cache
	barrier *barrier
	metrics *metrics
	// inFlight is the memory that requests have reserved.
	inFlight atomic.Int64
	// writers keeps a storm of registrations from filling etcd's queues, where
	// renewals and fresh reads would wait behind it.
	writers *semaphore.Weighted
	names   nameLocks
	started time.Time

	life    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	failed  chan error
}

// Open starts a replica, which follows etcd until Close. It answers
// CodeUnavailable until it has loaded; see Loaded and Failed.
func Open(conn *etcd.Conn, opts Options) *Registry {
	opts = opts.WithDefaults()
	r := &Registry{
		opts:    opts,
		leases:  lease.New(conn.Lease),
		cache:   newCache(opts.CacheEntries, opts.CacheBytes),
		writers: semaphore.NewWeighted(128),
		started: time.Now(),
		failed:  make(chan error, 1),
	}
	r.metrics = newMetrics(r)
	r.store = &store{Conn: conn, keys: keyspace(strings.TrimRight(opts.Prefix, "/")), metrics: r.metrics}
	r.view = newView(opts, r.store.keys, r.cache, r.metrics)
	r.barrier = newBarrier()
	r.life, r.stop = context.WithCancel(context.Background())
	for _, loop := range []func(context.Context){r.follow, r.runBarrier, r.probe, r.keepBeacon, r.keepTime, r.tidy} {
		r.running.Go(func() { loop(r.life) })
	}
	return r
}

// Loaded is closed once the replica has read etcd for the first time.
func (r *Registry) Loaded() <-chan struct{} { return r.view.loaded }

// Failed delivers the error that makes the replica useless for good: data in a
// format that is newer than it knows.
func (r *Registry) Failed() <-chan error { return r.failed }

// Close stops the replica. It revokes no worker's lease.
func (r *Registry) Close() {
	r.stop()
	r.running.Wait()
	r.leases.Close()
}

// Reserve claims more memory, until Unreserve, for a request that holds some.
// It returns CodeRateLimited if others hold too much, or CodeTooLarge if the
// request can never fit.
func (r *Registry) Reserve(held, more int64) error {
	limit := r.opts.InFlightBytes
	if held+more > limit {
		return engine.Errorf(engine.CodeTooLarge, "this request needs over %d bytes of memory, the limit for all requests (--max-in-flight-bytes): send or ask for fewer ranks at once", limit)
	}
	for {
		used := r.inFlight.Load()
		if used+more > limit {
			return engine.Errorf(engine.CodeRateLimited, "requests in flight hold the limit of %d bytes (--max-in-flight-bytes): try again", limit)
		}
		if r.inFlight.CompareAndSwap(used, used+more) {
			return nil
		}
	}
}

// Unreserve gives back what Reserve claimed.
func (r *Registry) Unreserve(bytes int64) { r.inFlight.Add(-bytes) }
