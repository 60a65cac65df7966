package registry

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// changeBuffer is how far the fan-out may fall behind before the view waits for it.
const changeBuffer = 1024

// watchers fans the view's changes out, in a loop of its own, so that no number
// of watchers holds up a renewal or a lookup.
type watchers struct {
	snapshot func(namespace string) view.Snapshot
	// limit is per namespace, and backlog per watcher.
	limit   int
	backlog int64
	changes chan *view.Change

	mu          sync.Mutex
	byNamespace map[string]map[*Watcher]struct{}
}

func newWatchers(snapshot func(string) view.Snapshot, limit int, backlog int64) *watchers {
	return &watchers{
		snapshot: snapshot, limit: limit, backlog: backlog,
		changes: make(chan *view.Change, changeBuffer), byNamespace: map[string]map[*Watcher]struct{}{},
	}
}

// add lists the watcher before it takes its snapshot, so that no change falls between the two.
func (ws *watchers) add(namespace string, f Filter, cutOff func()) (*Watcher, error) {
	w := &Watcher{watchers: ws, namespace: namespace, filter: f, ready: make(chan struct{}, 1), onCutOff: cutOff}
	ws.mu.Lock()
	if len(ws.byNamespace[namespace]) >= ws.limit {
		ws.mu.Unlock()
		return nil, engine.OverLimit(engine.CodeRateLimited, "namespace %s has its limit of %d watches on this replica (--max-watches): try another replica", namespace, ws.limit)
	}
	if ws.byNamespace[namespace] == nil {
		ws.byNamespace[namespace] = map[*Watcher]struct{}{}
	}
	ws.byNamespace[namespace][w] = struct{}{}
	// The fan-out waits at the watcher's lock until the snapshot is in place.
	w.mu.Lock()
	defer w.mu.Unlock()
	ws.mu.Unlock()
	w.restart(ws.snapshot(namespace))
	return w, nil
}

func (ws *watchers) remove(w *Watcher) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	delete(ws.byNamespace[w.namespace], w)
	if len(ws.byNamespace[w.namespace]) == 0 {
		delete(ws.byNamespace, w.namespace)
	}
}

func (ws *watchers) size() (n int) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, group := range ws.byNamespace {
		n += len(group)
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
		for namespace, group := range ws.byNamespace {
			snapshot := ws.snapshot(namespace)
			for w := range group {
				w.mu.Lock()
				if w.seq < c.Seq { // Or else it has just joined, with a snapshot of the new listing.
					w.restart(snapshot)
				}
				w.mu.Unlock()
			}
		}
		return
	}
	// Each watcher gets its share at once, so that a takeover's two events go out in one write.
	shares := map[string][]*Event{}
	for _, e := range c.Events {
		event := newEvent(e, c.At)
		var namespaces []string
		if e.Boot != nil {
			namespaces = []string{e.Boot.Summary.Namespace}
		} else {
			namespaces = slices.Collect(maps.Keys(ws.byNamespace))
		}
		for _, namespace := range namespaces {
			shares[namespace] = append(shares[namespace], event)
		}
	}
	for namespace, events := range shares {
		for w := range ws.byNamespace[namespace] {
			w.deliver(c.Seq, events)
		}
	}
}
