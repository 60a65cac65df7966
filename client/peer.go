package client

import (
	"cmp"
	"container/list"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// Peer is a held answer from a PeerCache. All its holders share it, so it must
// not be modified.
type Peer struct {
	// Engine is the peer as it was when fetched.
	Engine engine.Summary
	// Workers are in rank order. Their duties are zero in the answer to a lookup.
	Workers []PeerWorker

	cache *PeerCache
	boot  *cachedBoot
	key   peerKey
	bytes int64
	done  <-chan struct{}
	// askerBoot is the boot that a handshake was planned for.
	askerBoot string
	// unfollow lets go of the asker in the table.
	unfollow func()
}

// Release lets go of the peer. Call it once for each Lookup or Handshake that
// returned it.
func (p *Peer) Release() {
	p.cache.mu.Lock()
	defer p.cache.mu.Unlock()
	p.cache.release(p.boot)
}

// Done is closed when the answer has left the cache. For a held peer that means
// that its boot ended or its version changed, or that the cache was closed.
func (p *Peer) Done() <-chan struct{} { return p.done }

// The values of a Drop's Reason, besides the reasons of a down engine.
const (
	DropVersionChanged = "version_changed"
	DropCacheFull      = "cache_full"
	DropClosed         = "closed"
)

// Drop tells the user of a PeerCache to forget one boot at one version.
type Drop struct {
	// Engine is the peer as it was when last fetched. By now its name may belong
	// to a new boot, so go by BootID and Version.
	Engine engine.Summary
	// Workers are all of the peer's workers that the cache handed out, in rank order.
	Workers []engine.Worker
	// Reason is one of the Drop constants, or a reason such as engine.ReasonSuperseded.
	Reason string
}

// bootVersion names one boot at one version.
type bootVersion struct{ name, bootID, version string }

func bootVersionOf(s *engine.Summary) bootVersion { return bootVersion{s.Name, s.BootID, s.Version} }

// cachedBoot is all that the cache has of one boot at one version. It is the unit
// that is held, evicted and dropped: a connector has one set of connections to a
// peer, however many queries led to it.
type cachedBoot struct {
	summary *engine.Summary
	workers map[engine.Rank]*engine.Worker
	answers map[*Peer]bool
	holders int
	// retired is closed when the boot leaves the cache.
	retired chan struct{}
	// recency is nil once the boot is retired: out of the cache, but perhaps still held.
	recency *list.Element
	// unfollow lets go of the name in the table.
	unfollow func()
	reason   string
	// dropped is made when the callback is due, and closed when it has run.
	dropped chan struct{}
}

// canLookUp reports whether s, which may be nil, is the fetched boot and version, with all its workers.
func canLookUp(s, fetched *engine.Summary) bool {
	return s != nil && bootVersionOf(s) == bootVersionOf(fetched) && s.Complete()
}

// dropReason says why the boot leaves the cache, given s, which does not match it.
func (b *cachedBoot) dropReason(s *engine.Summary) string {
	if s != nil && s.BootID == b.summary.BootID && s.State != engine.Down {
		return DropVersionChanged
	}
	return fleet.EndOf(b.summary, s).Reason
}

func (b *cachedBoot) asDrop() Drop {
	d := Drop{Engine: *b.summary, Reason: b.reason}
	layout := b.summary.Parallel.WithDefaults()
	for _, rank := range slices.SortedFunc(maps.Keys(b.workers), func(x, y engine.Rank) int {
		return cmp.Compare(layout.Index(x), layout.Index(y))
	}) {
		d.Workers = append(d.Workers, *b.workers[rank])
	}
	return d
}
