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
	byNamespace map[string]*namespaceWatchers
}

// namespaceWatchers is one namespace's watchers.
type namespaceWatchers struct {
	all watcherSet
	// wildcard watchers may want any engine. The rest are indexed in byName.
	wildcard watcherSet
	byName   map[string]watcherSet
	byID     map[string]*Watcher
}

type watcherSet map[*Watcher]struct{}

func newWatchers(snapshot func(string, []string) view.Snapshot, limit int, backlog int64) *watchers {
	return &watchers{
		snapshot: snapshot, limit: limit, backlog: backlog, changes: make(chan *view.Change, changeBuffer),
		byNamespace: map[string]*namespaceWatchers{},
	}
}

// add lists the watcher before it takes its snapshot, so that no change falls between the two.
func (ws *watchers) add(w *Watcher) error {
	ws.mu.Lock()
	nw := ws.byNamespace[w.namespace]
	if nw == nil {
		nw = &namespaceWatchers{all: watcherSet{}, wildcard: watcherSet{}, byName: map[string]watcherSet{}, byID: map[string]*Watcher{}}
		ws.byNamespace[w.namespace] = nw
	}
	if len(nw.all) >= ws.limit {
		ws.mu.Unlock()
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitWatches,
			"namespace %s has its limit of %d watches on this replica: try another replica, or raise the limit", w.namespace, ws.limit)
	}
	nw.all[w] = struct{}{}
	names := w.subscription.snapshotNames()
	if names == nil {
		nw.wildcard[w] = struct{}{}
	}
	for _, name := range names {
		nw.index(w, name)
	}
	if w.subscription != nil && w.subscription.ID != "" {
		nw.byID[w.subscription.ID] = w
	}
	// The fan-out waits at the watcher's lock until the snapshot is in place.
	w.mu.Lock()
	defer w.mu.Unlock()
	ws.mu.Unlock()
	w.restart(ws.snapshot(w.namespace, names))
	return nil
}

func (nw *namespaceWatchers) index(w *Watcher, name string) {
	if nw.byName[name] == nil {
		nw.byName[name] = watcherSet{}
	}
	nw.byName[name][w] = struct{}{}
}

// subscribe adds names to the watcher with the given id, and reports whether it has them all now.
func (ws *watchers) subscribe(namespace, id string, names []string) (known []string, ok bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	nw := ws.byNamespace[namespace]
	if nw == nil || nw.byID[id] == nil {
		return nil, false
	}
	w := nw.byID[id]
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, name := range names {
		if _, named := w.subscription.named[name]; named {
			continue
		}
		if len(w.subscription.named) >= engine.MaxSubscribed || w.ticket.Grow(subscribedBytes) != nil {
			return nil, false
		}
		if _, wildcard := nw.wildcard[w]; !wildcard {
			nw.index(w, name)
		}
		present := ws.snapshot(namespace, []string{name})
		w.catchUp(name, present)
		if len(present.Boots) > 0 {
			known = append(known, name)
		}
	}
	return known, !w.cutOff
}

func (ws *watchers) remove(w *Watcher) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	nw := ws.byNamespace[w.namespace]
	delete(nw.all, w)
	delete(nw.wildcard, w)
	for _, name := range w.subscription.snapshotNames() {
		delete(nw.byName[name], w)
		if len(nw.byName[name]) == 0 {
			delete(nw.byName, name)
		}
	}
	if w.subscription != nil && nw.byID[w.subscription.ID] == w {
		delete(nw.byID, w.subscription.ID)
	}
	if len(nw.all) == 0 {
		delete(ws.byNamespace, w.namespace)
	}
}

func (ws *watchers) size() (n int) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, nw := range ws.byNamespace {
		n += len(nw.all)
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
		for namespace, nw := range ws.byNamespace {
			ws.restartAll(namespace, nw, c.Seq)
		}
		return
	}
	// Each watcher gets its share at once, so that a takeover's two events go out in one write.
	shares := map[*namespaceWatchers][]*Event{}
	for _, e := range c.Events {
		if e.Boot == nil {
			event := newEvent(e, c.At)
			for _, nw := range ws.byNamespace {
				shares[nw] = append(shares[nw], event)
			}
		} else if nw := ws.byNamespace[e.Boot.Summary.Namespace]; nw != nil {
			shares[nw] = append(shares[nw], newEvent(e, c.At))
		}
	}
	for nw, events := range shares {
		for w := range nw.wildcard {
			w.deliver(c.Seq, events)
		}
		for w, own := range nw.namedShares(events) {
			w.deliver(c.Seq, own)
		}
	}
}

// namedShares groups events by the non-wildcard watchers that subscribe to them.
func (nw *namespaceWatchers) namedShares(events []*Event) map[*Watcher][]*Event {
	shares := map[*Watcher][]*Event{}
	for _, event := range events {
		concerned := nw.all
		if event.boot != nil {
			concerned = nw.byName[event.boot.Summary.Name]
		}
		for w := range concerned {
			if _, wildcard := nw.wildcard[w]; !wildcard {
				shares[w] = append(shares[w], event)
			}
		}
	}
	return shares
}

func (ws *watchers) restartAll(namespace string, nw *namespaceWatchers, seq uint64) {
	full := sync.OnceValue(func() view.Snapshot { return ws.snapshot(namespace, nil) })
	for w := range nw.all {
		w.mu.Lock()
		switch names := w.subscription.snapshotNames(); {
		case w.seq >= seq: // It has just joined, with a snapshot of the new listing.
		case names == nil:
			w.restart(full())
		default:
			w.restart(ws.snapshot(namespace, names))
		}
		w.mu.Unlock()
	}
}
