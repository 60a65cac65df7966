package registry

import (
	"context"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// changeBuffer is how far the fan-out may fall behind before the view waits for it.
const changeBuffer = 1024

// watchers fans the view's changes out, in a loop of its own, so that no number
// of watchers holds up a renewal.
type watchers struct {
	// snapshot reads the named engines, or with nil all.
	snapshot func(namespace string, names []string) view.Snapshot
	// limit is per namespace, and backlog per watcher.
	limit   int
	backlog int64
	changes chan *view.Change

	mu          sync.Mutex
	byNamespace map[string]*audience
}

// audience is one namespace's watchers.
type audience struct {
	all watcherSet
	// broad may want any engine. The others are found by the names that they follow.
	broad  watcherSet
	byName map[string]watcherSet
	byID   map[string]*Watcher
}

type watcherSet map[*Watcher]struct{}

func newWatchers(snapshot func(string, []string) view.Snapshot, limit int, backlog int64) *watchers {
	return &watchers{snapshot: snapshot, limit: limit, backlog: backlog, changes: make(chan *view.Change, changeBuffer), byNamespace: map[string]*audience{}}
}

// add lists the watcher before it takes its snapshot, so that no change falls between the two.
func (ws *watchers) add(w *Watcher) error {
	ws.mu.Lock()
	a := ws.byNamespace[w.namespace]
	if a == nil {
		a = &audience{all: watcherSet{}, broad: watcherSet{}, byName: map[string]watcherSet{}, byID: map[string]*Watcher{}}
		ws.byNamespace[w.namespace] = a
	}
	if len(a.all) >= ws.limit {
		ws.mu.Unlock()
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitWatches, "namespace %s has its limit of %d watches on this replica: try another replica, or raise the limit", w.namespace, ws.limit)
	}
	a.all[w] = struct{}{}
	names := w.choice.snapshotNames()
	if names == nil {
		a.broad[w] = struct{}{}
	}
	for _, name := range names {
		a.index(w, name)
	}
	if w.choice != nil && w.choice.ID != "" {
		a.byID[w.choice.ID] = w
	}
	// The fan-out waits at the watcher's lock until the snapshot is in place.
	w.mu.Lock()
	defer w.mu.Unlock()
	ws.mu.Unlock()
	w.restart(ws.snapshot(w.namespace, names))
	return nil
}

func (a *audience) index(w *Watcher, name string) {
	if a.byName[name] == nil {
		a.byName[name] = watcherSet{}
	}
	a.byName[name][w] = struct{}{}
}

// follow adds names to the watcher with the given id, and reports whether it has them all now.
func (ws *watchers) follow(namespace, id string, names []string) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	a := ws.byNamespace[namespace]
	if a == nil || a.byID[id] == nil {
		return false
	}
	w := a.byID[id]
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, name := range names {
		if _, named := w.choice.named[name]; named {
			continue
		}
		if len(w.choice.named) >= engine.MaxChosen || w.memory.Add(chosenBytes) != nil {
			return false
		}
		if _, broad := a.broad[w]; !broad {
			a.index(w, name)
		}
		w.catchUp(name, ws.snapshot(namespace, []string{name}))
	}
	return !w.cutOff
}

func (ws *watchers) remove(w *Watcher) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	a := ws.byNamespace[w.namespace]
	delete(a.all, w)
	delete(a.broad, w)
	for _, name := range w.choice.snapshotNames() {
		delete(a.byName[name], w)
		if len(a.byName[name]) == 0 {
			delete(a.byName, name)
		}
	}
	if w.choice != nil && a.byID[w.choice.ID] == w {
		delete(a.byID, w.choice.ID)
	}
	if len(a.all) == 0 {
		delete(ws.byNamespace, w.namespace)
	}
}

func (ws *watchers) size() (n int) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, a := range ws.byNamespace {
		n += len(a.all)
	}
	return n
}

// enqueue hands a change to run.
func (ws *watchers) enqueue(ctx context.Context, c *view.Change) {
	if c.Relisted || len(c.Events) > 0 {
		select {
		case ws.changes <- c:
		case <-ctx.Done():
		}
	}
}

func (ws *watchers) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case c := <-ws.changes:
			ws.dispatch(c)
		}
	}
}

func (ws *watchers) dispatch(c *view.Change) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if c.Relisted {
		for namespace, a := range ws.byNamespace {
			ws.restartAll(namespace, a, c.Seq)
		}
		return
	}
	// Each watcher gets its share at once, so that a takeover's two events go out in one write.
	shares := map[*audience][]*Event{}
	for _, e := range c.Events {
		if e.Boot == nil {
			event := newEvent(e, c.At)
			for _, a := range ws.byNamespace {
				shares[a] = append(shares[a], event)
			}
		} else if a := ws.byNamespace[e.Boot.Summary.Namespace]; a != nil {
			shares[a] = append(shares[a], newEvent(e, c.At))
		}
	}
	for a, events := range shares {
		for w := range a.broad {
			w.deliver(c.Seq, events)
		}
		for w, own := range a.narrowShares(events) {
			w.deliver(c.Seq, own)
		}
	}
}

// narrowShares gives the watchers that are not broad their events, at a cost that follows their number.
func (a *audience) narrowShares(events []*Event) map[*Watcher][]*Event {
	shares := map[*Watcher][]*Event{}
	for _, event := range events {
		concerned := a.all
		if event.boot != nil {
			concerned = a.byName[event.boot.Summary.Name]
		}
		for w := range concerned {
			if _, broad := a.broad[w]; !broad {
				shares[w] = append(shares[w], event)
			}
		}
	}
	return shares
}

func (ws *watchers) restartAll(namespace string, a *audience, seq uint64) {
	whole := sync.OnceValue(func() view.Snapshot { return ws.snapshot(namespace, nil) })
	for w := range a.all {
		w.mu.Lock()
		switch names := w.choice.snapshotNames(); {
		case w.seq >= seq: // It has just joined, with a snapshot of the new listing.
		case names == nil:
			w.restart(whole())
		default:
			w.restart(ws.snapshot(namespace, names))
		}
		w.mu.Unlock()
	}
}
