package engine

import (
	"cmp"
	"fmt"
	"strings"
	"time"
)

// The bounds of a lease's TTL, in seconds. etcd grants nothing under 2.
const (
	MinTTL     = 2
	DefaultTTL = 10
	MaxTTL     = 300
)

// RenewalInterval is the longest that the clients wait between two renewals of a lease.
func RenewalInterval(ttl time.Duration) time.Duration { return min(ttl/3, 3*time.Second) }

// The bounds of the texts in a summary.
const (
	// MaxReason is the length of an operator's reason in characters, and of an engine's reason or warning in bytes.
	MaxReason = 512
	// MaxWarnings is how many warnings a lease may have, and how many of all leases' a summary shows.
	MaxWarnings = 8
)

const (
	maxPort = 65535
	// maxExact is the largest integer that every JSON reader keeps exact.
	maxExact = 1<<53 - 1
	// maxAgeMS is a century.
	maxAgeMS = 100 * 365.25 * 24 * 3600 * 1000
)

// Registration declares everything that one lease holds. Its spec is fixed for the boot,
// and needs a role and a model's name unless it is provisional.
type Registration struct {
	// BootID is shared by all the processes of one boot.
	BootID string `json:"boot_id" schema:"UUID"`
	// Lease is a UUID that the process picks and keeps secret.
	Lease string `json:"lease" schema:"UUID"`
	// TTLSeconds is fixed at the lease's first registration.
	TTLSeconds int `json:"ttl_seconds,omitzero" jsonschema:"minimum=2,maximum=300,default=10"`
	// Generation is sent back when republishing, so that boots keep their
	// order after etcd has lost its data.
	Generation int64 `json:"generation,omitzero" jsonschema:"minimum=0,maximum=9007199254740991"`
	// Seq rises with each change; a lower one than stored changes nothing.
	Seq int64 `json:"seq,omitzero" jsonschema:"minimum=0,maximum=9007199254740991"`
	// Ready says that the engine can serve. It is true when absent.
	Ready *bool `json:"ready,omitzero" jsonschema:"default=true"`
	// UnreadyReason becomes the summary's reason while Ready is false.
	UnreadyReason string `json:"unready_reason,omitzero" jsonschema:"maxLength=512"`
	// Warnings join the summary's for as long as the lease lives.
	Warnings []string `json:"warnings,omitempty" jsonschema:"maxItems=8,maxLength=512"`
	// Unreachable are the ready peers that the holder cannot connect to. They become a finding, and change no state.
	Unreachable []Unreachable `json:"unreachable,omitempty" jsonschema:"maxItems=16"`
	// WatchesWork promises that the holder sets IdleForDrain when a draining engine has no work left.
	WatchesWork bool `json:"watches_work,omitzero"`
	// IdleForDrain is the draining_since of the drain that the engine has finished its work for.
	IdleForDrain time.Time `json:"idle_for_drain,omitzero"`
	// Provisional makes the spec a suggestion, which may lack a role and a model and has no
	// workers. It stands until a registration without the mark fixes the boot's spec, and
	// never conflicts with that one. A boot is incomplete while all its leases are provisional.
	Provisional bool `json:"provisional,omitzero"`
	// AgeMS is how long ago the boot began, by a monotonic clock. A boot that gives it
	// does not take the name from a younger one that holds a live lease.
	AgeMS int64 `json:"age_ms,omitzero" jsonschema:"minimum=0,maximum=3155760000000"`
	// Node is the machine that holds the lease.
	Node *Node `json:"node,omitzero"`
	// Drain is the one in the last reply, sent back when republishing. If etcd has lost the boot, the boot returns drained.
	Drain *Drain `json:"drain,omitzero"`
	// Cordon is sent back as Drain is. It then holds for this boot alone, until the host is uncordoned.
	Cordon *Cordon `json:"cordon,omitzero"`
	Spec
	// Workers are the ranks that the lease holds.
	Workers []Worker `json:"workers,omitempty"`
}

// Limits bound one registration. A zero field means its default.
type Limits struct {
	// Workers is the most ranks in an engine. The default is 4,096.
	Workers int
	// Addresses is the most KV base addresses of a worker. The default is 4,096.
	Addresses int
	// PayloadBytes is the largest payload of a worker. The default is 8 MiB.
	PayloadBytes int
	// Depth is the deepest nesting of JSON. The default is 32.
	Depth int
}

