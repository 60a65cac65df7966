package view

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Boot is an engine at one moment. It is shared, and never changes.
type Boot struct {
	// Summary lists at most maxListedMissing missing ranks.
	Summary engine.Summary
	Record  *store.Record
	RankSet
	// KnownEngineIDs are the engine ids of this boot and of the name's history, sorted.
	KnownEngineIDs []string
	// AllHosts is the summary's AllHosts.
	AllHosts []string
	// knownHosts adds, in canonical form, the hosts of the side channels and of the last complete set of workers. It is sorted.
	knownHosts []string
	// CacheGroup holds the cached lookups. It is nil when there can be none.
	CacheGroup *cache.Group
	// DownAt is set if the boot is down. It moves if an expired boot is evicted, as that is news to watchers.
	DownAt time.Time
	// UnfitAt is set if the boot lives and is not Fit, and this replica saw it stop being so.
	UnfitAt time.Time

	// The rest is worked out on first use, which keeps it from running under the view's lock.
	encodings
	specOnce, spansOnce sync.Once
	specDigest          store.Digest
	dpSpans             map[string][2]int
}

// newBoot works out an engine's state from its record and its live leases.
func newBoot(at store.Ref, record *store.Record, ranks RankSet, cordons map[string]*engine.Cordon, endpointHolder string) *Boot {
	b := &Boot{Record: record, RankSet: ranks, Summary: engine.Summary{
		Namespace: at.Namespace, Name: at.Name,
		BootID: record.Boot.BootID, Generation: record.Boot.Generation, StartedAt: record.Boot.StartedAt,
		Provisional: record.Provisional, Spec: record.Spec, Version: ranks.Version, Replicas: ranks.Replicas, Hosts: ranks.Hosts,
	}}
	s := &b.Summary
	if record.Drain != nil {
		s.Drain = &record.Drain.Drain
	}
	if ranks.Leases == 0 {
		s.Version, s.Replicas, s.Hosts, b.EngineIDs = record.Version, record.Replicas, record.Boot.Hosts, record.Boot.EngineIDs
		s.Nodes = record.Nodes
	} else {
		s.EndpointHolder, s.Nodes = endpointHolder, nodesOf(record.Nodes, ranks.nodes)
	}
	b.AllHosts = s.AllHosts()
	b.knownHosts = knownHosts(b)
	for _, host := range b.AllHosts {
		s.Cordon = cmp.Or(s.Cordon, cordons[host])
	}
	s.Cordon = cmp.Or(s.Cordon, record.Cordon)
	switch lost := s.LostNodes(); {
	case ranks.Leases == 0:
		s.State, s.Reason = engine.Down, cmp.Or(record.Boot.Reason, engine.ReasonExpired)
	case record.Provisional:
		s.State, s.Reason = engine.Incomplete, engine.ReasonStarting
	// A lapse alone proves nothing. But a node that is left can say that the engine no longer serves.
	case len(lost) > 0 && ranks.unreadyReason != "" && ranks.unreadyReason != engine.ReasonStarting:
		s.State, s.Reason, s.Missing = engine.Unready, ranks.unreadyReason, ranks.Missing
	case len(lost) > 0:
		s.State, s.Reason, s.Missing = engine.Incomplete, lostReason(lost), ranks.Missing
	case len(ranks.Missing) > 0 || !ranks.described:
		s.State, s.Reason, s.Missing = engine.Incomplete, ranks.unreadyReason, ranks.Missing
	case record.Drain != nil:
		s.State, s.Reason = engine.Draining, record.Drain.Reason
	case s.Cordon != nil:
		s.State, s.Reason = engine.Draining, cmp.Or(s.Cordon.Reason, engine.ReasonCordoned)
	case endpointHolder != "":
		s.State, s.Reason = engine.Unready, engine.ReasonEndpointTaken
	case ranks.unready:
		s.State, s.Reason = engine.Unready, ranks.unreadyReason
	default:
		s.State = engine.Ready
	}
	ids := slices.Concat(b.EngineIDs, record.Boot.EngineIDs)
	for _, past := range record.Past {
		ids = append(ids, past.EngineIDs...)
		if slices.ContainsFunc(past.EngineIDs, func(id string) bool { return HasSorted(b.EngineIDs, id) }) {
			s.Warnings = []string{engine.WarningEngineIDReused}
		}
	}
	b.KnownEngineIDs = Distinct(ids)
	s.Warnings = append(s.Warnings, ranks.shownWarnings()...)
	s.Work = ranks.work(s.DrainingSince())
	return b
}

