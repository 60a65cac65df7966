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
	// spareNames is how many engines that it no longer needs a small cache goes on following.
	spareNames = 64
)

// choice is the engines that the cache's watch follows. The server adds those of a lookup
// that names the watch. Where it cannot, as when the lookup went to another replica, the
// cache opens a new watch, whose snapshot tells all that happened meanwhile.
type choice struct {
	// id is the watch's. It may be named once open is set: until its snapshot, it can still move to another replica.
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
	p.choice = choice{id: uuid.NewString(), names: names, reopen: reopen}
	if len(names) > engine.MaxSubscribed {
		p.choice.names = nil
		return watchQuery{lean: true}
	}
	return watchQuery{choice: &engine.Subscription{ID: p.choice.id, Engines: slices.Sorted(maps.Keys(names))}, lean: true}
}

// opened notes that the watch has given an event.
func (p *PeerCache) opened() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.choice.open && p.choice.outdated {
		time.AfterFunc(reopenDelay, p.choice.reopen)
	}
	p.choice.open = true
}

// The methods below need p.mu.

// watchID returns what a lookup may name as its watch.
func (c *choice) watchID() string {
	if !c.open || c.names == nil {
		return ""
	}
	return c.id
}

// choose makes sure that the watch follows the engines of an answer. watchedBy is the watch that the server added them to, if any.
func (p *PeerCache) choose(watchedBy string, names ...string) {
	c := &p.choice
	if c.names == nil || c.outdated {
		return
	}
	for _, name := range names {
		if name != "" && !c.names[name] {
			c.names[name], c.outdated = true, watchedBy != c.id
		}
	}
	c.outdated = c.outdated || len(c.names) > 2*(len(p.current)+len(p.askers))+spareNames
	if c.outdated && c.open {
		time.AfterFunc(reopenDelay, c.reopen)
	}
}
