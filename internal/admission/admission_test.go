package admission

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func refusedBy(t *testing.T, err error, code engine.Code, limit engine.Limit) {
	t.Helper()
	if e, ok := errors.AsType[*engine.Error](err); !ok || e.Code != code || e.Limit != limit {
		t.Errorf("got %v, want %s for %s", err, code, limit)
	}
}

func TestBusyNamespacesLeaveMemoryAndTendToEqualShares(t *testing.T) {
	c := NewCapacity(15000, 1)
	tickets := map[string][]Ticket{}
	grab := func(namespace string) {
		for ticket := c.Ticket(namespace); ticket.Grow(10) == nil; ticket = c.Ticket(namespace) {
			tickets[namespace] = append(tickets[namespace], ticket)
		}
	}
	grab("first")
	for range 2000 {
		grab("second")
		tickets["first"][0].Done()
		tickets["first"] = tickets["first"][1:]
		grab("first")
	}
	if a, b := c.memory.held["first"], c.memory.held["second"]; max(a-b, b-a) > 100 || a < 6900 {
		t.Errorf("they hold %d and %d", a, b)
	}
	late, huge := c.Ticket("quiet"), c.Ticket("first")
	testkit.Check(t, late.Grow(800))
	refusedBy(t, huge.Grow(100), engine.CodeRateLimited, "max-in-flight-bytes")
	refusedBy(t, huge.Grow(15001), engine.CodeTooLarge, "max-in-flight-bytes")
}

func TestASharedBufferCountsOnceUntilItsLastReaderIsDone(t *testing.T) {
	const size = 1 << 20
	c, reply := NewCapacity(size, 1), [][]byte{make([]byte, 100), make([]byte, size)}
	a, b := c.Ticket("ns"), c.Ticket("ns")
	testkit.Check(t, errors.Join(a.Grow(500), a.Send(reply), b.Send(reply)))
	a.Done()
	if c.BytesInFlight() != size {
		t.Errorf("%d bytes are counted", c.BytesInFlight())
	}
	b.Done()
	if m := c.memory; m.used != 0 || len(m.held)+len(m.sharers) != 0 {
		t.Errorf("left behind: %d bytes, %v", m.used, m.held)
	}
}

func TestSlotsGoToTheNamespaceThatHoldsFewest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := newQueue(4, 2)
		var served []string
		leaves := make(chan func(), 10)
		ctx, cancel := context.WithCancel(t.Context())
		for _, namespace := range []string{"a", "a", "a", "b", "b", "b", "quiet"} {
			go func() {
				if leave, err := q.enter(ctx, namespace, 1); err == nil {
					served = append(served, namespace)
					leaves <- leave
				}
			}()
			synctest.Wait()
		}
		(<-leaves)()
		synctest.Wait()
		if !slices.Equal(served, []string{"a", "a", "b", "b", "quiet"}) {
			t.Errorf("served %v", served)
		}
		cancel()
		synctest.Wait()
		for range 4 {
			(<-leaves)()
		}
		if q.used != 0 || len(q.held)+len(q.waiting) != 0 {
			t.Errorf("left behind: %d, %v, %v", q.used, q.held, q.waiting)
		}
	})
}

func TestProcessesThatWaitForTheirEngineHoldNoSlotAndUrgentWritesPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, refusals := NewCapacity(1, 128), make(chan error, 1000)
		start := func(namespace string, cost Cost) error { return new(c.Ticket(namespace)).Start(t.Context(), cost) }
		for range 1000 {
			go func() { refusals <- start("ns", Cost{Pool: Writes, Flow: "old"}) }()
		}
		synctest.Wait()
		if used, waiting := c.Load(Writes); used != perFlow || waiting != 0 {
			t.Errorf("%d slots are used, and %d writes wait for one", used, waiting)
		}
		began := time.Now()
		testkit.Check(t, errors.Join(start("ns", Cost{Pool: Writes, Flow: "new"}), start("ns", Cost{Pool: UrgentWrites, Flow: "old"}),
			start("other", Cost{Pool: Writes, Slots: 1000, Flow: "large"})))
		if time.Since(began) != 0 {
			t.Errorf("they waited %v", time.Since(began))
		}
		refusedBy(t, start("other", Cost{Pool: Writes, Flow: "next"}), engine.CodeRateLimited, "max-writes")
		synctest.Wait()
		if len(refusals) != 1000 || len(c.flows.byKey) != 4 {
			t.Errorf("%d have an answer, and %d lines are left", len(refusals), len(c.flows.byKey))
		}
	})
}

func TestUnauthenticatedConnectionsAreShedFirstThenTheIdleOfTheLargestNamespace(t *testing.T) {
	cs := NewConnections(32)
	var closed []string
	open := func(name string, times int, then func(*Connection)) {
		for range times {
			then(cs.Open(func() { closed = append(closed, name) }))
		}
	}
	busy := func(namespace string) func(*Connection) {
		return func(c *Connection) { testkit.Check(t, c.admit(namespace, false)) }
	}
	idle := func(namespace string) func(*Connection) {
		return func(c *Connection) { busy(namespace)(c); c.Idle() }
	}
	open("quiet", 2, idle("quiet"))
	open("watch", 10, busy("quiet"))
	open("noisy", 17, idle("noisy"))
	open("unauthenticated", 3, (*Connection).Idle)
	open("new", 4, busy("other"))
	if want := []string{"unauthenticated", "unauthenticated", "noisy", "noisy"}; !slices.Equal(closed, want) {
		t.Errorf("closed %v", closed)
	}
	var err error
	for err == nil {
		open("hog", 1, func(c *Connection) { err = c.admit("hog", false) })
	}
	refusedBy(t, err, engine.CodeRateLimited, "max-connections")
	open("renewal", 1, func(c *Connection) { testkit.Check(t, c.admit("hog", true)) })
	open("late", 1, busy("late"))
	if now, _ := cs.Counts(); now != 32 || slices.Contains(closed, "watch") {
		t.Errorf("%d are open, after closing %v", now, closed)
	}
}
