package socket

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// ownEngine is the agent's own name in the node's watch.
type ownEngine struct {
	name string
	// shown is set once the table has heard what the registry knows of the name.
	shown atomic.Bool
}

// Follow starts the node's watch if need be, and has it follow the agent's own engine. Call it at most once.
func (s *Server) Follow(name string) {
	own, table := &ownEngine{name: name}, s.peers.cache().Table()
	s.peers.own.Store(own)
	table.Follow(client.Neighbours{}, name)
	go func() {
		for {
			err := table.WaitFor(context.Background(), client.Neighbours{}, name)
			if err == nil || errors.Is(err, client.ErrClosed) {
				break
			}
			time.Sleep(100 * time.Millisecond)
		}
		own.shown.Store(true)
		s.changed.fire()
	}()
}

// Followed returns the latest summary of Follow's name in any state, or nil.
// current says that the watch is connected and the registry is settled.
func (s *Server) Followed() (e *engine.Summary, current bool) {
	own := s.peers.own.Load()
	if own == nil {
		return nil, false
	}
	table := s.peers.cache().Table()
	current = own.shown.Load() && table.Status().Settled
	if last, known := table.Last(own.name); known {
		e = &last
	}
	return e, current
}
