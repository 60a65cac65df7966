package engine

import "time"

// The headers by which a reply says how far it can be trusted.
const (
	// HeaderStale gives the seconds since the replica last heard from etcd.
	HeaderStale = "Kvregistry-Stale"
	// HeaderSettled is "false" while live engines may look absent, incomplete or expired.
	HeaderSettled = "Kvregistry-Settled"
)

// The events of a watch, and their data.
const (
	EventSnapshot = "snapshot" // a List
	EventEngine   = "engine"   // a Summary
	EventDown     = "down"     // a Summary
	EventBookmark = "bookmark" // a Bookmark
)

// Registered answers a registration.
type Registered struct {
	Engine     Summary `json:"engine"`
	TTLSeconds int     `json:"ttl_seconds"`
	// Truncated says that the engine's Missing, Replicas or Hosts were cut short, as they
	// are for one of the many processes of a wide engine. Reading the engine gives them whole.
	Truncated bool `json:"truncated,omitzero"`
}

// Renewed answers a renewal. A Seq other than the caller's means "republish".
type Renewed struct {
	TTLSeconds int   `json:"ttl_seconds"`
	Seq        int64 `json:"seq"`
	// DrainingSince is the summary's, by which an agent learns of a drain without polling.
	DrainingSince time.Time `json:"draining_since,omitzero"`
}

// List is a namespace's engines, by name.
type List struct {
	Engines []Summary `json:"engines"`
	Settled bool      `json:"settled"`
}

// Bookmark shows that a watch is alive.
type Bookmark struct {
	Settled bool `json:"settled"`
}

// Lookup is one boot at one version, with its workers in rank order.
type Lookup struct {
	Engine  Summary  `json:"engine"`
	Workers []Worker `json:"workers"`
}

// History is a name's boots, newest first, the current one included.
type History struct {
	Boots []Boot `json:"boots"`
}

// Ranks lists the ranks that are present, in any state of the engine.
type Ranks struct {
	Engine Summary      `json:"engine"`
	Ranks  []RankStatus `json:"ranks"`
}

// RankStatus is a worker without its memory, and the health of its lease.
type RankStatus struct {
	Rank       Rank           `json:"rank"`
	Host       string         `json:"host"`
	Ports      map[string]int `json:"ports"`
	EngineID   string         `json:"engine_id,omitzero"`
	Ready      bool           `json:"ready"`
	TTLSeconds int            `json:"ttl_seconds"`
	// RemainingSeconds is absent when etcd did not answer.
	RemainingSeconds *int `json:"remaining_seconds,omitzero"`
}

// Namespaces lists the namespaces that hold engines and that the caller may read.
type Namespaces struct {
	Namespaces []Namespace `json:"namespaces"`
	// Granted are those that the caller's token names, also if they hold nothing.
	Granted []string `json:"granted,omitempty"`
}

// Namespace counts one namespace's engines by state.
type Namespace struct {
	Name    string        `json:"name"`
	Engines map[State]int `json:"engines"`
	// Findings counts them by severity, for a caller that asks.
	Findings map[Severity]int `json:"findings,omitempty"`
}

// Status is one replica's health and counters.
type Status struct {
	Version string `json:"version"`
	// Format is the one that this replica writes, and StoredFormat the one in etcd.
	Format       int       `json:"format"`
	StoredFormat int       `json:"stored_format"`
	StartedAt    time.Time `json:"started_at"`
	Settled      bool      `json:"settled"`
	// UnsettledReason says in words why Settled is false.
	UnsettledReason string `json:"unsettled_reason,omitzero"`
	// StaleSeconds is zero while the replica is in touch with etcd.
	StaleSeconds float64       `json:"stale_seconds"`
	Replicas     int           `json:"replicas"`
	Engines      map[State]int `json:"engines"`
	Workers      int           `json:"workers"`
	Leases       int           `json:"leases"`
	Watchers     int           `json:"watchers"`
	Cache        CacheStatus   `json:"cache"`
	Etcd         EtcdStatus    `json:"etcd"`
}

// CacheStatus describes a replica's cache of lookups.
type CacheStatus struct {
	Entries    int   `json:"entries"`
	Bytes      int64 `json:"bytes"`
	MaxEntries int   `json:"max_entries"`
	MaxBytes   int64 `json:"max_bytes"`
	Hits       int64 `json:"hits"`
	Misses     int64 `json:"misses"`
}

// EtcdStatus describes the store. Fields that etcd did not give are zero.
type EtcdStatus struct {
	Embedded bool `json:"embedded"`
	// Quorum says that a linearizable read just succeeded.
	Quorum            bool     `json:"quorum"`
	Version           string   `json:"version,omitzero"`
	Members           int      `json:"members"`
	Revision          int64    `json:"revision"`
	CompactedRevision int64    `json:"compacted_revision"`
	SizeBytes         int64    `json:"size_bytes"`
	InUseBytes        int64    `json:"in_use_bytes"`
	QuotaBytes        int64    `json:"quota_bytes"`
	Alarms            []string `json:"alarms"`
	Error             string   `json:"error,omitzero"`
}
