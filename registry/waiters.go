package registry

import (
	"sync"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// topic is what a lookup waits on: a name or an engine id, in a namespace.
type topic struct{ namespace, name, engineID string }

// waiters wakes each waiting lookup for changes to its own topic only. It has its
// own lock, so that a reader can join under the view's read lock and miss nothing.
type waiters struct {
	limit int // per namespace

	mu     sync.Mutex
	groups map[topic]*waitGroup
	counts map[string]int // by namespace
}

// waitGroup is the lookups that wait on one topic.
type waitGroup struct {
	topic
	changed chan struct{}
	size    int
}

func newWaiters(limit int) *waiters {
	return &waiters{limit: limit, groups: map[topic]*waitGroup{}, counts: map[string]int{}}
}

func (w *waiters) join(t topic) (*waitGroup, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.counts[t.namespace] >= w.limit {
		return nil, engine.OverLimit(engine.CodeRateLimited, engine.LimitWaits,
			"namespace %s has its limit of %d waiting lookups on this replica: try again, or raise the limit", t.namespace, w.limit)
	}
	g := w.groups[t]
	if g == nil {
		g = &waitGroup{topic: t, changed: make(chan struct{})}
		w.groups[t] = g
	}
	g.size++
	w.counts[t.namespace]++
	return g, nil
}

func (w *waiters) leave(g *waitGroup) {
	w.mu.Lock()
	defer w.mu.Unlock()
	g.size--
	if g.size == 0 && w.groups[g.topic] == g {
		delete(w.groups, g.topic)
	}
	w.counts[g.namespace]--
	if w.counts[g.namespace] == 0 {
		delete(w.counts, g.namespace)
	}
}

func (w *waiters) size() (n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, count := range w.counts {
		n += count
	}
	return n
}

func (w *waiters) onChange(c *view.Change) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.Relisted {
		for t := range w.groups {
			w.wake(t)
		}
	}
	for _, b := range c.Touched {
		if s := &b.Summary; w.counts[s.Namespace] > 0 {
			w.wake(topic{namespace: s.Namespace, name: s.Name})
			for _, id := range b.KnownEngineIDs {
				w.wake(topic{namespace: s.Namespace, engineID: id})
			}
		}
	}
}

func (w *waiters) wake(t topic) {
	if g := w.groups[t]; g != nil {
		close(g.changed)
		delete(w.groups, t)
	}
}
