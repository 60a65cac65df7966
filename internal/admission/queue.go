package admission

import (
	"container/list"
	"context"
	"sync"
)

// Queue hands out a fixed number of slots. Within a namespace they go in order
// of arrival, and among namespaces to the one that holds the fewest.
type Queue struct {
	slots, perNamespace int

	mu       sync.Mutex
	used     int
	arrivals uint64
	held     tally
	waiting  map[string]*list.List // of *ticket
}

type ticket struct {
	slots   int
	arrival uint64
	served  chan struct{}
}

// NewQueue returns a queue in which one namespace holds at most perNamespace of the slots.
func NewQueue(slots, perNamespace int) *Queue {
	return &Queue{slots: slots, perNamespace: max(perNamespace, 1), held: tally{}, waiting: map[string]*list.List{}}
}

// Enter waits for slots, or for as many as a namespace may hold. Its only error is that of ctx.
func (q *Queue) Enter(ctx context.Context, namespace string, slots int) (leave func(), err error) {
	t := &ticket{slots: min(slots, q.perNamespace), served: make(chan struct{})}
	q.mu.Lock()
	q.arrivals++
	t.arrival = q.arrivals
	if q.waiting[namespace] == nil {
		q.waiting[namespace] = list.New()
	}
	place := q.waiting[namespace].PushBack(t)
	q.serve()
	q.mu.Unlock()
	leave = func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		select {
		case <-t.served:
			q.used -= t.slots
			q.held.add(namespace, int64(-t.slots))
		default:
			q.remove(namespace, place)
		}
		q.serve()
	}
	select {
	case <-t.served:
		return leave, nil
	case <-ctx.Done():
		leave()
		return nil, ctx.Err()
	}
}

// Load returns the slots in use, and the callers that wait.
func (q *Queue) Load() (used, waiting int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, line := range q.waiting {
		waiting += line.Len()
	}
	return q.used, waiting
}

// serve lets nobody pass a large ticket whose turn it is, or it might wait for ever.
func (q *Queue) serve() {
	for {
		namespace, t := q.next()
		if t == nil || q.used+t.slots > q.slots {
			return
		}
		q.remove(namespace, q.waiting[namespace].Front())
		q.used += t.slots
		q.held.add(namespace, int64(t.slots))
		close(t.served)
	}
}

func (q *Queue) next() (namespace string, next *ticket) {
	for name, line := range q.waiting {
		t, held := line.Front().Value.(*ticket), q.held[name]
		if int(held)+t.slots > q.perNamespace {
			continue
		}
		if next == nil || held < q.held[namespace] || held == q.held[namespace] && t.arrival < next.arrival {
			namespace, next = name, t
		}
	}
	return namespace, next
}

func (q *Queue) remove(namespace string, place *list.Element) {
	line := q.waiting[namespace]
	line.Remove(place)
	if line.Len() == 0 {
		delete(q.waiting, namespace)
	}
}
