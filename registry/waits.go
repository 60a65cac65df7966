package registry

import (
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

// topic is what a lookup waits on: a name, or an engine id.
type topic struct {
	ref
	engineID string
}

// waits wakes each waiting lookup for changes to its own topic only. It has its
// own lock, so that a reader can join under the view's read lock and miss nothing.
type waits struct {
	mu     *sync.Mutex
	topics map[topic]*gathering
	counts map[string]int // by namespace
}

type gathering struct {
	topic
	changed chan struct{}
	size    int
}

func newWaits() waits {
	return waits{mu: new(sync.Mutex), topics: map[topic]*gathering{}, counts: map[string]int{}}
}

func (w waits) join(t topic, limit int) (*gathering, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.counts[t.namespace] >= limit {
		return nil, engine.Errorf(engine.CodeRateLimited, "namespace %s has its limit of %d waiting lookups on this replica (--max-waits): try again", t.namespace, limit)
	}
	g := w.topics[t]
	if g == nil {
		g = &gathering{topic: t, changed: make(chan struct{})}
		w.topics[t] = g
	}
	g.size++
	w.counts[t.namespace]++
	return g, nil
}

func (w waits) leave(g *gathering) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if g.size--; g.size == 0 && w.topics[g.topic] == g {
		delete(w.topics, g.topic)
	}
	if w.counts[g.namespace]--; w.counts[g.namespace] == 0 {
		delete(w.counts, g.namespace)
	}
}

func (w waits) size() (n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, count := range w.counts {
		n += count
	}
	return n
}

func (w waits) wake(e *entry) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.counts[e.namespace] == 0 {
		return
	}
	w.release(topic{ref: e.ref})
	for _, id := range e.ids {
		w.release(topic{ref{namespace: e.namespace}, id})
	}
}

func (w waits) wakeAll() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for t := range w.topics {
		w.release(t)
	}
}

func (w waits) release(t topic) {
	if g := w.topics[t]; g != nil {
		close(g.changed)
		delete(w.topics, t)
	}
}
