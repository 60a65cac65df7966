package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// askTries is how often a healthy engine may fail to answer, before it is registered with what is known.
const askTries = 5

// learned is what the engine and its bootstrap server have told in one boot.
type learned struct {
	engine *stock.Engine
	// asked says that the engine has told all that it will, and askErr why that is not everything.
	asked    bool
	askErr   error
	failures int

	reader   stock.RankReader
	readerAt engine.HostPort
	reading  stock.Reading
	readErr  error
}

// learn asks a stock engine for its spec and its ranks.
func (s *server) learn(ctx context.Context, r *round, seen *observation) {
	l := &seen.learned
	switch {
	case seen.health.Err != nil || !s.canAsk():
	case !l.asked:
		s.ask(ctx, l)
		if l.asked && l.engine.Known() && s.takesWeights(nil) {
			r.weights.read(l.engine)
		}
	case l.engine.HasSwitched(ctx, s.monitor.Server):
		seen.switched = true
		return
	}
	// A bootstrap server that was not named may be another engine's, until ours has started.
	if l.asked || s.mirror != nil {
		s.readRanks(ctx, r.fixed, seen)
	}
}

// awaitsEventSources reports whether the engine must still be asked although it has a plug-in, which does not tell them.
func (s *server) awaitsEventSources(l *learned) bool { return s.engine.PublishesEvents() && !l.asked }

func (s *server) ask(ctx context.Context, l *learned) {
	var err error
	l.engine, err = s.engine.Ask(ctx, s.monitor.Server)
	l.failures++
	now, _ := s.draft(accounts{engine: l.engine, reading: l.reading})
	l.asked = err == nil || errors.Is(err, stock.ErrNeedsKey) || l.failures >= askTries && now.isWhole()
	l.askErr = nil
	if err != nil && (l.asked || l.failures >= askTries) {
		l.askErr = fmt.Errorf("part of the spec stays unknown: %w", err)
	}
}

func (s *server) readRanks(ctx context.Context, fixed *draft, seen *observation) {
	l := &seen.learned
	now, _ := s.draft(accounts{engine: l.engine, reading: l.reading})
	if fixed != nil {
		now = *fixed
	}
	if now.mirror == nil || now.spec.Bootstrap == nil {
		l.reader, l.reading, l.readErr = nil, stock.Reading{}, nil
		return
	}
	if at := *now.spec.Bootstrap; l.reader == nil || at != l.readerAt {
		server := probe.Server{Base: "http://" + net.JoinHostPort(at.Host, strconv.Itoa(at.Port))}
		l.reader, l.readerAt, l.reading = now.mirror.NewReader(server), at, stock.Reading{}
	}
	reading, err := l.reader.Read(ctx)
	port := probe.PortOf(err)
	if s.mirror != nil { // The engine's life is judged by this port only if the operator has named the mirror.
		seen.port = port
	}
	if port != probe.PortUnknown {
		seen.restarted = !continues(l.reading.Workers, reading.Workers)
		l.reading = reading
	}
	l.readErr = err
}

// continues reports whether now can be a later state of the same boot. A
// bootstrap server never forgets a rank, and a rank picks a new port at each start.
func continues(before, now []engine.Worker) bool {
	byRank := make(map[engine.Rank]engine.Worker, len(now))
	for _, w := range now {
		byRank[w.Rank] = w
	}
	return !slices.ContainsFunc(before, func(w engine.Worker) bool { return !isAt(byRank[w.Rank], w.Host, w.Ports, w.EngineID) })
}

func isAt(w engine.Worker, host string, ports map[string]int, engineID string) bool {
	return w.Host == host && w.EngineID == engineID && maps.Equal(w.Ports, ports)
}

// takesWeights reports whether model.weights is the agent's to give.
func (c *Config) takesWeights(plugin *socket.Engine) bool {
	return c.Spec.Model.Weights == "" && (plugin != nil || !c.isLiteral())
}

// loadedWeights is model.weights for the life of one engine process, whose files may change after it has loaded them.
type loadedWeights struct {
	once sync.Once
	// digest is nil until the read has ended.
	digest atomic.Pointer[digest]
}

type digest struct {
	fact facts.Fact
	err  error
}

// read reads the checkpoint at the first call, which must come after the engine has loaded it.
func (w *loadedWeights) read(e *stock.Engine) {
	w.once.Do(func() {
		fact, err := e.Weights()
		w.digest.Store(&digest{fact, err})
	})
}
