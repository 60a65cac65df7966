package admission

import (
	"container/list"
	"context"
	"sync"
)

// queue hands out a fixed number of slots. Within a tenant they go in order
// of arrival, and among tenants to the one that holds the fewest.
type queue struct {
	slots, perTenant int

	mu       sync.Mutex
	used     int
	arrivals uint64
	held     tally
	waiting  map[string]*list.List // of *waiter
}

type waiter struct {
	slots   int
	arrival uint64
	served  chan struct{}
}

// newQueue returns a queue in which one tenant holds at most perTenant of the slots.
func newQueue(slots, perTenant int) *queue {
	return &queue{slots: slots, perTenant: max(perTenant, 1), held: tally{}, waiting: map[string]*list.List{}}
}

// enter waits for slots, or for as many as a tenant may hold. Its only error is that of ctx.
func (q *queue) enter(ctx context.Context, tenant string, slots int) (leave func(), err error) {
	t := &waiter{slots: min(slots, q.perTenant), served: make(chan struct{})}
	q.mu.Lock()
	q.arrivals++
	t.arrival = q.arrivals
	if q.waiting[tenant] == nil {
		q.waiting[tenant] = list.New()
	}
	place := q.waiting[tenant].PushBack(t)
	q.serve()
	q.mu.Unlock()
	leave = func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		select {
		case <-t.served:
			q.used -= t.slots
			q.held.add(tenant, int64(-t.slots))
		default:
			q.remove(tenant, place)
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

// load returns the slots in use, and the callers that wait.
func (q *queue) load() (used, waiting int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, line := range q.waiting {
		waiting += line.Len()
	}
	return q.used, waiting
}

// serve lets nobody pass a large waiter whose turn it is, or it might wait for ever.
func (q *queue) serve() {
	for {
		tenant, t := q.next()
		if t == nil || q.used+t.slots > q.slots {
			return
		}
		q.remove(tenant, q.waiting[tenant].Front())
		q.used += t.slots
		q.held.add(tenant, int64(t.slots))
		close(t.served)
	}
}

func (q *queue) next() (tenant string, next *waiter) {
	for name, line := range q.waiting {
		t, held := line.Front().Value.(*waiter), q.held[name]
		if int(held)+t.slots > q.perTenant {
			continue
		}
		if next == nil || held < q.held[tenant] || held == q.held[tenant] && t.arrival < next.arrival {
			tenant, next = name, t
		}
	}
	return tenant, next
}

func (q *queue) remove(tenant string, place *list.Element) {
	line := q.waiting[tenant]
	line.Remove(place)
	if line.Len() == 0 {
		delete(q.waiting, tenant)
	}
}
