package registry

import (
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// recentlyDown is how long a snapshot still lists a down engine.
const recentlyDown = 10 * time.Minute

// Watcher is one stream of events, which starts with a snapshot.
type Watcher struct {
	watchers  *watchers
	namespace string
	filter    Filter
	ready     chan struct{}
	onCutOff  func()

	mu sync.Mutex
	// subscription is nil for a watcher of all that fits the filter.
	subscription *subscription
	ticket       admission.Ticket
	// seq is the last change that the latest snapshot includes.
	seq uint64
	// settled is what the stream has last said.
	settled bool
	queue   []*Event
	backlog int64
	cutOff  bool
}

// WatchOptions say what a watcher follows.
type WatchOptions struct {
	// Filter counts only with its Role, Model, Revision and Labels.
	Filter Filter
	// Subscription, if set, must have been through its Normalize. The Filter then applies only to its MaxPeers.
	Subscription *engine.Subscription
	Consistency  Consistency
	// CutOff, which must not block, is called if the watcher falls too far behind. It then gets no more events.
	CutOff func()
}

// Watch starts a watcher, which must be closed.
func (r *Registry) Watch(namespace string, o WatchOptions) (*Watcher, Freshness, error) {
	freshness, err := r.reader.read(o.Consistency, func(*view.EtcdState) error { return nil })
	if err != nil {
		return nil, freshness, err
	}
	w := newWatcher(r.watchers, namespace, o)
	w.ticket = r.capacity.Ticket(namespace)
	if o.Subscription != nil {
		err = w.ticket.Grow((len(o.Subscription.Engines) + o.Subscription.MaxPeers) * subscribedBytes)
	}
	if err == nil {
		err = r.watchers.add(w)
	}
	if err != nil {
		w.ticket.Done()
		return nil, freshness, err
	}
	return w, freshness, nil
}

// Subscribe adds engines to the subscription with the given ID. Its watcher gets the present state of
// those that are known as events, and then their changes. ok is false unless this replica has the
// subscription, and it had room.
func (r *Registry) Subscribe(namespace, id string, names ...string) (known []string, ok bool) {
	return r.watchers.subscribe(namespace, id, names)
}

func newWatcher(ws *watchers, namespace string, o WatchOptions) *Watcher {
	w := &Watcher{watchers: ws, namespace: namespace, filter: o.Filter, ready: make(chan struct{}, 1), onCutOff: o.CutOff}
	if o.Subscription != nil {
		w.subscription = newSubscription(*o.Subscription, &w.filter)
	}
	return w
}

// Ready receives when Take has something to return.
func (w *Watcher) Ready() <-chan struct{} { return w.ready }

// Take returns the queued events.
func (w *Watcher) Take() []*Event {
	w.mu.Lock()
	events := w.queue
	w.queue, w.backlog = nil, 0
	w.mu.Unlock()
	if len(events) > 0 && events[0].Kind == engine.EventSnapshot {
		snapshot, now := events[0], store.Now()
		snapshot.Engines = selectByName(snapshot.all, func(b *view.Boot) bool {
			return (w.subscription != nil || w.filter.fitsSpec(&b.Summary.Spec)) &&
				(b.Summary.State != engine.Down || now.Sub(b.DownAt) <= recentlyDown)
		})
	}
	return events
}

// Bookmark queues a bookmark, which repeats whether the registry is settled.
func (w *Watcher) Bookmark() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.push(newEvent(view.Event{Settled: w.settled}, time.Now()))
}

// Close ends the watcher.
func (w *Watcher) Close() {
	w.watchers.remove(w)
	w.ticket.Done()
}

// restart replaces the queue with a snapshot. It needs the lock.
func (w *Watcher) restart(s view.Snapshot) {
	if s.Seq < w.seq {
		return
	}
	if w.subscription != nil {
		s.Boots = w.subscription.pick(s.Boots)
	}
	w.seq, w.queue, w.backlog = s.Seq, nil, 0
	w.push(&Event{Kind: engine.EventSnapshot, Settled: s.Settled, At: time.Now(), all: s.Boots})
}

// catchUp names an engine, and queues its state in a snapshot of it. That can be
// ahead of the fan-out, whose older news of the engine is then left out. It needs the lock.
func (w *Watcher) catchUp(name string, s view.Snapshot) {
	if _, followed := w.subscription.live[name]; followed {
		w.subscription.named[name] = 0
		return
	}
	w.subscription.named[name] = s.Seq
	if w.settled && !s.Settled {
		w.push(newEvent(view.Event{Settled: false}, time.Now()))
	}
	for _, b := range s.Boots {
		if w.subscription.MaxPeers > 0 {
			w.subscription.follows(&b.Summary)
		}
		w.push(newEvent(view.Event{Boot: b, NewState: true}, time.Now()))
	}
}

// deliver queues the events of one change, unless the snapshot includes it.
func (w *Watcher) deliver(seq uint64, events []*Event) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if seq <= w.seq {
		return
	}
	for _, event := range events {
		if w.wants(event, seq) {
			w.push(event)
		} else if w.subscription == nil && event.withdrawal != nil && w.wants(event.withdrawal, seq) {
			w.push(event.withdrawal)
		}
	}
}

func (w *Watcher) wants(event *Event, seq uint64) bool {
	switch {
	case event.boot == nil:
		return true
	case w.subscription != nil:
		return w.subscription.wants(&event.boot.Summary, seq)
	default:
		return w.filter.fitsSpec(&event.boot.Summary.Spec)
	}
}

// push never waits for the watcher. It needs the lock.
func (w *Watcher) push(event *Event) {
	if w.cutOff {
		return
	}
	if event.boot == nil {
		w.settled = event.Settled
	}
	idle := len(w.queue) == 0
	if last := len(w.queue) - 1; !idle && event.replaces(w.queue[last]) {
		w.backlog -= w.queue[last].size
		w.queue = w.queue[:last]
	}
	if w.backlog > w.watchers.backlog {
		w.queue, w.cutOff = nil, true
		w.onCutOff()
		return
	}
	w.queue, w.backlog = append(w.queue, event), w.backlog+event.size
	if !event.delayed {
		signal(w.ready)
	} else if idle {
		time.AfterFunc(stepDelay, func() { signal(w.ready) })
	}
}
