package registry

import (
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	// Each event of an incomplete engine lists all its missing ranks, so n registrations would take n² bytes.
	// While more than manyMissing are missing, an event is debounced for stepDelay, and the next replaces it.
	manyMissing = 16
	stepDelay   = 100 * time.Millisecond
	// stepBytes is about what a debounced event holds for each worker that is present.
	stepBytes = 32
	// bookmarkBytes is what a bookmark counts in a watcher's backlog.
	bookmarkBytes = 16
)

// Event is one message of a watch. It is shared by all watchers.
type Event struct {
	// Kind is engine.EventSnapshot, EventEngine, EventDown or EventBookmark.
	Kind string
	// Engines are a snapshot's, by name.
	Engines []Engine
	// Settled is a snapshot's or a bookmark's.
	Settled bool
	// At is when the replica learned of the change.
	At time.Time

	boot *view.Boot
	// full memoizes the Full projection, which the boot itself may not.
	full func() []byte
	// size is what the event counts in a watcher's backlog.
	size int64
	// withdrawal is for a watcher whose filter matched the boot's provisional spec, and does not match the new spec.
	withdrawal *Event
	// all is a snapshot before Take has filtered and sorted it.
	all []*view.Boot
	// delayed events wait for stepDelay.
	delayed bool
}

func newEvent(e view.Event, at time.Time) *Event {
	if e.Boot == nil {
		return &Event{Kind: engine.EventBookmark, Settled: e.Settled, At: at, size: bookmarkBytes}
	}
	s := &e.Boot.Summary
	event := &Event{
		Kind: engine.EventEngine, At: at, boot: e.Boot, delayed: !e.NewState && len(s.Missing) > manyMissing,
		// Lazy, as most debounced events are replaced in the queue.
		full: sync.OnceValue(func() []byte { return e.Boot.Encode(Full) }),
	}
	if event.delayed {
		event.size = view.RecordBytes(0) + int64(len(e.Boot.Workers))*stepBytes
	} else {
		event.size = int64(len(e.Boot.Encode(view.Capped)))
	}
	if s.State == engine.Down {
		event.Kind = engine.EventDown
	}
	if e.Provisional != nil {
		event.withdrawal = newEvent(view.Event{Boot: e.Provisional.Withdrawn(), NewState: true}, at)
	}
	return event
}

// Encode returns the summary of an EventEngine or an EventDown as JSON. It is encoded once for all watchers.
func (e *Event) Encode(p Projection) []byte {
	if p == Full {
		return e.full()
	}
	return e.boot.Encode(p)
}

// replaces reports whether both events only count the ranks of one incomplete boot.
func (e *Event) replaces(queued *Event) bool {
	if e.boot == nil || queued.boot == nil {
		return false
	}
	a, b := &e.boot.Summary, &queued.boot.Summary
	return a.State == engine.Incomplete && b.State == engine.Incomplete && a.BootID == b.BootID && a.Name == b.Name
}
