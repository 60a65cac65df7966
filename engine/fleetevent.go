package engine

import "time"

// FleetEventKind says what happened.
type FleetEventKind string

// The kinds of FleetEvent.
const (
	// KindStarted is a boot's first registration.
	KindStarted FleetEventKind = "started"
	// KindCompleted means that an incomplete boot now has all its ranks.
	KindCompleted FleetEventKind = "completed"
	// KindEnded has the cause as its Reason: stopped, crashed, expired or superseded.
	KindEnded FleetEventKind = "ended"
	// KindReturned means that a boot has registered again, after it expired or etcd lost it.
	KindReturned   FleetEventKind = "returned"
	KindEvicted    FleetEventKind = "evicted"
	KindDrained    FleetEventKind = "drained"
	KindUndrained  FleetEventKind = "undrained"
	KindCordoned   FleetEventKind = "cordoned"
	KindUncordoned FleetEventKind = "uncordoned"
)

// FleetEventKinds lists every kind.
func FleetEventKinds() []FleetEventKind {
	return []FleetEventKind{KindStarted, KindCompleted, KindEnded, KindReturned, KindEvicted, KindDrained, KindUndrained, KindCordoned, KindUncordoned}
}

// FleetEvent is one thing that happened in a namespace. Unlike the events of a watch, it is stored.
type FleetEvent struct {
	// At is when it happened.
	At   time.Time      `json:"at"`
	Kind FleetEventKind `json:"kind"`
	// Engine is absent for a cordon.
	Engine string `json:"engine,omitzero" schema:"Name"`
	// BootID is absent for a cordon.
	BootID string `json:"boot_id,omitzero" schema:"UUID"`
	// Hosts are the engine's first 64 in canonical form, or the cordon's.
	Hosts []string `json:"hosts,omitempty"`
	// Revision is the model's, on a start or a completion.
	Revision string `json:"revision,omitzero"`
	// Restart marks the start of a name that had an earlier boot.
	Restart bool `json:"restart,omitzero"`
	// Reason is the cause of an end, or the text that came with a drain, a cordon or an eviction.
	Reason string `json:"reason,omitzero"`
	// By is the name of the token that asked.
	By string `json:"by,omitzero"`
	// Sticky marks a drain that outlives the boot.
	Sticky   bool   `json:"sticky,omitzero"`
	ExitCode *int   `json:"exit_code,omitzero" schema:"ExitCode"`
	Signal   string `json:"signal,omitzero" schema:"Signal"`
}

// FleetEvents is one page of a namespace's events, in the order in which they were stored.
type FleetEvents struct {
	Events []FleetEvent `json:"events"`
	// Cursor asks any replica for what comes after this page, now or later.
	Cursor string `json:"cursor,omitzero"`
	// More says that the page is full, and that another may follow at once.
	More bool `json:"more"`
	// KeptSince is the time of the oldest event that the namespace still has.
	KeptSince time.Time `json:"kept_since,omitzero"`
}
