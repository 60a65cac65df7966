package etcd

import (
	"math"
	"time"
)

// Never is a delay that does not pass.
const Never = time.Duration(math.MaxInt64)

// Profile is all that a replica does differently on the embedded etcd and on an external one.
type Profile struct {
	// Embedded means that this process is the only writer.
	Embedded bool
	// WriteCost divides the configured number of write slots.
	WriteCost int
	Timeouts  Timeouts
}

// Timeouts bound a replica's calls to etcd.
type Timeouts struct {
	// QuickHedge and SlowHedge are how long a small and a large call run before a second try starts.
	QuickHedge, SlowHedge time.Duration
	// Round bounds one read of the barrier. After it the replica is stale, and answers from memory.
	Round time.Duration
	// Stale is how long a request that needs etcd still waits once the replica is stale.
	Stale time.Duration
	// Step bounds one step of a write or a lookup.
	Step time.Duration
	// Urgent bounds a whole urgent write, with its time in the queue.
	Urgent time.Duration
	// Probe bounds the first read of the head, and the questions of a status request.
	Probe time.Duration
	// ListPage bounds one page of a listing.
	ListPage time.Duration
	// FirstLoad is how long a start waits for the first listing, before the replica serves without it.
	FirstLoad time.Duration
}

// ExternalProfile fails fast, as another member or another replica may do better.
func ExternalProfile() Profile {
	return Profile{WriteCost: 1, Timeouts: Timeouts{
		QuickHedge: 200 * time.Millisecond,
		SlowHedge:  time.Second,
		Round:      850 * time.Millisecond, // This leaves time to answer from memory within a second.
		Stale:      0,
		Step:       5 * time.Second,
		Urgent:     time.Minute,
		Probe:      2 * time.Second,
		ListPage:   15 * time.Second,
		FirstLoad:  2 * time.Second,
	}}
}

// embeddedProfile waits, as the embedded etcd can only be slow, and there is no other member or replica to try.
func embeddedProfile() Profile {
	t := ExternalProfile().Timeouts
	t.QuickHedge, t.SlowHedge, t.FirstLoad = Never, Never, Never
	t.Stale = t.Step
	// There is no network latency to overlap, and each write takes from the server's own cores.
	return Profile{Embedded: true, WriteCost: 4, Timeouts: t}
}
