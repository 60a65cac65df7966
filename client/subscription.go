package client

import (
	"maps"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// reopenDelay lets the lookups of one burst share a new watch.
	reopenDelay = 50 * time.Millisecond
	// spareNames is how many unused engines a subscription may keep before the watch is reopened.
	spareNames = 64
)

// subscription is the engines that the cache's watch follows. The server adds those of a lookup
// that names the watch. Where it cannot, as when the lookup went to another replica, the
// cache opens a new watch, whose snapshot tells all that happened meanwhile.
type subscription struct {
	// id may be sent with a lookup once open is set. Until its snapshot, the watch can still move to another replica.
	id   string
	open bool
	// names is nil if the cache needs too many, and the watch follows the whole namespace.
	names    map[string]bool
	outdated bool
	reopen   func()
}

// nextWatch is the table's way to ask what its next connection should follow.
func (p *PeerCache) nextWatch(reopen func()) watchQuery {
	p.mu.Lock()
	defer p.mu.Unlock()
	names := maps.Clone(p.askers)
	for name := range p.current {
		names[name] = true
	}
	p.subscription = subscription{id: uuid.NewString(), names: names, reopen: reopen}
	if len(names) > engine.MaxSubscribed {
		p.subscription.names = nil
		return watchQuery{lean: true}
	}
	named := &engine.Subscription{ID: p.subscription.id, Engines: slices.Sorted(maps.Keys(names))}
	return watchQuery{subscription: named, lean: true}
}

// opened notes that the watch has given an event.
func (p *PeerCache) opened() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.subscription.open && p.subscription.outdated {
		time.AfterFunc(reopenDelay, p.subscription.reopen)
	}
	p.subscription.open = true
}

// The methods below need p.mu.

// watchID returns what a lookup may name as its watch.
func (s *subscription) watchID() string {
	if !s.open || s.names == nil {
		return ""
	}
	return s.id
}

// subscribe adds an answer's engines. watchedBy is the id of the watch that the server added them to, if any.
func (p *PeerCache) subscribe(watchedBy string, names ...string) {
	s := &p.subscription
	if s.names == nil || s.outdated {
		return
	}
	for _, name := range names {
		if name != "" && !s.names[name] {
			s.names[name], s.outdated = true, watchedBy != s.id
		}
	}
	s.outdated = s.outdated || len(s.names) > 2*(len(p.current)+len(p.askers))+spareNames
	if s.outdated && s.open {
		time.AfterFunc(reopenDelay, s.reopen)
	}
}
