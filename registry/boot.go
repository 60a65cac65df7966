package registry

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Boot is an engine at one moment. It is shared, and never changes.
type Boot struct {
	Summary engine.Summary
	// JSON is the encoded summary.
	JSON []byte

	record *record
	roster
	// tag is the summary's part of an ETag.
	tag string
	// shape is a digest of all that a plan depends on.
	shape digest
	// shelf holds the cached lookups. It is nil when there can be none.
	shelf  *shelf
	downAt time.Time
	// dpSpans gives the DP ranks of each engine id, worked out on first use.
	dpSpans func() map[string][2]int
}

// roster is what a set of leases adds up to.
type roster struct {
	members   []*member // in rank order
	missing   []engine.Rank
	replicas  []engine.Replica
	hosts     []string
	engineIDs []string
	version   string
	leases    int
	unready   bool
}

// muster adds up the holdings of one boot.
func muster(spec *engine.Spec, holdings iter.Seq[*holding]) roster {
	var r roster
	slots := make([]*member, spec.Parallel.Size())
	for h := range holdings {
		r.leases++
		r.unready = r.unready || !h.Ready
		for i := range h.Members {
			m := &h.Members[i]
			if !spec.Parallel.Contains(m.Rank) {
				continue
			}
			// A rank has two holders only while the older one's lapse is in its grace.
			if slot := &slots[spec.Parallel.Index(m.Rank)]; *slot == nil || (*slot).holding.revision < h.revision {
				*slot = m
			}
		}
	}
	sum := sha256.New()
	r.members = slots[:0]
	for i, m := range slots {
		if m == nil {
			if rank := spec.Parallel.RankAt(i); spec.Needs(rank) {
				r.missing = append(r.missing, rank)
			}
			continue
		}
		r.members = append(r.members, m)
		sum.Write(m.Digest[:])
		if n := len(r.replicas); n == 0 || r.replicas[n-1].DP != m.Rank.DP {
			r.replicas = append(r.replicas, engine.Replica{DP: m.Rank.DP, EngineID: m.EngineID, Host: m.Host, Ports: m.Ports})
		}
		r.hosts, r.engineIDs = appendNew(r.hosts, m.Host), appendNew(r.engineIDs, m.EngineID)
	}
	r.hosts, r.engineIDs = distinct(r.hosts), distinct(r.engineIDs)
	r.version = digest(sum.Sum(nil)).short()
	return r
}

// appendNew skips the runs of equal values that neighbouring ranks have.
func appendNew(list []string, s string) []string {
	if s == "" || len(list) > 0 && list[len(list)-1] == s {
		return list
	}
	return append(list, s)
}

func distinct(list []string) []string {
	slices.Sort(list)
	return slices.Compact(list)
}

// derive works out an engine's state from its record and its live holdings.
func derive(at ref, rec *record, r roster, endpointTaken bool) *Boot {
	b := &Boot{record: rec, roster: r, Summary: engine.Summary{
		Namespace: at.namespace, Name: at.name,
		BootID: rec.Boot.BootID, Generation: rec.Boot.Generation, StartedAt: rec.Boot.StartedAt,
		Spec: rec.Spec, Version: r.version, Replicas: r.replicas, Hosts: r.hosts,
	}}
	s := &b.Summary
	if rec.Drain != nil {
		s.Drain = &rec.Drain.Drain
	}
	switch {
	case r.leases == 0:
		s.State, s.Reason = engine.Down, cmp.Or(rec.Boot.Reason, engine.ReasonExpired)
		s.Version, s.Replicas, s.Hosts, b.engineIDs = rec.Version, rec.Replicas, rec.Boot.Hosts, rec.Boot.EngineIDs
	case len(r.missing) > 0:
		s.State, s.Missing = engine.Incomplete, r.missing
	case rec.Drain != nil:
		s.State, s.Reason = engine.Draining, rec.Drain.Reason
	case endpointTaken:
		s.State, s.Reason = engine.Unready, engine.ReasonEndpointTaken
	case r.unready:
		s.State = engine.Unready
	default:
		s.State = engine.Ready
	}
	if slices.ContainsFunc(b.engineIDs, rec.hadEngineID) {
		s.Warnings = []string{engine.WarningEngineIDReused}
	}
	b.dpSpans = sync.OnceValue(func() map[string][2]int { return spansOf(b.members) })
	b.JSON = marshal(s)
	b.tag = digestOf(b.JSON).short()
	return b
}

// inherit keeps what still holds of the engine's previous state.
func (b *Boot) inherit(old *Boot, now time.Time) {
	same := old != nil && old.Summary.BootID == b.Summary.BootID
	if same {
		b.shape = old.shape
	} else {
		spec := b.Summary.Spec
		spec.Endpoint, spec.Labels, spec.Bootstrap = "", nil, nil
		b.shape = digestOf(marshal(&spec))
	}
	switch {
	case b.Summary.State == engine.Incomplete:
	case b.Summary.State != engine.Down:
		if b.shelf = new(shelf); same && old.shelf != nil && old.version == b.version {
			b.shelf = old.shelf
		}
	case !b.record.Boot.EndedAt.IsZero():
		b.downAt = b.record.Boot.EndedAt
	case same && old.Summary.State == engine.Down:
		b.downAt = old.downAt
	default:
		b.downAt = now.UTC().Truncate(time.Millisecond)
	}
}

func (b *Boot) sameSummary(old *Boot) bool { return old != nil && bytes.Equal(old.JSON, b.JSON) }

// supersededBy returns the boot's last word.
func (b *Boot) supersededBy(successor string) *Boot {
	s := b.Summary
	if s.State == engine.Incomplete && len(b.record.Replicas) >= len(s.Replicas) {
		s.Version, s.Replicas, s.Hosts = b.record.Version, b.record.Replicas, b.record.Boot.Hosts
	}
	s.State, s.Reason, s.SupersededBy, s.Missing = engine.Down, engine.ReasonSuperseded, successor, nil
	return &Boot{Summary: s, JSON: marshal(&s)}
}

// member returns the worker of a rank, or nil.
func (b *Boot) member(rank engine.Rank) *member {
	p := b.Summary.Parallel
	i, found := slices.BinarySearchFunc(b.members, p.Index(rank), func(m *member, index int) int {
		return p.Index(m.Rank) - index
	})
	if !found {
		return nil
	}
	return b.members[i]
}
