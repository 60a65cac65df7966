package store

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// Values above this size are stored compressed, which lets the record and the
// lease record of a 4,096-rank engine share one etcd request.
const compressAbove = 64 << 10

// Record is all that is known of a name, apart from what its leases hold.
type Record struct {
	// Boot is the current boot. Its Reason is set only when the end is final;
	// EndedAt alone says when it was seen to expire.
	Boot engine.Boot `json:"boot"`
	Spec engine.Spec `json:"spec"`
	// Provisional is set until a registration has fixed the spec.
	Provisional bool `json:"provisional,omitzero"`
	// EndpointYielded is set once the boot is down and an earlier one has its endpoint back.
	EndpointYielded bool `json:"endpoint_yielded,omitzero"`
	// Version and Replicas, like the boot's hosts and engine ids, are those of
	// the last complete set of workers. They outlive the leases.
	Version  string           `json:"version"`
	Replicas []engine.Replica `json:"replicas,omitempty"`
	// Nodes have joined the boot. There is one of each rank, in their order.
	Nodes []engine.Node `json:"nodes,omitempty"`
	// By is the name of the token that gave the spec.
	By string `json:"by,omitzero"`
	// Leases are some that the boot has had, by which the end of a boot is still known after they have lapsed.
	Leases []lease.ID `json:"leases,omitempty"`
	// BornAt is when the boot began, if it gave its age.
	BornAt time.Time `json:"born_at,omitzero"`
	Drain  *Drain    `json:"drain,omitzero"`
	// Cordon is one that the boot brought back after etcd had lost it. A worker may not cordon a host, so it holds for this boot alone.
	Cordon *engine.Cordon `json:"cordon,omitzero"`
	// UnreadyAt is set while the last turn that the events tell of is the one to unready.
	UnreadyAt time.Time `json:"unready_at,omitzero"`
	// Addresses are where this boot and earlier ones have listened, newest first. They outlive the leases.
	Addresses []Addresses `json:"addresses,omitempty"`
	// LastTenure is that of the last earlier boot whose spec was known.
	LastTenure *Tenure `json:"last_tenure,omitzero"`
	// Past is the history, newest first.
	Past []engine.Boot `json:"past,omitempty"`
	// Retired has short digests of earlier boot ids, newest first. It lets the
	// registry refuse more old boots than Past has room for.
	Retired []byte `json:"retired,omitempty"`

	// Size is that of the stored JSON, once UnpackRecord has read it.
	Size int64 `json:"-"`
}

// ClaimsEndpoint reports whether the boot keeps earlier boots from its endpoint.
func (r *Record) ClaimsEndpoint() bool {
	return r.Spec.Endpoint != "" && !r.Provisional && !r.EndpointYielded
}

// Addresses has one boot's sorted ports, by canonical host.
type Addresses struct {
	BootID string           `json:"boot_id"`
	Ports  map[string][]int `json:"ports"`
}

// Drain is a stored drain.
type Drain struct {
	engine.Drain
	// Own marks a drain that the engine asked for, and so may lift.
	Own bool `json:"own,omitzero"`
}

// LeaseRecord is what one lease holds. Its key is attached to the lease.
type LeaseRecord struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	BootID    string `json:"boot_id"`
	Seq       int64  `json:"seq,omitzero"`
	Ready     bool   `json:"ready"`
	TTL       int    `json:"ttl"`
	// These seven are the registration's.
	UnreadyReason string               `json:"unready_reason,omitzero"`
	Warnings      []string             `json:"warnings,omitempty"`
	WatchesWork   bool                 `json:"watches_work,omitzero"`
	IdleForDrain  time.Time            `json:"idle_for_drain,omitzero"`
	Provisional   bool                 `json:"provisional,omitzero"`
	Node          *engine.Node         `json:"node,omitzero"`
	Unreachable   []engine.Unreachable `json:"unreachable,omitempty"`
	// By is the name of the token that registered.
	By string `json:"by,omitzero"`
	// Batch names the keys that hold the workers' data.
	Batch   string       `json:"batch,omitzero"`
	Workers []WorkerMeta `json:"workers,omitempty"`

	ID lease.ID `json:"-"`
	// Revision is when the key was last written, or 0 if it is not in etcd.
	Revision int64 `json:"-"`
}

// WorkerMeta is a worker without its addresses and payload.
type WorkerMeta struct {
	Rank     engine.Rank    `json:"rank"`
	Host     string         `json:"host"`
	Ports    map[string]int `json:"ports"`
	EngineID string         `json:"engine_id,omitzero"`
	// Digest and Size describe the whole worker, encoded as lookups return it.
	Digest Digest `json:"digest"`
	Size   int    `json:"size"`

	// The worker is Lease.Workers[Index].
	Lease *LeaseRecord `json:"-"`
	Index int          `json:"-"`
}

// Ref names the lease's engine.
func (l *LeaseRecord) Ref() Ref { return Ref{l.Namespace, l.Name} }

// Link fills in the fields that are not stored.
func (l *LeaseRecord) Link(id lease.ID, revision int64) {
	l.ID, l.Revision = id, revision
	for i := range l.Workers {
		l.Workers[i].Lease, l.Workers[i].Index = l, i
	}
}

// Bytes is the size of the lease's worker data.
func (l *LeaseRecord) Bytes() (n int64) {
	for i := range l.Workers {
		n += int64(l.Workers[i].Size)
	}
	return n
}

// Digest is the first half of a SHA-256.
type Digest [16]byte

// DigestOf returns the digest of data.
func DigestOf(data []byte) Digest {
	sum := sha256.Sum256(data)
	return Digest(sum[:16])
}

// Short is the digest as it appears in versions.
func (d Digest) Short() string { return hex.EncodeToString(d[:8]) }

// Marshal gives equal values equal bytes, as digests need.
func Marshal(v any) []byte {
	data, err := json.Marshal(v, json.Deterministic(true))
	if err != nil {
		// Everything here was decoded from JSON or validated as UTF-8.
		panic(fmt.Sprintf("encoding %T: %v", v, err))
	}
	return data
}

func pack(v any) string {
	data := Marshal(v)
	if len(data) <= compressAbove {
		return string(data)
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(data) // A buffer does not fail.
	_ = w.Close()
	return packed.String()
}

// Unpack reads a watched value, compressed or not.
func Unpack(value []byte, v any) error {
	_, err := unpack(value, v)
	return err
}

// UnpackRecord is Unpack for a record, whose Size it sets.
func UnpackRecord(value []byte) (r *Record, err error) {
	r = new(Record)
	r.Size, err = unpack(value, r)
	return r, err
}

func unpack(value []byte, v any) (size int64, err error) {
	if !bytes.HasPrefix(value, []byte("{")) {
		r, err := gzip.NewReader(bytes.NewReader(value))
		if err != nil {
			return 0, err
		}
		value, err = io.ReadAll(r)
		if err != nil {
			return 0, err
		}
	}
	return int64(len(value)), json.Unmarshal(value, v)
}
