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
	// KindUnready means that a boot which could serve no longer can. Its Reason says why.
	KindUnready FleetEventKind = "unready"
	// KindReady means that a boot which was starting or unready can serve.
	KindReady FleetEventKind = "ready"
	// KindOutage is the registry's own, from At to Until. Every namespace has it.
	KindOutage FleetEventKind = "outage"
	// KindEnded has the cause as its Reason: stopped, crashed, expired or superseded.
	KindEnded FleetEventKind = "ended"
	// KindReturned means that a boot has registered again, after it expired or etcd lost it.
	KindReturned   FleetEventKind = "returned"
	KindEvicted    FleetEventKind = "evicted"
	KindDrained    FleetEventKind = "drained"
	KindUndrained  FleetEventKind = "undrained"
	KindCordoned   FleetEventKind = "cordoned"
	KindUncordoned FleetEventKind = "uncordoned"
	// KindHeld means that a feed has begun to keep ready engines out of its router. Its Reason says why.
	KindHeld FleetEventKind = "held"
	// KindReleased means that the feed no longer does, while they are still ready.
	KindReleased FleetEventKind = "released"
	// KindSwitched means that a feed has replaced one pool by another.
	KindSwitched FleetEventKind = "switched"
	// KindFeedLost means that the last feed of a router has died, or cannot reach the registry.
	KindFeedLost FleetEventKind = "feed_lost"
)

// FleetEventKinds lists every kind.
func FleetEventKinds() []FleetEventKind {
	return []FleetEventKind{
		KindStarted, KindCompleted, KindReady, KindUnready, KindEnded, KindReturned, KindEvicted,
		KindDrained, KindUndrained, KindCordoned, KindUncordoned, KindHeld, KindReleased, KindSwitched, KindFeedLost, KindOutage,
	}
}

// FleetEvent is one thing that happened in a namespace. Unlike the events of a watch, it is stored.
type FleetEvent struct {
	// At is when it happened.
	At   time.Time      `json:"at"`
	Kind FleetEventKind `json:"kind"`
	// Until is the end of an outage.
	Until time.Time `json:"until,omitzero"`
	// Engine is absent for a cordon, an outage and the events of a feed.
	Engine string `json:"engine,omitzero" schema:"Name"`
	// BootID is the engine's boot.
	BootID string `json:"boot_id,omitzero" schema:"UUID"`
	// Router is set for the events of a feed.
	Router string `json:"router,omitzero"`
	// Engines are those that a feed has held, released or switched, up to 64.
	Engines []string `json:"engines,omitempty" schema:"Name"`
	// Hosts are the engine's first 64 in canonical form, or the cordon's.
	Hosts []string `json:"hosts,omitempty"`
	// Revision is the model's, on a start or a completion.
	Revision string `json:"revision,omitzero"`
	// Restart marks the start of a name that had an earlier boot.
	Restart bool `json:"restart,omitzero"`
	// Reason is the cause of an end, an outage, a hold or a turn to unready, or the text that came with a drain, a cordon or an eviction.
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
	// Gaps are the times for which events that fit the query may have been dropped.
	Gaps []EventGap `json:"gaps,omitempty"`
}

// The causes of an EventGap.
const (
	// GapAge is all that is older than the registry keeps events.
	GapAge = "age"
	// GapRoom means that the namespace had more events than it may keep.
	GapRoom = "room"
)

// EventGap is a time of which events are missing.
type EventGap struct {
	// Cause says why they were dropped.
	Cause string `json:"cause" jsonschema:"enum=age,enum=room"`
	// Engine is set if only that engine's are missing.
	Engine string `json:"engine,omitzero" schema:"Name"`
	// Since is the time of the first of them. It is absent for the cause age.
	Since time.Time `json:"since,omitzero"`
	// Until is the time of the last.
	Until time.Time `json:"until"`
}
