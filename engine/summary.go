package engine

import "time"

// State says whether an engine can be routed to and looked up. It is the first that applies.
// Only "ready" is routed to; "draining" can still be looked up, and so can "unready" unless it has lost a node.
type State string

// The states, in order of precedence.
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
	// ReasonShuttingDown means that the agent will stop the engine, which still serves until then.
	ReasonShuttingDown = "shutting down"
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
	Namespace string `json:"namespace" schema:"Name"`
	Name      string `json:"name" schema:"Name"`
	// BootID identifies the boot.
	BootID string `json:"boot_id" schema:"UUID"`
	// Generation orders the boots of one name.
	Generation int64 `json:"generation"`
	// Version is an opaque digest of the boot's worker data.
	Version string `json:"version"`
	State   State  `json:"state"`
	// Reason is how a boot that is down ended, or a drain's text. Otherwise it may be
	// ReasonStarting, ReasonEndpointTaken, a lease's own text or one that names a lost node.
	Reason string `json:"reason,omitzero"`
	// SupersededBy is the successor's boot id, in a down event.
	SupersededBy string `json:"superseded_by,omitzero" schema:"UUID"`
	// Missing lists the ranks that have not registered.
	Missing []Rank `json:"missing"`
	// Warnings has the leases' own texts, and may have WarningEngineIDReused.
	Warnings []string `json:"warnings"`
	// StartedAt is when the boot first registered.
	StartedAt time.Time `json:"started_at"`
	Drain     *Drain    `json:"drain,omitzero"`
	// Cordon is set, in any state, while one of the engine's hosts is cordoned.
	Cordon *Cordon `json:"cordon,omitzero"`
	// Work is set under a drain or a cordon, if an agent watches the engine's work.
	Work Work `json:"work,omitzero"`
	// EndpointHolder names the engine that has taken this one's endpoint.
	EndpointHolder string `json:"endpoint_holder,omitzero" schema:"Name"`
	// Provisional says that the spec is only what is known so far.
	Provisional bool `json:"provisional,omitzero"`
	Spec
	Replicas []Replica `json:"replicas"`
	// Hosts are the distinct hosts of the workers, sorted.
	Hosts []string `json:"hosts" schema:"Host"`
	// Nodes are the machines that have joined the boot, by rank.
	Nodes []Node `json:"nodes,omitempty"`
}

// Complete reports whether the boot lives with all its ranks and nodes, and so can be looked up.
func (s *Summary) Complete() bool {
	return s.State != Down && s.State != Incomplete && len(s.Missing) == 0 && len(s.LostNodes()) == 0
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
	// DP is the data-parallel rank.
	DP int `json:"dp"`
	// EngineID is the engine's own id for this DP rank.
	EngineID string         `json:"engine_id,omitzero"`
	Host     string         `json:"host" schema:"Host"`
	Ports    map[string]int `json:"ports" schema:"Ports"`
}

// Drain is a standing request not to route to an engine.
type Drain struct {
	// Reason is the caller's text.
	Reason string `json:"reason,omitzero"`
	// Sticky drains outlive the boot.
	Sticky bool `json:"sticky,omitzero"`
	// By is the name of the token that asked.
	By string `json:"by,omitzero"`
	// At is when the drain was asked for.
	At time.Time `json:"at"`
}

// Boot is one run of an engine, from start to end, in the name's history.
type Boot struct {
	// BootID identifies the boot.
	BootID string `json:"boot_id" schema:"UUID"`
	// Generation orders the boots of one name.
	Generation int64    `json:"generation"`
	Hosts      []string `json:"hosts" schema:"Host"`
	// EngineIDs are the engine's own ids for its DP ranks.
	EngineIDs []string `json:"engine_ids,omitempty"`
	// Revision is the model's.
	Revision string `json:"revision,omitzero"`
	// StartedAt is when the boot first registered.
	StartedAt time.Time `json:"started_at"`
	// EndedAt is absent while the boot lives.
	EndedAt time.Time `json:"ended_at,omitzero"`
	Reason  string    `json:"reason,omitzero" schema:"EndReason"`
	// SupersededBy is the successor's boot id.
	SupersededBy string `json:"superseded_by,omitzero" schema:"UUID"`
	// EvictedAt is set for a boot that had expired before it was evicted. EndedAt is then when it expired.
	EvictedAt time.Time `json:"evicted_at,omitzero"`
	// ExitCode is known where an agent saw the process end.
	ExitCode *int   `json:"exit_code,omitzero" schema:"ExitCode"`
	Signal   string `json:"signal,omitzero" schema:"Signal"`
}
