package registry

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"sync/atomic"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// format is the version of what is stored in etcd. Raise it when an older
// server would misread the new data, or lose part of it by rewriting a value.
const format = 1

// Values above this size are stored compressed, which lets the record and the
// holding of a 4,096-rank engine share one etcd request.
const compressAbove = 64 << 10

// head is rewritten, unchanged, by every commit. Its revision is therefore
// that of the last acknowledged write, and its value guards each commit.
type head struct {
	Format int `json:"format"`
	// Epoch is random, so that a wiped etcd cannot pass for the old one.
	Epoch string `json:"epoch"`
}

// record is all that is known of a name, apart from what its leases hold.
type record struct {
	// Boot is the current boot. Its Reason is set only when the end is final;
	// EndedAt alone says when it was seen to expire.
	Boot engine.Boot `json:"boot"`
	Spec engine.Spec `json:"spec"`
	// Version and Replicas, like the boot's hosts and engine ids, are those of
	// the last complete set of workers. They outlive the leases.
	Version  string           `json:"version"`
	Replicas []engine.Replica `json:"replicas,omitempty"`
	Drain    *drain           `json:"drain,omitzero"`
	// Past is the history, newest first.
	Past []engine.Boot `json:"past,omitempty"`
	// Retired fences more boots than Past remembers, by short digests, newest first.
	Retired []byte `json:"retired,omitempty"`
}

type drain struct {
	engine.Drain
	// Own marks a drain that the engine asked for, and so may lift.
	Own bool `json:"own,omitzero"`
}

// holding is what one lease holds. Its key is attached to the lease.
type holding struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	BootID    string `json:"boot_id"`
	Seq       int64  `json:"seq,omitzero"`
	Ready     bool   `json:"ready"`
	TTL       int    `json:"ttl"`
	// By is the name of the token that registered.
	By string `json:"by,omitzero"`
	// Batch names the keys that hold the workers' data.
	Batch   string   `json:"batch,omitzero"`
	Members []member `json:"workers,omitempty"`

	id       lease.ID
	revision int64
	// lapsed means gone from etcd, but in the view until the grace has passed.
	lapsed bool
	// safeUntil is the end of the TTL that this replica last obtained, in
	// nanoseconds since it started.
	safeUntil atomic.Int64
}

// member is a worker without its memory.
type member struct {
	Rank     engine.Rank    `json:"rank"`
	Host     string         `json:"host"`
	Ports    map[string]int `json:"ports"`
	EngineID string         `json:"engine_id,omitzero"`
	// Digest and Size describe the whole worker, encoded as lookups return it.
	Digest digest `json:"digest"`
	Size   int    `json:"size"`

	holding *holding
	index   int
}

func (h *holding) ref() ref { return ref{h.Namespace, h.Name} }

// link fills in what is not stored.
func (h *holding) link(id lease.ID, revision int64) {
	h.id, h.revision = id, revision
	for i := range h.Members {
		h.Members[i].holding, h.Members[i].index = h, i
	}
}

func (h *holding) bytes() (n int64) {
	for i := range h.Members {
		n += int64(h.Members[i].Size)
	}
	return n
}

type digest [16]byte

func digestOf(data []byte) digest {
	sum := sha256.Sum256(data)
	return digest(sum[:16])
}

func (d digest) short() string { return hex.EncodeToString(d[:8]) }

// marshal gives equal values equal bytes, as digests need.
func marshal(v any) []byte {
	data, err := json.Marshal(v, json.Deterministic(true))
	if err != nil {
		// Everything here was decoded from JSON or validated as UTF-8.
		panic(fmt.Sprintf("encoding %T: %v", v, err))
	}
	return data
}

func pack(v any) string {
	data := marshal(v)
	if len(data) <= compressAbove {
		return string(data)
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(data) // A buffer does not fail.
	_ = w.Close()
	return packed.String()
}

func unpack(value []byte, v any) error {
	if bytes.HasPrefix(value, []byte("{")) {
		return json.Unmarshal(value, v)
	}
	r, err := gzip.NewReader(bytes.NewReader(value))
	if err != nil {
		return err
	}
	return json.UnmarshalRead(r, v)
}

// formatError is fatal to a replica.
type formatError struct{ message string }

func (e *formatError) Error() string { return e.message }

func checkHead(key string, value []byte) error {
	var h head
	if err := unpack(value, &h); err != nil || h.Format < 1 {
		return &formatError{fmt.Sprintf("the etcd key %s was not written by kvregistry: give another --etcd-prefix", key)}
	}
	if h.Format > format {
		return &formatError{fmt.Sprintf("the stored data has format %d, and this kvregistry reads only up to format %d: run a newer kvregistry. Nothing was changed", h.Format, format)}
	}
	return nil
}
