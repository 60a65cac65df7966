package registry

import (
	"cmp"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// subscribedBytes is about the memory of one subscribed name, in the watcher and in the index.
const subscribedBytes = 256

// subscription is the engines that one watcher follows. The watcher's lock guards it.
type subscription struct {
	engine.Subscription
	filter *Filter
	// named are followed until the watcher ends. Each has the last change that the watcher already knows of it.
	named map[string]uint64
	// live has the engines that count towards MaxPeers, named or not, and whether they are of Self's model.
	live  map[string]bool
	count map[bool]int
	model string
}

func newSubscription(request engine.Subscription, f *Filter) *subscription {
	sub := &subscription{Subscription: request, filter: f, named: make(map[string]uint64, len(request.Engines))}
	for _, name := range request.Engines {
		sub.named[name] = 0
	}
	sub.Engines = nil
	return sub
}

// snapshotNames returns the engines that a snapshot needs, or nil for all.
func (sub *subscription) snapshotNames() []string {
	if sub == nil || sub.MaxPeers > 0 {
		return nil
	}
	return slices.AppendSeq([]string{}, maps.Keys(sub.named))
}

// pick starts afresh from a snapshot's engines, and returns those that are followed.
func (sub *subscription) pick(boots []*view.Boot) (picked []*view.Boot) {
	if sub.MaxPeers == 0 {
		return boots
	}
	type candidate struct {
		boot  *view.Boot
		order uint64
	}
	// The named come first, and second those that the watcher had before.
	const first, second = 0, 1
	var candidates []candidate
	seed := crc32.ChecksumIEEE([]byte(sub.Self))
	for _, b := range boots {
		s := &b.Summary
		if s.Name == sub.Self {
			sub.model = s.Model.Name
		}
		_, named := sub.named[s.Name]
		switch _, had := sub.live[s.Name]; {
		case named:
			candidates = append(candidates, candidate{b, first})
		case had:
			candidates = append(candidates, candidate{b, second})
		case s.State != engine.Down && sub.filter.fitsSpec(&s.Spec):
			const mixer = 0x9e3779b97f4a7c15 // A checksum alone would order the names alike for every seed.
			candidates = append(candidates, candidate{b, max(uint64(seed^crc32.ChecksumIEEE([]byte(s.Name)))*mixer, second+1)})
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.order, b.order) })
	sub.live, sub.count = map[string]bool{}, map[bool]int{}
	for _, next := range candidates {
		if s := &next.boot.Summary; sub.follows(s) || next.order == second && s.State == engine.Down {
			picked = append(picked, next.boot)
		}
	}
	return picked
}

// wants reports whether the watcher gets an event about an engine, which is part of the given change.
func (sub *subscription) wants(s *engine.Summary, seq uint64) bool {
	known, named := sub.named[s.Name]
	if sub.MaxPeers == 0 || seq <= known {
		return named && seq > known
	}
	return sub.follows(s)
}

// follows keeps the count of MaxPeers, given the latest news of an engine.
func (sub *subscription) follows(s *engine.Summary) bool {
	if s.Name == sub.Self {
		sub.model = s.Model.Name
	}
	_, named := sub.named[s.Name]
	sameModel, had := sub.live[s.Name]
	switch {
	case had && s.State == engine.Down:
		sub.count[sameModel]--
		delete(sub.live, s.Name)
	case had || s.State == engine.Down || !sub.filter.fitsSpec(&s.Spec):
	case named || sub.count[s.Model.Name == sub.model] < sub.MaxPeers:
		sub.count[s.Model.Name == sub.model]++
		sub.live[s.Name] = s.Model.Name == sub.model
		return true
	}
	return named || had
}
