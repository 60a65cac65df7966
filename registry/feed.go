package registry

import (
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// recentlyDown is how long a snapshot still lists a down engine.
	recentlyDown = 10 * time.Minute
	// Each step of an engine that is filling up lists all its missing ranks, so
	// n steps would take n² bytes. While more than manyMissing are missing, a
	// step waits for stepDelay, and the next one replaces it.
	manyMissing = 16
	stepDelay   = 100 * time.Millisecond
)

// Event is one message of a watch. It is shared by all watchers.
type Event struct {
	Name string
	// Data is JSON, except in a snapshot.
	Data []byte
	// Engines and Settled are a snapshot's.
	Engines []*Boot
	Settled bool
	// At is when the replica learned it.
	At time.Time

	boot      *Boot
	unhurried bool
}

// feed holds the watchers by namespace. The view's lock guards it.
type feed map[string]map[*Watcher]struct{}

// Watcher is one stream of events, which starts with a snapshot.
type Watcher struct {
	view      *view
	namespace string
	filter    Filter
	ready     chan struct{}
	onCutOff  func()

	mu      sync.Mutex
	queue   []*Event
	backlog int64
	cutOff  bool
}

// Watch starts a watcher, which must be closed. It uses only the filter's Role,
// Model and Labels. If the watcher falls too far behind it gets no more events,
// and cutOff, which must not block, is called.
func (r *Registry) Watch(namespace string, f Filter, c Consistency, cutOff func()) (*Watcher, Trust, error) {
	failed := r.refresh(c)
	v := r.view
	v.mu.Lock()
	defer v.unlock()
	if v.revision == 0 {
		return nil, Trust{}, errStarting()
	}
	if len(v.feed[namespace]) >= r.opts.Watches {
		return nil, v.trust(failed), engine.Errorf(engine.CodeRateLimited, "namespace %s has its limit of %d watches on this replica (--max-watches): try another replica", namespace, r.opts.Watches)
	}
	w := &Watcher{view: v, namespace: namespace, filter: f, ready: make(chan struct{}, 1), onCutOff: cutOff}
	if v.feed[namespace] == nil {
		v.feed[namespace] = map[*Watcher]struct{}{}
	}
	v.feed[namespace][w] = struct{}{}
	w.push(v.snapshot(namespace))
	return w, v.trust(failed), nil
}

// snapshot is unsorted and unfiltered; each watcher does that outside the lock.
func (v *view) snapshot(namespace string) *Event {
	return &Event{Name: engine.EventSnapshot, Engines: slices.Collect(v.boots(namespace)), Settled: v.settled(), At: time.Now()}
}

func (f feed) resnapshot(v *view) {
	for namespace, watchers := range f {
		event := v.snapshot(namespace)
		for w := range watchers {
			w.push(event)
		}
	}
}

func (f feed) send(b *Boot, newState bool, now time.Time) {
	event := &Event{Name: engine.EventEngine, Data: b.JSON, At: now, boot: b, unhurried: !newState && len(b.Summary.Missing) > manyMissing}
	if b.Summary.State == engine.Down {
		event.Name = engine.EventDown
	}
	for w := range f[b.Summary.Namespace] {
		if w.filter.fitsSpec(&b.Summary.Spec) {
			w.push(event)
		}
	}
}

func (f feed) bookmark(settled bool, now time.Time) {
	event := bookmark(settled, now)
	for _, watchers := range f {
		for w := range watchers {
			w.push(event)
		}
	}
}

func bookmark(settled bool, now time.Time) *Event {
	return &Event{Name: engine.EventBookmark, Data: []byte(`{"settled":` + strconv.FormatBool(settled) + `}`), At: now}
}

func (f feed) size() (n int) {
	for _, watchers := range f {
		n += len(watchers)
	}
	return n
}

// push never waits for the watcher.
func (w *Watcher) push(event *Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cutOff {
		return
	}
	idle := len(w.queue) == 0
	if last := len(w.queue) - 1; event.Name == engine.EventSnapshot {
		w.queue, w.backlog = nil, 0
	} else if last >= 0 && event.outdates(w.queue[last]) {
		w.backlog -= int64(len(w.queue[last].Data))
		w.queue = w.queue[:last]
	}
	if w.backlog > w.view.opts.WatchBufferBytes {
		w.queue, w.cutOff = nil, true
		w.onCutOff()
		return
	}
	w.queue, w.backlog = append(w.queue, event), w.backlog+int64(len(event.Data))
	if !event.unhurried {
		w.signal()
	} else if idle {
		time.AfterFunc(stepDelay, w.signal)
	}
}

func (w *Watcher) signal() {
	select {
	case w.ready <- struct{}{}:
	default:
	}
}

// outdates reports whether both events only count the ranks of one incomplete boot.
func (e *Event) outdates(queued *Event) bool {
	if e.boot == nil || queued.boot == nil {
		return false
	}
	a, b := &e.boot.Summary, &queued.boot.Summary
	return a.State == engine.Incomplete && b.State == engine.Incomplete && a.BootID == b.BootID && a.Name == b.Name
}

// Ready receives when Take has something to return.
func (w *Watcher) Ready() <-chan struct{} { return w.ready }

// Take returns the queued events.
func (w *Watcher) Take() []*Event {
	// The view's lock waits for the end of a change, so that a takeover's two events share a write.
	w.view.mu.RLock()
	w.mu.Lock()
	events := w.queue
	w.queue, w.backlog = nil, 0
	w.mu.Unlock()
	w.view.mu.RUnlock()
	if len(events) > 0 && events[0].Name == engine.EventSnapshot {
		own := *events[0]
		own.Engines = slices.DeleteFunc(slices.Clone(own.Engines), func(b *Boot) bool {
			return !w.filter.fitsSpec(&b.Summary.Spec) || b.Summary.State == engine.Down && own.At.Sub(b.downAt) > recentlyDown
		})
		sortByName(own.Engines)
		events[0] = &own
	}
	return events
}

// Bookmark queues a bookmark, in order with the other events.
func (w *Watcher) Bookmark() {
	w.view.mu.RLock()
	defer w.view.mu.RUnlock()
	w.push(bookmark(w.view.settled(), time.Now()))
}

// Close ends the watcher.
func (w *Watcher) Close() {
	v := w.view
	v.mu.Lock()
	defer v.unlock()
	if delete(v.feed[w.namespace], w); len(v.feed[w.namespace]) == 0 {
		delete(v.feed, w.namespace)
	}
}
