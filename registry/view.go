package registry

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// expiryGrace delays the news of a lapsed lease. When etcd drops every lease at
// once, the sign of that must reach watchers before the false deaths do.
const expiryGrace = 200 * time.Millisecond

// view is the replica's copy of the watched keys, and all that hangs on it.
type view struct {
	opts    Options
	keys    keyspace
	cache   *cache
	metrics *metrics
	loaded  chan struct{}

	mu sync.RWMutex
	*mirror
	// advanced is closed, and replaced, when the mirror moves or is replaced.
	advanced chan struct{}
	lapses   []lapse
	health   health
	beacons  beacons
	feed     feed
	waits    waits
	// notes are logged after the lock is released, as a log can block.
	notes []*zerolog.Event
}

// mirror is one listing of etcd, and the events applied to it since.
type mirror struct {
	*index
	revision     int64
	head         string
	headRevision int64
	keyCount     int64
	replicas     map[lease.ID]struct{}
	// following is done once the mirror may have parted from etcd.
	following context.Context
	abandon   context.CancelCauseFunc
}

type lapse struct {
	holding *holding
	due     time.Time
}

func newMirror(ctx context.Context) *mirror {
	m := &mirror{index: newIndex(), replicas: map[lease.ID]struct{}{}}
	m.following, m.abandon = context.WithCancelCause(ctx)
	return m
}

func newView(opts Options, keys keyspace, c *cache, m *metrics) *view {
	v := &view{
		opts: opts, keys: keys, cache: c, metrics: m,
		loaded: make(chan struct{}), advanced: make(chan struct{}), mirror: newMirror(context.Background()),
		health: newHealth(), beacons: newBeacons(), feed: feed{}, waits: newWaits(),
	}
	v.abandon(errNotLoaded)
	return v
}

// unlock ends a change.
func (v *view) unlock() {
	notes := v.notes
	v.notes = nil
	v.mu.Unlock()
	for _, note := range notes {
		note.Send()
	}
}

func (v *view) note(event *zerolog.Event, message string) {
	v.notes = append(v.notes, event.Str(zerolog.MessageFieldName, message))
}

// put stores one watched key.
func (m *mirror) put(keys keyspace, kv *mvccpb.KeyValue) error {
	switch kind, rest := keys.split(kv.Key); kind {
	case kindHead:
		m.head, m.headRevision = string(kv.Value), kv.ModRevision
	case kindFence:
		m.touch(parseRef(rest)).fence = kv.ModRevision
	case kindBeacon:
		m.replicas[parseID(rest)] = struct{}{}
	case kindRecord:
		rec := new(record)
		if err := unpack(kv.Value, rec); err != nil {
			m.setRecord(parseRef(rest), nil)
			return fmt.Errorf("reading %s: %w", kv.Key, err)
		}
		m.setRecord(parseRef(rest), rec)
	case kindHolding:
		h := new(holding)
		if err := unpack(kv.Value, h); err != nil {
			m.setHolding(parseID(rest), nil)
			return fmt.Errorf("reading a lease's record: %w", err)
		}
		h.link(parseID(rest), kv.ModRevision)
		m.setHolding(h.id, h)
	}
	return nil
}

// install replaces the mirror with a new listing, whose boots are built.
func (v *view) install(m *mirror) {
	v.mu.Lock()
	defer v.unlock()
	old, now := v.mirror, time.Now()
	v.mirror, v.lapses = m, nil
	for namespace := range m.spaces {
		for b := range m.boots(namespace) {
			b.inherit(old.boot(ref{namespace, b.Summary.Name}), now)
		}
	}
	for namespace := range old.spaces {
		for b := range old.boots(namespace) {
			v.retire(b, m.boot(ref{namespace, b.Summary.Name}))
		}
	}
	v.relisted(old.revision == 0, now)
	v.feed.resnapshot(v)
	v.waits.wakeAll()
	v.advance()
	if old.revision == 0 {
		close(v.loaded)
	}
}

