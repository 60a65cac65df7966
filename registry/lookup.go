package registry

import (
	"context"
	"errors"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Any stands for all the ranks on one axis, or for none given.
const Any = -1

// LookupOptions are the conditions of a lookup or a handshake.
type LookupOptions struct {
	Consistency Consistency
	// BootID and Version, if given, pin the engine that is looked up.
	BootID, Version string
	// Wait is how long to block while the engine is unknown, down or incomplete.
	Wait time.Duration
	// Suffix is cached after the encoded workers. A caller that writes it separately
	// would pay a system call for it after every large list.
	Suffix string
}

// Workers is some workers of one boot at one version.
type Workers struct {
	Engine Engine
	// Encoded is the workers as a JSON array, and then the Suffix. It is the LRU's own slice.
	Encoded []byte
	// Digest changes whenever the array does.
	Digest string
}

// Lookup returns an engine's workers, filtered on each axis that is not Any.
// Its refusals are CodeNotFound, CodeSuperseded, CodeDown, CodeIncomplete and
// CodeVersionChanged.
func (r *Registry) Lookup(ctx context.Context, namespace, name string, filter engine.Rank, o LookupOptions) (Workers, Freshness, error) {
	return r.resolver.resolve(ctx, o, o.finder(namespace, name, filter))
}

func (o LookupOptions) finder(namespace, name string, filter engine.Rank) finder {
	return func(s *view.EtcdState) (selection, topic, error) {
		b, waitOn, err := o.find(s, store.Ref{Namespace: namespace, Name: name})
		if err != nil {
			return selection{}, waitOn, err
		}
		return selection{boot: b, key: cache.Key{Group: b.CacheGroup, Rank: filter, Suffix: o.Suffix}}, waitOn, nil
	}
}

// find returns the named engine if its workers can be looked up. The topic is
// zero with a refusal that waiting cannot lift.
func (o LookupOptions) find(state *view.EtcdState, at store.Ref) (*view.Boot, topic, error) {
	b, waitOn := state.Boot(at), topic{namespace: at.Namespace, name: at.Name}
	if b == nil {
		return nil, waitOn, unknown(at)
	}
	if err := checkPin(at, b, o.BootID); err != nil {
		return nil, topic{}, err
	}
	switch s := &b.Summary; {
	case s.EndedForGood() && o.BootID != "":
		return nil, topic{}, down(b)
	case s.State == engine.Down:
		return nil, waitOn, down(b)
	case !s.Complete():
		return nil, waitOn, uncertain{incomplete(b)}
	case s.Workerless:
		return nil, topic{}, engine.Errorf(engine.CodeNotFound, "%s is workerless: it can be routed to, but publishes no workers", s.Name)
	case o.Version != "" && o.Version != s.Version:
		return nil, topic{}, uncertain{engine.Errorf(engine.CodeVersionChanged,
			"version is %q, but %s is now at %q: its memory was registered again, so drop it and look it up anew",
			o.Version, s.Name, s.Version)}
	}
	return b, waitOn, nil
}

// finder runs under the view's read lock. It returns the topic to wait on
// unless its refusal is one that time cannot lift.
type finder func(*view.EtcdState) (selection, topic, error)

// resolver answers lookups and handshakes: from the view, then the cache, then etcd.
type resolver struct {
	// life ends the reads of etcd, which outlive the requests that start them.
	life     context.Context
	reader   *reader
	store    *store.Store
	cache    *cache.Cache
	waiters  *waiters
	capacity *admission.Capacity
}

func (r *resolver) onChange(c *view.Change) {
	for _, group := range c.Outdated {
		r.cache.Drop(group)
	}
	r.waiters.onChange(c)
}

// resolve finds a selection, waiting if it may, and gets its workers.
func (r *resolver) resolve(ctx context.Context, o LookupOptions, find finder) (Workers, Freshness, error) {
	// While a replica waits to hear that its view is fresh, it fetches what the view would answer now.
	// That is nearly always what it answers then, so a miss costs one trip to etcd and not two.
	var early fetch
	if o.Consistency == Fresh && !r.reader.soleWriter {
		early = r.start(r.peek(find))
	}
	return r.resolveFrom(ctx, o, find, early)
}

func (r *resolver) resolveFrom(ctx context.Context, o LookupOptions, find finder, early fetch) (Workers, Freshness, error) {
	var (
		deadline time.Time
		// vanished is a boot whose data has left etcd: its end is about to reach the view.
		vanished *view.Boot
	)
	if o.Wait > 0 {
		deadline = time.Now().Add(o.Wait)
	}
	for consistency := o.Consistency; ; early = (fetch{}) {
		var (
			found    selection
			etcdLost <-chan struct{}
			waiting  *waitGroup
		)
		freshness, err := r.reader.read(consistency, func(s *view.EtcdState) (err error) {
			var waitOn topic
			found, waitOn, err = find(s)
			etcdLost = s.Health.Lost
			if err == nil && found.boot == vanished {
				err = engine.Errorf(engine.CodeUnavailable, "the workers of %s have just left etcd: try again", vanished.Summary.Name)
			}
			if err != nil && waitOn != (topic{}) && time.Now().Before(deadline) {
				waiting, err = r.waiters.join(waitOn)
			}
			return err
		})
		switch {
		case waiting != nil:
			if err := r.await(ctx, waiting, deadline); err != nil {
				return Workers{}, freshness, err
			}
			if freshness.Stale == 0 {
				consistency = Cached // The view has only moved on since it was fresh.
			}
			continue
		case isUncertain(err) && o.Consistency == Cached && (o.BootID != "" || o.Version != ""):
			// A replica that merely lags must not call a newer pin superseded.
			o.Consistency, consistency = Fresh, Fresh
			continue
		case err != nil:
			return Workers{}, freshness, err
		}
		encoded, err := r.workersOf(ctx, found, early, freshness, etcdLost)
		if err == nil {
			return Workers{Engine: Engine{found.boot}, Encoded: encoded.JSON, Digest: encoded.Digest}, freshness, nil
		}
		if !errors.Is(err, store.ErrDataGone) {
			return Workers{}, freshness, store.Refusal(err)
		}
		if vanished == nil && time.Until(deadline) < r.store.Timeouts.Round {
			deadline = time.Now().Add(r.store.Timeouts.Round)
		}
		vanished = found.boot
	}
}

// await returns when the topic changes or the deadline passes.
func (r *resolver) await(ctx context.Context, g *waitGroup, deadline time.Time) error {
	defer r.waiters.leave(g)
	select {
	case <-g.changed:
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
		return engine.Errorf(engine.CodeUnavailable, "the wait was cut short (%v): ask again, or ask another replica", context.Cause(ctx))
	}
	return nil
}
