package client

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

// spareNames is how many unused engines a connection may follow before it is reopened without them.
const spareNames = 64

// Neighbours are the engines that a table follows before anyone names them: up to Max live
// engines of Self's model, and as many of other models. An empty Role selects every role.
type Neighbours struct {
	Self string
	Role engine.Role
	Max  int
}

func (n Neighbours) covers(other Neighbours) bool {
	return other.Max == 0 || n.Max >= other.Max && (n.Role == "" || n.Role == other.Role)
}

// subscription is what a table should follow, and what its connection does follow. The table's lock guards it.
type subscription struct {
	// names and neighbours count the callers that want each.
	names      map[string]int
	neighbours map[Neighbours]int
	conn       *connection
}

// connection is the subscription of one watch.
type connection struct {
	id string
	// names is nil if the watch follows the whole namespace. A name is true if the server has promised an event for it.
	names      map[string]bool
	neighbours Neighbours
	// server is empty until the snapshot, since the watch can still move to another replica.
	server string
	// wasFull says that the server may have left neighbours out.
	wasFull bool
	// extending is set while a request adds names, and once the connection is being replaced.
	extending bool
	reopen    func()
}

// Follow makes a table that has Engines also follow the given names and neighbours, at least until release.
// It returns at once. A table with neighbours keeps every engine for as long as that engine lives.
func (t *Table) Follow(n Neighbours, names ...string) (release func()) {
	names = slices.Clone(names)
	count := func(delta int) {
		t.mu.Lock()
		defer t.mu.Unlock()
		for _, name := range names {
			addCount(t.subscription.names, name, delta)
		}
		if n.Max > 0 {
			addCount(t.subscription.neighbours, n, delta)
		}
		if delta > 0 && (n.Max > 0 || slices.ContainsFunc(names, t.lacks)) {
			t.extend()
		}
	}
	count(1)
	return sync.OnceFunc(func() { count(-1) })
}

// WaitFor returns once the table shows what was given to Follow, or with the reason why the watch is broken.
func (t *Table) WaitFor(ctx context.Context, n Neighbours, names ...string) error {
	if err := t.awaitShown(ctx, n, names); err != nil {
		return err
	}
	return t.Status().Err
}

// awaitShown is WaitFor, but a broken watch is no error.
func (t *Table) awaitShown(ctx context.Context, n Neighbours, names []string) error {
	return t.await(ctx, t.client.timeout, func() bool { return t.status.Err != nil || t.showsAll(n, names) })
}

func addCount[K comparable](counts map[K]int, key K, delta int) {
	counts[key] += delta
	if counts[key] == 0 {
		delete(counts, key)
	}
}

// subscribe begins a connection, and returns what it follows. Calling reopen must end it for another.
func (t *Table) subscribe(reopen func()) watchQuery {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.announce()
	c := &connection{id: uuid.NewString(), neighbours: t.wantedNeighbours(), reopen: reopen}
	t.subscription.conn = c
	if t.options.Engines == nil {
		return watchQuery{filter: t.options.Filter, lean: t.options.Lean}
	}
	names := slices.Collect(maps.Keys(t.subscription.names))
	if c.neighbours.Max > 0 {
		names = slices.AppendSeq(append(names, c.neighbours.Self), maps.Keys(t.fleet.Live))
	}
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	if len(names) > engine.MaxSubscribed && len(t.options.Engines) == 0 {
		return watchQuery{lean: t.options.Lean}
	}
	c.names = make(map[string]bool, len(names))
	for _, name := range names {
		c.names[name] = false
	}
	return watchQuery{
		filter: Filter{Role: c.neighbours.Role}, lean: t.options.Lean,
		subscription: &engine.Subscription{ID: c.id, Engines: names, MaxPeers: c.neighbours.Max, Self: c.neighbours.Self},
	}
}

// The methods below need t.mu.

// wantedNeighbours joins those of all callers. Between two callers, the last connection's stay.
func (t *Table) wantedNeighbours() (all Neighbours) {
	if len(t.subscription.neighbours) == 0 {
		return t.subscription.conn.neighbours
	}
	for n := range t.subscription.neighbours {
		if all.Max == 0 {
			all = n
		}
		all.Self, all.Max = min(all.Self, n.Self), max(all.Max, n.Max)
		if all.Role != n.Role {
			all.Role = ""
		}
	}
	return all
}

// lacks reports whether the latest connection would miss a change of the engine.
func (t *Table) lacks(name string) bool {
	c := t.subscription.conn
	_, named := c.names[name]
	return c.names != nil && !named && (c.neighbours.Max == 0 || t.fleet.Live[name] == nil)
}

// lacksNeighbours reports whether only a new snapshot can show the given neighbours.
func (t *Table) lacksNeighbours(n Neighbours) bool {
	c := t.subscription.conn
	return c.names != nil && (!c.neighbours.covers(n) || n.Max > 0 && c.wasFull && len(t.fleet.Live) < c.neighbours.Max)
}

// showsAll reports whether the table has heard what the server knows of these engines.
func (t *Table) showsAll(n Neighbours, names []string) bool {
	c := t.subscription.conn
	return c.server != "" && !t.lacksNeighbours(n) && !slices.ContainsFunc(names, func(name string) bool {
		return t.lacks(name) || c.names[name] && t.fleet.Known(name) == nil
	})
}

// applied notes an event of the connection.
func (t *Table) applied(e servedEvent) {
	c := t.subscription.conn
	c.wasFull = len(t.fleet.Live) >= c.neighbours.Max || c.wasFull && e.Type != engine.EventSnapshot
	if c.server == "" || e.Type == engine.EventDown && t.subscription.names[e.Engine.Name] > 0 {
		c.server = e.server
		t.extend()
	}
}

// extend brings an open connection in line with what is wanted.
func (t *Table) extend() {
	c := t.subscription.conn
	if c.server == "" || c.names == nil || c.extending || t.ctx.Err() != nil {
		return
	}
	var missing []string
	for name := range t.subscription.names {
		if t.lacks(name) {
			missing = append(missing, name)
		}
	}
	needed := len(t.subscription.names)
	if c.neighbours.Max > 0 {
		needed += len(t.fleet.Live)
	}
	switch {
	case len(t.subscription.neighbours) > 0 && t.lacksNeighbours(t.wantedNeighbours()), len(c.names) > 2*needed+spareNames:
		c.extending = true
		c.reopen()
	case len(missing) > 0:
		c.extending = true
		server := c.server
		t.running.Go(func() { t.addNames(c, server, missing) })
	}
}

// addNames asks the connection's own server to add names. If that fails, as when a load balancer
// takes the request to another replica, a new connection's snapshot shows them. It takes t.mu.
func (t *Table) addNames(c *connection, server string, names []string) {
	req := t.client.write(http.MethodPost, t.client.path("/subscriptions/"+c.id), engine.Names{Engines: names})
	req.timeout = min(req.timeout, 2*readHedgeDelay)
	known, err := decodeValue[engine.Names](t.client.attempt(t.ctx, server, req))
	if err != nil {
		c.reopen()
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range names {
		c.names[name] = false
	}
	for _, name := range known.Engines {
		c.names[name] = true
	}
	c.extending = false
	t.extend()
	t.announce()
}
