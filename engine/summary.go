package engine

import "time"

// State says whether an engine can be routed to and looked up.
type State string

// The states, in order of precedence. Only Ready is routed to; Draining and
// Unready can still be looked up.
const (
	Down       State = "down"
	Incomplete State = "incomplete"
	Draining   State = "draining"
	Unready    State = "unready"
	Ready      State = "ready"
)

// States lists every state.
func States() []State { return []State{Down, Incomplete, Draining, Unready, Ready} }

// The values of a summary's Reason. A draining engine has the drain's own text.
const (
	// ReasonExpired means that every lease lapsed. The same boot may return.
	ReasonExpired    = "expired"
	ReasonStopped    = "stopped"
	ReasonCrashed    = "crashed"
	ReasonEvicted    = "evicted"
	ReasonSuperseded = "superseded"
	// ReasonEndpointTaken means that a later boot under another name has the same endpoint.
	ReasonEndpointTaken = "endpoint_taken"
	// ReasonStarting means that the engine has not been ready yet.
	ReasonStarting = "starting"
)

// Work says whether a draining engine still has requests to finish or KV to hand over.
type Work string

// The values of a summary's Work.
const (
	Busy Work = "busy"
	Idle Work = "idle"
)

// WarningEngineIDReused says that a boot uses an earlier boot's engine id, so
// connectors that cache by id will not notice the restart.
const WarningEngineIDReused = "engine_id_reused"

// Summary is what routers and operators see of a boot. It never holds memory
// addresses, payloads or leases.
type Summary struct {
	Namespace  string `json:"namespace"`
	Name       string `json:"name"`
	BootID     string `json:"boot_id"`
	Generation int64  `json:"generation"`
	// Version is an opaque digest of the boot's worker data.
	Version string `json:"version"`
	State   State  `json:"state"`
	Reason  string `json:"reason,omitzero"`
	// SupersededBy is the successor's boot id, in a down event.
	SupersededBy string    `json:"superseded_by,omitzero"`
	Missing      []Rank    `json:"missing"`
	Warnings     []string  `json:"warnings"`
	StartedAt    time.Time `json:"started_at"`
	Drain        *Drain    `json:"drain,omitzero"`
	// Cordon is set, in any state, while one of the engine's hosts is cordoned.
	Cordon *Cordon `json:"cordon,omitzero"`
	// Work is set under a drain or a cordon, if an agent watches the engine's work.
	Work Work `json:"work,omitzero"`
	// EndpointHolder names the engine that has taken this one's endpoint.
	EndpointHolder string `json:"endpoint_holder,omitzero"`
	// Provisional says that the spec is only what is known so far.
	Provisional bool `json:"provisional,omitzero"`
	Spec
	Replicas []Replica `json:"replicas"`
	// Hosts are the distinct hosts of the workers, sorted.
	Hosts []string `json:"hosts"`
}

// EndedForGood reports whether the boot is down and can never return. Only a
// boot whose leases expired may register again.
func (s *Summary) EndedForGood() bool { return s.State == Down && s.Reason != ReasonExpired }

// EndpointTaken reports whether the engine is unready because a later boot,
// under another name, has its endpoint.
func (s *Summary) EndpointTaken() bool { return s.State == Unready && s.Reason == ReasonEndpointTaken }

// DrainingSince returns when the engine was last drained or cordoned, or zero if it is neither.
func (s *Summary) DrainingSince() (since time.Time) {
	if s.Drain != nil {
		since = s.Drain.At
	}
	if s.Cordon != nil && s.Cordon.At.After(since) {
		since = s.Cordon.At
	}
	return since
}

// Replica is the first worker of one DP rank.
type Replica struct {
	DP       int            `json:"dp"`
	EngineID string         `json:"engine_id,omitzero"`
	Host     string         `json:"host"`
	Ports    map[string]int `json:"ports"`
}

// Drain is a standing request not to route to an engine.
type Drain struct {
	Reason string `json:"reason,omitzero"`
	// Sticky drains outlive the boot.
	Sticky bool `json:"sticky,omitzero"`
	// By is the name of the token that asked.
	By string    `json:"by,omitzero"`
	At time.Time `json:"at"`
}

// Boot is one run of an engine, from start to end, in the name's history.
type Boot struct {
	BootID     string   `json:"boot_id"`
	Generation int64    `json:"generation"`
	Hosts      []string `json:"hosts"`
	EngineIDs  []string `json:"engine_ids,omitempty"`
	// Revision is the model's.
	Revision  string    `json:"revision,omitzero"`
	StartedAt time.Time `json:"started_at"`
	// EndedAt and Reason are zero while the boot lives.
	EndedAt      time.Time `json:"ended_at,omitzero"`
	Reason       string    `json:"reason,omitzero"`
	SupersededBy string    `json:"superseded_by,omitzero"`
	// EvictedAt is set for a boot that had expired before it was evicted. EndedAt is then when it expired.
	EvictedAt time.Time `json:"evicted_at,omitzero"`
	// ExitCode and Signal are those of the boot's Exit, where an agent saw it.
	ExitCode *int   `json:"exit_code,omitzero"`
	Signal   string `json:"signal,omitzero"`
}
