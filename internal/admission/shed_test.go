package admission

import (
	"errors"
	"maps"
	"slices"
	"testing"
	"time"
)

// loaded is a filter whose delay a test dictates.
type loaded struct {
	*Filter
	now time.Time
}

func newLoaded() *loaded { return &loaded{NewFilter(NewCapacity(1, 1), 1<<30), time.Now()} }

func (l *loaded) waits(delay, lasting time.Duration) {
	for end := l.now.Add(lasting); l.now.Before(end); {
		l.now = l.now.Add(probeInterval + delay)
		l.capacity.shedder.observe(delay, l.now)
	}
}

// refused returns how many of n requests are shed, and the pauses that they are told to make.
func (l *loaded) refused(class Class, tenant string, n int) (shed int, pauses []int) {
	told := map[int]bool{}
	for range n {
		_, err := l.Admit(Request{Class: class, Tenant: tenant})
		if cause, ok := errors.AsType[Shed](err); ok {
			shed, told[cause.RetryAfter] = shed+1, true
		}
	}
	return shed, slices.Sorted(maps.Keys(told))
}

func (l *loaded) shedClasses() (classes []Class) {
	for class := range Exempt + 1 {
		if n, _ := l.refused(class, "ns", 1000); n > 0 {
			classes = append(classes, class)
		}
	}
	return classes
}

func TestBulkReadsGoFirstThenLookupsThenRegistrationsAndAllReturn(t *testing.T) {
	l := newLoaded()
	l.waits(0, time.Second)
	for i, want := range [][]Class{nil, {Bulk}, {Bulk, Lookup}, {Bulk, Lookup, Write}, {Bulk, Lookup, Write}} {
		l.waits(450*time.Millisecond, time.Second)
		if got := l.shedClasses(); !slices.Equal(got, want) {
			t.Errorf("after %d s of delay it sheds %v", i+1, got)
		}
	}
	if n, pauses := l.refused(Write, "ns", 1000); n != 1000 || !slices.Equal(pauses, []int{1, 2, 3, 4, 5, 6}) {
		t.Errorf("%d are shed, and told to wait %v", n, pauses)
	}
	l.waits(time.Millisecond, 3100*time.Millisecond)
	if got := l.shedClasses(); got != nil {
		t.Errorf("without delay it sheds %v", got)
	}
}

func TestOneStallShedsNothing(t *testing.T) {
	l := newLoaded()
	l.waits(time.Minute, time.Minute)
	if got := l.shedClasses(); got != nil {
		t.Errorf("it sheds %v", got)
	}
}

func TestThoseWhoAskLittleAreNotShed(t *testing.T) {
	l := newLoaded()
	l.waits(time.Second, time.Minute)
	noisy, _ := l.refused(Lookup, "noisy", 1000)
	quiet, _ := l.refused(Lookup, "quiet", 100)
	rare, _ := l.refused(Write, "noisy", trickle)
	if noisy != 1000-trickle || quiet != 0 || rare != 0 {
		t.Errorf("shed: %d of the flood, %d of its neighbour's, and %d of its own few writes", noisy, quiet, rare)
	}
}
