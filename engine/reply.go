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
	Engine Summary `json:"engine"`
	// TTLSeconds is the lease's TTL.
	TTLSeconds int `json:"ttl_seconds"`
	// Truncated says that the engine's missing ranks, replicas, hosts or nodes were cut short, as they
	// are for one of the many processes of a wide engine. Reading the engine gives them whole.
	Truncated bool `json:"truncated,omitzero"`
}

// Renewed answers a renewal. A seq other than the caller's means "republish".
type Renewed struct {
	// TTLSeconds is the lease's TTL.
	TTLSeconds int `json:"ttl_seconds"`
	// Seq is that of the stored registration.
	Seq int64 `json:"seq"`
	// DrainingSince is when the engine was last drained or cordoned, if it is either.
	DrainingSince time.Time `json:"draining_since,omitzero"`
	// Drain is the summary's, to be sent back when republishing.
	Drain *Drain `json:"drain,omitzero"`
	// Cordon is the summary's, to be sent back when republishing.
	Cordon *Cordon `json:"cordon,omitzero"`
}

// List is a namespace's engines.
type List struct {
	// Engines are sorted by name.
	Engines []Summary `json:"engines"`
	Settled bool      `json:"settled" schema:"Settled"`
}

// Bookmark shows that a watch is alive.
type Bookmark struct {
	Settled bool `json:"settled" schema:"Settled"`
}

// Lookup is one boot at one version, with its workers.
type Lookup struct {
	Engine Summary `json:"engine"`
	// Workers are in rank order.
	Workers []Worker `json:"workers"`
}

// History is a name's boots.
type History struct {
	// Boots has the newest first, the current one included.
	Boots []Boot `json:"boots"`
}

// Ranks lists the ranks that are present, in any state of the engine.
type Ranks struct {
	Engine Summary      `json:"engine"`
	Ranks  []RankStatus `json:"ranks"`
}

// RankStatus is a worker without its memory, and the health of its lease.
type RankStatus struct {
	Rank  Rank           `json:"rank"`
	Host  string         `json:"host" schema:"Host"`
	Ports map[string]int `json:"ports" schema:"Ports"`
	// EngineID is the engine's own id for this DP rank.
	EngineID string `json:"engine_id,omitzero"`
	// Ready is what the rank's lease has declared.
	Ready bool `json:"ready"`
	// TTLSeconds is the lease's TTL.
	TTLSeconds int `json:"ttl_seconds"`
	// RemainingSeconds is the time left on the lease. It is absent when etcd did not answer.
	RemainingSeconds *int `json:"remaining_seconds,omitzero"`
}

// Namespaces lists the namespaces that hold engines and that the caller may read.
type Namespaces struct {
	Namespaces []Namespace `json:"namespaces"`
	// Granted are those that the caller's token names, also if they hold nothing.
	Granted []string `json:"granted,omitempty" schema:"Name"`
	// Vacant are those that hold no engine, but cordons or events.
	Vacant []string `json:"vacant,omitempty" schema:"Name"`
}

// Namespace counts one namespace's engines by state.
type Namespace struct {
	Name    string        `json:"name" schema:"Name"`
	Engines map[State]int `json:"engines" schema:"Counts"`
	// Findings counts them by severity, for a caller that asks.
	Findings map[Severity]int `json:"findings,omitempty"`
}

// Status is one replica's health and counters.
type Status struct {
	// Version is the server's release.
	Version string `json:"version"`
	// Format is the stored format that this replica writes.
	Format int `json:"format"`
	// StoredFormat is the format that etcd holds.
	StoredFormat int `json:"stored_format"`
	// StartedAt is when the replica started.
	StartedAt time.Time `json:"started_at"`
	Settled   bool      `json:"settled" schema:"Settled"`
	// UnsettledReason says in words why Settled is false.
	UnsettledReason string `json:"unsettled_reason,omitzero"`
	// StaleSeconds is the time since the replica lost touch with etcd, or zero.
	StaleSeconds float64 `json:"stale_seconds"`
	// Replicas counts the replicas on this etcd.
	Replicas int           `json:"replicas"`
	Engines  map[State]int `json:"engines" schema:"Counts"`
	// Workers counts the registered workers.
	Workers int `json:"workers"`
	// Leases counts the live leases.
	Leases int `json:"leases"`
	// Watchers counts this replica's open watches.
	Watchers int         `json:"watchers"`
	Cache    CacheStatus `json:"cache"`
	Etcd     EtcdStatus  `json:"etcd"`
}

// CacheStatus describes a replica's cache of lookups.
type CacheStatus struct {
	// Entries counts the cached replies.
	Entries int `json:"entries"`
	// Bytes is their size.
	Bytes int64 `json:"bytes"`
	// MaxEntries is the limit on Entries.
	MaxEntries int `json:"max_entries"`
	// MaxBytes is the limit on Bytes.
	MaxBytes int64 `json:"max_bytes"`
	// Hits counts the lookups that the cache answered.
	Hits int64 `json:"hits"`
	// Misses counts the lookups that it did not.
	Misses int64 `json:"misses"`
}

// EtcdStatus describes the store. Fields that etcd did not give are zero.
type EtcdStatus struct {
	// Embedded says that etcd runs inside the server.
	Embedded bool `json:"embedded"`
	// Quorum says that a linearizable read just succeeded.
	Quorum bool `json:"quorum"`
	// Version is etcd's release.
	Version string `json:"version,omitzero"`
	// Members counts the cluster's members.
	Members int `json:"members"`
	// Revision is the store's current revision.
	Revision int64 `json:"revision"`
	// CompactedRevision is the revision up to which history is compacted.
	CompactedRevision int64 `json:"compacted_revision"`
	// SizeBytes is the size of the database file.
	SizeBytes int64 `json:"size_bytes"`
	// InUseBytes is the part of that file that is in use.
	InUseBytes int64 `json:"in_use_bytes"`
	// QuotaBytes is the size at which etcd refuses writes.
	QuotaBytes int64 `json:"quota_bytes"`
	// Alarms are etcd's active alarms, such as NOSPACE.
	Alarms []string `json:"alarms"`
	// Error says why etcd did not answer.
	Error string `json:"error,omitzero"`
}
