package admission

import (
	"container/list"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// unauthenticatedPart of the connections is left to new ones, which have yet to show a token.
	unauthenticatedPart = 16
	// idleSample bounds the search for the namespace with the most idle connections.
	idleSample = 64
)

// Connections keeps the open connections within a limit. A new one takes the place of one
// that has shown no token, or that is idle. No namespace's requests can occupy them all.
type Connections struct {
	limit int

	mu   sync.Mutex
	open int
	// unauthenticated connections have not been admitted for their present request. The oldest is first.
	unauthenticated list.List
	idle            map[string]*list.List
	busy            tally
	allBusy         int64
	shed            int64
}

// Connection is in the list that it names, or else busy, or else closed.
type Connection struct {
	all   *Connections
	close func()
	// known is set once a request has been let in, and namespace is the last one's.
	known     bool
	namespace string
	busy      bool
	list      *list.List
	place     *list.Element
}

// NewConnections returns room for limit connections.
func NewConnections(limit int) *Connections {
	return &Connections{limit: limit, idle: map[string]*list.List{}, busy: tally{}}
}

// Counts returns the open connections, and how many were closed to make room.
func (cs *Connections) Counts() (open int, shed int64) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return cs.open, cs.shed
}

// Open takes in a new connection. At the limit it closes one, which may be this one.
func (cs *Connections) Open(closeIt func()) *Connection {
	c := &Connection{all: cs, close: closeIt}
	var victim *Connection
	cs.mu.Lock()
	cs.open++
	c.join(&cs.unauthenticated)
	if cs.open > cs.limit {
		victim = cs.evictionCandidate()
		victim.leave()
		cs.open--
		cs.shed++
	}
	cs.mu.Unlock()
	if victim != nil {
		victim.close()
	}
	return c
}

func (cs *Connections) evictionCandidate() *Connection {
	from := &cs.unauthenticated
	if from.Len() <= max(cs.limit/unauthenticatedPart, 1) {
		most, seen := 0, 0
		for _, idle := range cs.idle {
			if idle.Len() > most {
				from, most = idle, idle.Len()
			}
			seen++
			if seen == idleSample {
				break
			}
		}
	}
	return from.Front().Value.(*Connection)
}

// Reading notes that a request has begun to arrive.
func (c *Connection) Reading() { c.move(func() { c.join(&c.all.unauthenticated) }) }

// Idle notes that a reply has been sent.
func (c *Connection) Idle() {
	c.move(func() {
		cs := c.all
		if !c.known {
			c.join(&cs.unauthenticated)
			return
		}
		if cs.idle[c.namespace] == nil {
			cs.idle[c.namespace] = list.New()
		}
		c.join(cs.idle[c.namespace])
	})
}

// Closed gives the connection's place back.
func (c *Connection) Closed() { c.move(func() { c.all.open-- }) }

// admit lets an authorized request keep its connection until Idle, or returns CodeRateLimited.
// An urgent one is never refused; beyond the namespace's share it only goes without that promise.
func (c *Connection) admit(namespace string, urgent bool) (err error) {
	if c == nil {
		return nil
	}
	c.move(func() {
		cs := c.all
		c.known, c.namespace = true, namespace
		if Fits(cs.busy[namespace], 1, int64(cs.limit-cs.limit/unauthenticatedPart)-cs.allBusy) {
			c.busy = true
			cs.allBusy++
			cs.busy.add(namespace, 1)
			return
		}
		c.join(&cs.unauthenticated)
		if !urgent {
			err = engine.OverLimit(engine.CodeRateLimited, engine.LimitConnections, "this namespace has %d requests and watches open on "+
				"this replica, its share of the limit of %d connections: try again or another replica, or raise the limit",
				cs.busy[namespace], cs.limit)
		}
	})
	return err
}

// move takes the connection from where it is and calls to, unless it is closed.
func (c *Connection) move(to func()) {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	if c.busy || c.list != nil {
		c.leave()
		to()
	}
}

func (c *Connection) join(l *list.List) { c.list, c.place = l, l.PushBack(c) }

func (c *Connection) leave() {
	cs := c.all
	if c.busy {
		cs.allBusy--
		cs.busy.add(c.namespace, -1)
	} else {
		c.list.Remove(c.place)
		if c.list != &cs.unauthenticated && c.list.Len() == 0 {
			delete(cs.idle, c.namespace)
		}
	}
	c.busy, c.list, c.place = false, nil, nil
}
