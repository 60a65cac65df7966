package view

import (
	"cmp"
	"crypto/sha256"
	"iter"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// maxListedMissing is how many missing ranks the view keeps. An engine can declare
// thousands of ranks in a few bytes, so the rest are worked out when they are asked for.
const maxListedMissing = 64

// RankSet is what the leases of one boot add up to.
type RankSet struct {
	Workers []*store.WorkerMeta // in rank order
	// Missing has the first maxListedMissing of MissingCount ranks.
	Missing      []engine.Rank
	MissingCount int
	Replicas     []engine.Replica
	// Hosts and EngineIDs are distinct and sorted.
	Hosts, EngineIDs []string
	Version          string
	Leases           int
	notes
}

// BuildRankSet adds up the leases of one boot.
func BuildRankSet(spec *engine.Spec, leases iter.Seq[*store.LeaseRecord]) RankSet {
	var r RankSet
	slots := make([]*store.WorkerMeta, spec.Parallel.Size())
	for l := range leases {
		r.Leases++
		r.add(l)
		for i := range l.Workers {
			w := &l.Workers[i]
			if !spec.Parallel.Contains(w.Rank) {
				continue
			}
			// A rank has two leases only during the older one's grace.
			if slot := &slots[spec.Parallel.Index(w.Rank)]; *slot == nil || (*slot).Lease.Revision < l.Revision {
				*slot = w
			}
		}
	}
	sum := sha256.New()
	// A copy, as the slots take memory for ranks that nobody has sent.
	r.Workers = append(r.Workers, slices.DeleteFunc(slots, func(w *store.WorkerMeta) bool { return w == nil })...)
	for rank := range missingRanks(spec, r.Workers) {
		r.MissingCount++
		if r.MissingCount <= maxListedMissing {
			r.Missing = append(r.Missing, rank)
		}
	}
	for _, w := range r.Workers {
		sum.Write(w.Digest[:])
		if n := len(r.Replicas); n == 0 || r.Replicas[n-1].DP != w.Rank.DP {
			r.Replicas = append(r.Replicas, engine.Replica{DP: w.Rank.DP, EngineID: w.EngineID, Host: w.Host, Ports: w.Ports})
		}
		r.Hosts, r.EngineIDs = appendNew(r.Hosts, w.Host), appendNew(r.EngineIDs, w.EngineID)
	}
	r.Hosts, r.EngineIDs = Distinct(r.Hosts), Distinct(r.EngineIDs)
	r.Version = store.Digest(sum.Sum(nil)).Short()
	return r
}

// missingRanks yields the ranks that the spec needs and the workers, which are in rank order, lack.
func missingRanks(spec *engine.Spec, workers []*store.WorkerMeta) iter.Seq[engine.Rank] {
	return func(yield func(engine.Rank) bool) {
		next := 0
		for i := range spec.Parallel.Size() {
			if next < len(workers) && spec.Parallel.Index(workers[next].Rank) == i {
				next++
			} else if rank := spec.Parallel.RankAt(i); spec.Needs(rank) && !yield(rank) {
				return
			}
		}
	}
}

// appendNew skips the runs of equal values that neighbouring ranks have.
func appendNew(list []string, s string) []string {
	if s == "" || len(list) > 0 && list[len(list)-1] == s {
		return list
	}
	return append(list, s)
}

// Distinct sorts a list in place, and drops repeats.
func Distinct(list []string) []string {
	slices.Sort(list)
	return slices.Compact(list)
}

// HasSorted reports whether a sorted list has s.
func HasSorted[T cmp.Ordered](list []T, s T) bool {
	_, found := slices.BinarySearch(list, s)
	return found
}
