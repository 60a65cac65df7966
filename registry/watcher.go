package registry

import (
	"strconv"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	// recentlyDown is how long a snapshot still lists a down engine.
	recentlyDown = 10 * time.Minute
	// Each step of an engine that is filling up lists all its missing ranks, so
	// n steps would take n² bytes. While more than manyMissing are missing, a
	// step waits for stepDelay, and the next one replaces it.
	manyMissing = 16
	stepDelay   = 100 * time.Millisecond
	// stepBytes is about what a queued step holds for each worker that is present.
	stepBytes = 32
)

// Event is one message of a watch. It is shared by all watchers.
type Event struct {
	// Name is engine.EventSnapshot, EventEngine, EventDown or EventBookmark.
	Name string
	// Data returns JSON, except in a snapshot, where it is nil.
	Data func() []byte
	// Engines are a snapshot's, by name.
	Engines []Engine
	// Settled is a snapshot's or a bookmark's.
	Settled bool
	// At is when the replica learned it.
	At time.Time

	boot *view.Boot
	// size is what the event counts in a watcher's backlog.
	size int64
	// withdrawal is for a watcher whose filter took the boot's provisional spec, and does not take this one.
	withdrawal *Event
	// all is a snapshot before Take has filtered and sorted it.
	all []*view.Boot
	// delayed events wait for stepDelay.
	delayed bool
}

func newEvent(e view.Event, at time.Time) *Event {
	if e.Boot == nil {
		data := []byte(`{"settled":` + strconv.FormatBool(e.Settled) + `}`)
		return &Event{Name: engine.EventBookmark, Data: func() []byte { return data }, Settled: e.Settled, At: at, size: int64(len(data))}
	}
	s := &e.Boot.Summary
	event := &Event{
		// Most steps of a wide engine are replaced in the queue, and never encoded whole.
		Name: engine.EventEngine, Data: sync.OnceValue(e.Boot.JSON), At: at,
		boot: e.Boot, delayed: !e.NewState && len(s.Missing) > manyMissing,
	}
	if event.delayed {
		event.size = view.RecordBytes(0) + int64(len(e.Boot.Workers))*stepBytes
	} else {
		event.size = int64(len(e.Boot.KeptJSON()))
	}
	if s.State == engine.Down {
		event.Name = engine.EventDown
	}
	if e.Provisional != nil {
		event.withdrawal = newEvent(view.Event{Boot: e.Provisional.Withdrawn(), NewState: true}, at)
	}
	return event
}

// LeanData is Data with the lean form of an engine.
func (e *Event) LeanData() []byte {
	if e.boot == nil {
		return e.Data()
	}
	return e.boot.LeanJSON()
}

// replaces reports whether both events only count the ranks of one incomplete boot.
func (e *Event) replaces(queued *Event) bool {
	if e.boot == nil || queued.boot == nil {
		return false
	}
	a, b := &e.boot.Summary, &queued.boot.Summary
	return a.State == engine.Incomplete && b.State == engine.Incomplete && a.BootID == b.BootID && a.Name == b.Name
}

// Watcher is one stream of events, which starts with a snapshot.
type Watcher struct {
	watchers  *watchers
	namespace string
	filter    Filter
	ready     chan struct{}
	onCutOff  func()

	mu sync.Mutex
	// choice is nil for a watcher of all that fits the filter.
	choice *choice
	memory Claim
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
	// Choice, if set, must have been through its Normalize. The Filter then applies only to its Others.
	Choice      *engine.Choice
	Consistency Consistency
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
	w.memory = r.memory.Claim(namespace)
	if o.Choice != nil {
		err = w.memory.AddEstimate(int64(len(o.Choice.Engines)+o.Choice.Others) * chosenBytes)
	}
	if err == nil {
		err = r.watchers.add(w)
	}
	if err != nil {
		w.memory.Release()
		return nil, freshness, err
	}
	return w, freshness, nil
}

// Follow adds engines to the watcher whose Choice has the given ID. It gets their present state as
// events, and then their changes. Follow reports whether this replica has that watcher, and had room in it.
func (r *Registry) Follow(namespace, id string, names ...string) bool {
	return r.watchers.follow(namespace, id, names)
}

func newWatcher(ws *watchers, namespace string, o WatchOptions) *Watcher {
	w := &Watcher{watchers: ws, namespace: namespace, filter: o.Filter, ready: make(chan struct{}, 1), onCutOff: o.CutOff}
	if o.Choice != nil {
		w.choice = newChoice(*o.Choice, &w.filter)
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
	if len(events) > 0 && events[0].Name == engine.EventSnapshot {
		snapshot, now := events[0], store.Now()
		snapshot.Engines = selectByName(snapshot.all, func(b *view.Boot) bool {
			return (w.choice != nil || w.filter.fitsSpec(&b.Summary.Spec)) && (b.Summary.State != engine.Down || now.Sub(b.DownAt) <= recentlyDown)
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
	w.memory.Release()
}

// restart replaces the queue with a snapshot. It needs the lock.
func (w *Watcher) restart(s view.Snapshot) {
	if s.Seq < w.seq {
		return
	}
	if w.choice != nil {
		s.Boots = w.choice.pick(s.Boots)
	}
	w.seq, w.queue, w.backlog = s.Seq, nil, 0
	w.push(&Event{Name: engine.EventSnapshot, Settled: s.Settled, At: time.Now(), all: s.Boots})
}

// catchUp names an engine, and queues its state in a snapshot of it. That can be
// ahead of the fan-out, whose older news of the engine is then left out. It needs the lock.
func (w *Watcher) catchUp(name string, s view.Snapshot) {
	if _, followed := w.choice.live[name]; followed {
		w.choice.named[name] = 0
		return
	}
	w.choice.named[name] = s.Seq
	if w.settled && !s.Settled {
		w.push(newEvent(view.Event{Settled: false}, time.Now()))
	}
	for _, b := range s.Boots {
		if w.choice.Others > 0 {
			w.choice.follows(&b.Summary)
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
		} else if w.choice == nil && event.withdrawal != nil && w.wants(event.withdrawal, seq) {
			w.push(event.withdrawal)
		}
	}
}

func (w *Watcher) wants(event *Event, seq uint64) bool {
	switch {
	case event.boot == nil:
		return true
	case w.choice != nil:
		return w.choice.wants(&event.boot.Summary, seq)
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
