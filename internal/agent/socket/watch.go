package socket

import (
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

const (
	// bookmarkInterval is inside the five seconds that a watch promises.
	bookmarkInterval = 4 * time.Second
	// backlog is how many events a rank may fall behind. Its stream then ends, and it starts again from a snapshot.
	backlog = 1024
)

type event struct {
	kind string
	data any
}

// stream queues the events of one rank's watch. It is closed to end that watch.
type stream chan event

// watch adds a rank's subscription to the table's, and relays the whole table.
// The stream ends when the table's own watch breaks, so that the rank knows that the registry is away.
func (p *peers) watch(w http.ResponseWriter, r *http.Request) error {
	var sub engine.Subscription
	if err := json.UnmarshalRead(r.Body, &sub); err != nil {
		return engine.Errorf(engine.CodeInvalid, "%v", err)
	}
	if err := sub.Normalize(); err != nil {
		return err
	}
	table := p.cache().Table()
	neighbours := client.Neighbours{Self: sub.Self, Role: engine.Role(r.URL.Query().Get("role")), Max: sub.MaxPeers}
	defer table.Follow(neighbours, sub.Engines...)()
	if err := table.WaitFor(r.Context(), neighbours, sub.Engines...); err != nil {
		return err
	}
	events, err := p.open(table, sub.Engines)
	if err != nil {
		return err
	}
	defer p.end(events)
	w.Header().Set("Content-Type", "text/event-stream")
	relay(w, r, events)
	return nil
}

func relay(w http.ResponseWriter, r *http.Request, events stream) {
	ticker := time.NewTicker(bookmarkInterval)
	defer ticker.Stop()
	var settled bool
	for {
		next, open := event{engine.EventBookmark, engine.Bookmark{Settled: settled}}, true
		select {
		case <-r.Context().Done():
			return
		case <-ticker.C:
		case next, open = <-events:
		}
		switch data := next.data.(type) {
		case engine.List:
			settled = data.Settled
		case engine.Bookmark:
			settled = data.Settled
		}
		encoded, err := json.Marshal(next.data)
		if !open || err != nil {
			return
		}
		_, _ = fmt.Fprintf(w, "event: %s\ndata: %s\n\n", next.kind, encoded) // A failed write fails the flush.
		if http.NewResponseController(w).Flush() != nil {
			return
		}
	}
}

// subscribe adds engines to the table, which keeps them while they live. Every rank's watch then has them.
func (p *peers) subscribe(w http.ResponseWriter, r *http.Request) error {
	var names engine.Names
	if err := json.UnmarshalRead(r.Body, &names); err != nil {
		return engine.Errorf(engine.CodeInvalid, "%v", err)
	}
	if err := names.Check(); err != nil {
		return err
	}
	table := p.cache().Table()
	defer table.Follow(client.Neighbours{}, names.Engines...)()
	if err := table.WaitFor(r.Context(), client.Neighbours{}, names.Engines...); err != nil {
		return err
	}
	names.Engines = slices.DeleteFunc(names.Engines, func(name string) bool {
		_, live := table.Get(name)
		return !live
	})
	return reply(w, names)
}

// open starts a stream with a snapshot, which also tells how the named engines have ended. The table
// can be one event ahead of its callbacks, and the rank then gets that event's changes a second time.
func (p *peers) open(table *client.Table, named []string) (stream, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	engines, status := table.Engines()
	if !status.Connected {
		return nil, engine.Errorf(engine.CodeUnavailable, "the agent's watch is broken: %v", status.Err)
	}
	for _, name := range named {
		last, _ := table.Last(name)
		if last.State == engine.Down && !slices.ContainsFunc(engines, func(s engine.Summary) bool { return s.Name == name }) {
			engines = append(engines, last)
		}
	}
	events := make(stream, backlog)
	events <- event{engine.EventSnapshot, engine.List{Engines: engines, Settled: status.Settled}}
	p.streams[events] = struct{}{}
	return events, nil
}

func (p *peers) end(events stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.streams, events)
}

func (p *peers) relayChange(s engine.Summary) {
	kind := engine.EventEngine
	if s.State == engine.Down {
		kind = engine.EventDown
	}
	p.broadcast(event{kind, &s}, true)
	if own := p.own.Load(); own != nil && own.name == s.Name {
		p.changed.fire()
	}
}

func (p *peers) relayStatus(status client.TableStatus) {
	p.broadcast(event{engine.EventBookmark, engine.Bookmark{Settled: status.Settled}}, status.Connected)
	if p.own.Load() != nil {
		p.changed.fire()
	}
}

// broadcast never waits for a rank. Unless connected, it ends every stream.
func (p *peers) broadcast(e event, connected bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for events := range p.streams {
		if connected && len(events) < backlog {
			events <- e
		} else {
			close(events)
			delete(p.streams, events)
		}
	}
}