// WithDefaults returns l with its zero fields filled in.
func (l Limits) WithDefaults() Limits {
	return Limits{
		Workers:      cmp.Or(l.Workers, 4096),
		Addresses:    cmp.Or(l.Addresses, 4096),
		PayloadBytes: cmp.Or(l.PayloadBytes, 8<<20),
		Depth:        cmp.Or(l.Depth, 32),
	}
}

// Normalize fills in defaults, and brings ids, hosts and the spec to their
// canonical form, in place. It returns CodeInvalid or CodeTooLarge for the
// first field that is wrong.
func (r *Registration) Normalize(limits Limits) (err error) {
	limits = limits.WithDefaults()
	r.BootID, err = ParseUUID("boot_id", r.BootID)
	if err != nil {
		return err
	}
	r.Lease, err = ParseUUID("lease", r.Lease)
	if err != nil {
		return err
	}
	if r.Lease == r.BootID {
		return Errorf(CodeInvalid,
			"lease equals boot_id %s: the boot id is public and the lease is a secret, so generate two UUIDs",
			r.BootID)
	}
	r.TTLSeconds = cmp.Or(r.TTLSeconds, DefaultTTL)
	if err := firstError(
		checkRange("ttl_seconds", r.TTLSeconds, MinTTL, MaxTTL),
		checkRange("generation", r.Generation, 0, maxExact),
		checkRange("seq", r.Seq, 0, maxExact),
		checkRange("age_ms", r.AgeMS, 0, maxAgeMS),
		r.normalizeStatus(),
		r.normalizePlace(),
		r.normalize(limits, r.Provisional),
	); err != nil {
		return err
	}
	return r.normalizeWorkers(limits)
}

func (r *Registration) normalizeStatus() error {
	r.UnreadyReason = strings.TrimSpace(r.UnreadyReason)
	if r.UnreadyReason == ReasonEndpointTaken {
		return invalid("unready_reason", r.UnreadyReason, "only the registry gives that reason")
	}
	if len(r.Warnings) > MaxWarnings {
		return Errorf(CodeInvalid, "warnings has %d entries: want at most %d", len(r.Warnings), MaxWarnings)
	}
	for _, warning := range r.Warnings {
		if err := checkLength("an entry of warnings", warning, MaxReason); err != nil {
			return err
		}
	}
	return firstError(checkLength("unready_reason", r.UnreadyReason, MaxReason), normalizeUnreachable(r.Unreachable))
}

// normalizePlace checks where the lease runs, and what has kept it out of routing there.
func (r *Registration) normalizePlace() error {
	var node, drain, cordon error
	if r.Node != nil {
		node = r.Node.normalize()
	}
	if r.Drain != nil {
		drain = within("drain", checkRequested(r.Drain.Reason, r.Drain.By, r.Drain.At))
	}
	if r.Cordon != nil {
		cordon = within("cordon", r.Cordon.normalize())
	}
	return firstError(node, drain, cordon)
}

func (r *Registration) normalizeWorkers(limits Limits) error {
	if r.Provisional && len(r.Workers) > 0 {
		return invalid("provisional", true, "ranks need a fixed spec, but workers has %d", len(r.Workers))
	}
	if len(r.Workers) > limits.Workers {
		return OverLimit(CodeTooLarge, LimitWorkers, "workers has %d entries, over the limit of %d", len(r.Workers), limits.Workers)
	}
	if r.Workerless && len(r.Workers) > 0 {
		return invalid("workerless", true, "a workerless engine publishes no ranks, but workers has %d", len(r.Workers))
	}
	seen := make(map[Rank]int, len(r.Workers))
	for i := range r.Workers {
		w := &r.Workers[i]
		field := fmt.Sprintf("workers[%d]", i)
		if err := w.normalize(field, r.Parallel, limits); err != nil {
			return err
		}
		if first, twice := seen[w.Rank]; twice {
			return invalid(field+".rank", w.Rank, "workers[%d] has the same rank", first)
		}
		seen[w.Rank] = i
	}
	return nil
}