func knownHosts(b *Boot) []string {
	var more []string
	add := func(host string) {
		if host := engine.CanonicalHost(host); !HasSorted(b.AllHosts, host) {
			more = append(more, host)
		}
	}
	if !slices.Equal(b.Summary.Hosts, b.Record.Boot.Hosts) {
		for _, host := range b.Record.Boot.Hosts {
			add(host)
		}
	}
	for i := range b.Summary.Nodes {
		for _, at := range b.Summary.Nodes[i].SideChannels {
			add(at.Host)
		}
	}
	if more == nil {
		return b.AllHosts
	}
	return Distinct(append(more, b.AllHosts...))
}

// Fit reports whether the boot is ready, or would be without its drain or cordon.
func (b *Boot) Fit() bool {
	return b.Summary.Complete() && !b.unready && b.Summary.EndpointHolder == ""
}

// Fault says why a live boot is not Fit.
func (b *Boot) Fault() string {
	switch s := &b.Summary; {
	case s.EndpointHolder != "":
		return s.EndpointHolder + " has taken its endpoint"
	case len(s.LostNodes()) > 0:
		return s.Reason
	case b.MissingCount > 0:
		return fmt.Sprintf("lost %d of its ranks", b.MissingCount)
	case !b.described:
		return "lost the process that registered its spec"
	default:
		return b.unreadyReason
	}
}

// inherit keeps what still holds of the engine's previous state.
func (b *Boot) inherit(old *Boot) {
	same := old != nil && old.Summary.BootID == b.Summary.BootID
	if same && b.Summary.State != engine.Down && !b.Fit() {
		b.UnfitAt = old.UnfitAt
		if old.Fit() {
			b.UnfitAt = store.Now()
		}
	}
	switch down := b.Summary.State == engine.Down; {
	case !down && !b.Summary.Complete():
	case !down && same && old.CacheGroup != nil && old.Version == b.Version:
		b.CacheGroup = old.CacheGroup
	case !down:
		b.CacheGroup = new(cache.Group)
	case !b.Record.Boot.EndedAt.IsZero():
		b.DownAt = cmp.Or(b.Record.Boot.EvictedAt, b.Record.Boot.EndedAt)
	case same && old.Summary.State == engine.Down:
		b.DownAt = old.DownAt
	default:
		b.DownAt = store.Now()
	}
}

// supersededBy returns the boot as its down event describes it.
func (b *Boot) supersededBy(successor string) *Boot {
	s := b.Summary
	if !s.Complete() && len(b.Record.Replicas) >= len(s.Replicas) {
		s.Version, s.Replicas, s.Hosts = b.Record.Version, b.Record.Replicas, b.Record.Boot.Hosts
	}
	s.State, s.Reason, s.SupersededBy, s.Missing = engine.Down, engine.ReasonSuperseded, successor, nil
	return &Boot{Summary: s}
}

// Withdrawn returns the boot as a watcher last sees it, when a change of its provisional
// spec takes it out of the watcher's filter. The reason is the one that allows a return.
func (b *Boot) Withdrawn() *Boot {
	s := b.Summary
	s.State, s.Reason = engine.Down, engine.ReasonExpired
	return &Boot{Summary: s, RankSet: b.RankSet}
}

// Ref names the engine.
func (b *Boot) Ref() store.Ref {
	return store.Ref{Namespace: b.Summary.Namespace, Name: b.Summary.Name}
}

// KnowsHost reports whether the boot runs on a canonical host, or did when it was last complete.
func (b *Boot) KnowsHost(host string) bool { return HasSorted(b.knownHosts, host) }

// SpecDigest is equal for engines that get the same plan with any peer.
func (b *Boot) SpecDigest() store.Digest {
	b.specOnce.Do(func() {
		spec := b.Summary.Spec
		spec.Endpoint, spec.Labels, spec.Bootstrap = "", nil, nil
		b.specDigest = store.DigestOf(store.Marshal(&spec))
	})
	return b.specDigest
}

// DPRankOf returns the DP rank that has an engine id, or false unless exactly one has.
func (b *Boot) DPRankOf(id string) (dp int, ok bool) {
	b.spansOnce.Do(func() {
		b.dpSpans = map[string][2]int{}
		for _, w := range b.Workers {
			span, seen := b.dpSpans[w.EngineID]
			if !seen {
				span[0] = w.Rank.DP
			}
			span[1] = w.Rank.DP
			b.dpSpans[w.EngineID] = span
		}
	})
	span, found := b.dpSpans[id]
	return span[0], found && id != "" && span[0] == span[1]
}

// Worker returns the worker of a rank, or nil.
func (b *Boot) Worker(rank engine.Rank) *store.WorkerMeta {
	p := b.Summary.Parallel
	i, found := slices.BinarySearchFunc(b.Workers, p.Index(rank), func(w *store.WorkerMeta, index int) int {
		return p.Index(w.Rank) - index
	})
	if !found {
		return nil
	}
	return b.Workers[i]
}