// apply takes in one response of the watch.
func (v *view) apply(events []*mvccpb.Event) {
	v.mu.Lock()
	defer v.unlock()
	now, from := time.Now(), v.revision
	for _, event := range events {
		kv := event.Kv
		if kv.ModRevision <= from {
			continue
		}
		if kv.ModRevision != v.revision {
			v.publish(now)
			v.revision = kv.ModRevision
		}
		kind, rest := v.keys.split(kv.Key)
		if kind == kindHead && string(kv.Value) != v.head {
			v.abandon(errHeadChanged)
			break
		}
		if event.Type == mvccpb.Event_DELETE {
			v.keyCount--
			v.remove(kind, rest, now)
			continue
		}
		if kv.Version == 1 {
			v.keyCount++
		}
		if err := v.put(v.keys, kv); err != nil {
			v.note(v.opts.Log.Error().Err(err), "ignoring a damaged value")
		}
		if kind == kindBeacon {
			v.sawBeacon(parseID(rest), kv)
		}
	}
	v.publish(now)
	v.advance()
}

func (v *view) remove(kind, rest string, now time.Time) {
	switch kind {
	case kindFence:
		v.touch(parseRef(rest)).fence = 0
	case kindRecord:
		v.setRecord(parseRef(rest), nil)
	case kindBeacon:
		delete(v.replicas, parseID(rest))
		if parseID(rest) == v.beacons.own {
			v.disturb(whyLeasesDropped, now)
		}
	case kindHolding:
		h, counts := v.held(parseID(rest))
		// A commit writes the head first, so anything else is etcd's own doing.
		if !counts || v.headRevision == v.revision {
			v.setHolding(parseID(rest), nil)
			return
		}
		if v.health.sinceStart(now) < h.safeUntil.Load() {
			v.disturb(whyLeasesDropped, now)
		}
		h.lapsed = true
		v.lapses = append(v.lapses, lapse{h, now.Add(expiryGrace)})
	}
}

// expire applies the lapses whose grace is over.
func (v *view) expire(now time.Time) {
	for len(v.lapses) > 0 && !v.lapses[0].due.After(now) {
		if h := v.lapses[0].holding; v.holdings[h.id] == h {
			v.setHolding(h.id, nil)
			v.metrics.expiries.Inc()
		}
		v.lapses[0] = lapse{}
		v.lapses = v.lapses[1:]
	}
	v.publish(now)
}

// publish rebuilds the dirty engines, and tells the cache, waiters and watchers.
func (v *view) publish(now time.Time) {
	for _, e := range v.dirty {
		old := e.boot
		v.rebuild(e)
		b := e.boot
		if b != nil {
			b.inherit(old, now)
		}
		v.retire(old, b)
		v.waits.wake(e)
		if b == nil || b.sameSummary(old) {
			continue
		}
		takeover := old != nil && old.Summary.BootID != b.Summary.BootID
		if takeover {
			v.metrics.takeovers.Inc()
			if old.record.Boot.Reason == "" {
				v.announce(old.supersededBy(b.Summary.BootID), true, now)
			}
		}
		v.announce(b, takeover || old == nil || old.Summary.State != b.Summary.State, now)
	}
	clear(v.dirty)
	v.dirty = v.dirty[:0]
}

// retire drops the cached lookups of old, unless next still has the same workers.
func (v *view) retire(old, next *Boot) {
	if old != nil && old.shelf != nil && (next == nil || next.shelf != old.shelf) {
		v.cache.drop(old.shelf)
	}
}

func (v *view) announce(b *Boot, newState bool, now time.Time) {
	v.feed.send(b, newState, now)
	if s := &b.Summary; newState {
		event := v.opts.Log.Info().Str("namespace", s.Namespace).Str("engine", s.Name).Str("boot_id", s.BootID)
		if s.State == engine.Down || s.Reason == engine.ReasonEndpointTaken {
			event = event.Str("reason", s.Reason)
		}
		v.note(event, "engine is "+string(s.State))
	}
}

func (v *view) advance() {
	close(v.advanced)
	v.advanced = make(chan struct{})
}

// await calls ready under the read lock, after each advance, until it holds.
func (v *view) await(ctx context.Context, ready func() bool) error {
	for {
		v.mu.RLock()
		done, advanced := ready(), v.advanced
		v.mu.RUnlock()
		if done {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return fmt.Errorf("waiting for etcd's events: %w", ctx.Err())
		}
	}
}

// reach waits until m has a revision, or returns false once m has been replaced.
func (v *view) reach(ctx context.Context, m *mirror, revision int64) (reached bool, err error) {
	err = v.await(ctx, func() bool {
		reached = m.revision >= revision && m.following.Err() == nil
		return reached || v.mirror != m
	})
	return reached, err
}