func (w *Worker) normalize(field string, p Parallel, limits Limits) (err error) {
	for _, axis := range [...]struct {
		name       string
		rank, size int
	}{{"dp", w.Rank.DP, p.DP}, {"pp", w.Rank.PP, p.PP}, {"tp", w.Rank.TP, p.TP}, {"pcp", w.Rank.PCP, p.PCP}} {
		if axis.rank < 0 || axis.rank >= axis.size {
			return invalid(field+".rank."+axis.name, axis.rank, "want 0 to %d, as parallel.%s is %d", axis.size-1, axis.name, axis.size)
		}
	}
	w.Host, err = parseHost(field+".host", w.Host)
	if err != nil {
		return err
	}
	if len(w.Ports) == 0 || len(w.Ports) > 16 {
		return Errorf(CodeInvalid, `%s.ports has %d entries: want 1 to 16, such as {"side_channel": 5600}`, field, len(w.Ports))
	}
	for name, port := range w.Ports {
		if err := firstError(CheckName("a name in "+field+".ports", name), checkRange(field+".ports."+name, port, 1, maxPort)); err != nil {
			return err
		}
	}
	if n := max(len(w.KVBaseAddrs), len(w.BlockLens)); n > limits.Addresses {
		return OverLimit(CodeTooLarge, LimitAddresses,
			"%s has %d kv_base_addrs or block_lens, over the limit of %d",
			field, n, limits.Addresses)
	}
	for i, n := range w.BlockLens {
		if n < 0 || n > maxExact {
			return checkRange(fmt.Sprintf("%s.block_lens[%d]", field, i), n, 0, maxExact)
		}
	}
	if len(w.Payload) > limits.PayloadBytes {
		return OverLimit(CodeTooLarge, LimitPayloadBytes,
			"%s.payload has %d bytes, over the limit of %d",
			field, len(w.Payload), limits.PayloadBytes)
	}
	return firstError(
		checkIdentifier(field+".engine_id", w.EngineID, 256),
		checkRange(field+".memory_epoch", w.MemoryEpoch, 0, maxExact),
	)
}

// CheckRemote refuses a normalized registration that names a loopback host.
// It is for one that came from another machine, where peers would dial themselves.
func (r *Registration) CheckRemote() error {
	const why = "peers on other machines cannot dial a loopback host; give this machine's address"
	for i := range r.Workers {
		if host := r.Workers[i].Host; IsLoopback(host) {
			return invalid(fmt.Sprintf("workers[%d].host", i), host, why)
		}
	}
	if r.Bootstrap != nil && IsLoopback(r.Bootstrap.Host) {
		return invalid("bootstrap.host", r.Bootstrap.Host, why)
	}
	if addr, ok := r.EndpointAddress(); ok && IsLoopback(addr.Host) {
		return invalid("endpoint", r.Endpoint, why)
	}
	return nil
}

// DrainRequest is the optional body of a drain or an undrain.
type DrainRequest struct {
	// BootID, if given, must be the current boot.
	BootID string `json:"boot_id,omitzero" schema:"UUID"`
	// Reason is shown to operators.
	Reason string `json:"reason,omitzero" jsonschema:"maxLength=512"`
	// Sticky makes the drain outlive the boot.
	Sticky bool `json:"sticky,omitzero"`
	// Replaces is the "at" of the drain that the caller saw, or "none". If it is given
	// and the drain has changed since, the request is refused with CodeVersionChanged.
	Replaces string `json:"replaces,omitzero"`
}

// NoDrain is the Replaces of a caller that saw no drain.
const NoDrain = "none"

// Normalize checks the request and makes its boot id canonical.
func (d *DrainRequest) Normalize() (err error) {
	if d.BootID != "" {
		d.BootID, err = ParseUUID("boot_id", d.BootID)
		if err != nil {
			return err
		}
	}
	if _, err := time.Parse(time.RFC3339, d.Replaces); err != nil && d.Replaces != "" && d.Replaces != NoDrain {
		return invalid("replaces", d.Replaces, "want the `at` of a drain, or %q", NoDrain)
	}
	d.Reason = strings.TrimSpace(d.Reason)
	return checkReason(d.Reason)
}

// EvictRequest says which boot to evict, and why.
type EvictRequest struct {
	// BootID, if given, must be the current boot.
	BootID string
	Reason string
}

// Normalize checks the request and makes its boot id canonical.
func (e *EvictRequest) Normalize() error {
	same := DrainRequest{BootID: e.BootID, Reason: e.Reason}
	err := same.Normalize()
	e.BootID, e.Reason = same.BootID, same.Reason
	return err
}

func checkRange[N int | int64](field string, n, least, most N) error {
	if n < least || n > most {
		return invalid(field, n, "want %d to %d", least, most)
	}
	return nil
}
