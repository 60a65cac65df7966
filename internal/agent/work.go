package agent

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// shuttingDown is the reason of the agent's own drain.
const shuttingDown = engine.ReasonShuttingDown

// work follows the load of an engine that drains. The engine is asked for it at no other time.
type work struct {
	// idleAt has when the last two probes began, as far as they found no work. One alone could
	// fall between a request's arrival and the engine's count of it, or before a reply's last bytes.
	idleAt [2]time.Time
	// unknown is set if the engine has turned out not to tell its load.
	unknown error
	// progress is the last probe's, if it had one. progressAt is when that last changed while the engine was healthy.
	progress   *float64
	progressAt time.Time
	// drains has the registry's time of each lease's drain, and when it was first seen here.
	drains map[*lease]seenDrain
	// leader asks node 0's API server, from another node that has no endpoint.
	leader *stock.Monitor
	// done says that a SIGTERM need no longer wait for this server.
	done bool
}

type seenDrain struct{ since, seenAt time.Time }

// idleAfter reports whether two probes in a row, both after t, have found no work.
func (w *work) idleAfter(t time.Time) bool { return !w.idleAt[0].Before(t) }

func (a *agent) isStopping() bool { return !a.stoppingSince.IsZero() }

// beginStop takes the engine out of routing for good: it is unready first, so that no undrain brings it back.
func (a *agent) beginStop(ctx context.Context) {
	a.stoppingSince = time.Now()
	a.Log.Info("draining before the engine stops", "delay", a.DrainDelay.String(), "timeout", a.DrainTimeout.String())
	for _, s := range a.servers {
		s.sync()
		s.due = time.Time{}
		for _, l := range s.leases() {
			a.tasks.Go(l.drain(ctx))
		}
	}
}

// checkDrained closes drained once no server has to be waited for.
func (a *agent) checkDrained() {
	isDone := func(s *server) bool { return s.work.done }
	waiting := slices.DeleteFunc(slices.Clone(a.servers), isDone)
	for _, s := range waiting {
		s.work.done = s.mayStop()
	}
	if len(waiting) > 0 && len(slices.DeleteFunc(waiting, isDone)) == 0 {
		close(a.drained)
	}
}

func (s *server) mayStop() bool {
	w, since := &s.work, s.agent.stoppingSince
	own := s.agent.nodes.of(s.boot.id)
	switch {
	case s.NodeRank == 0 && (!s.served || s.portOwner != nil): // Nothing was ever routed to an engine that is still loading.
	case s.NodeRank > 0 && own != nil && (own.Reason == engine.ReasonStopped || own.Reason == engine.ReasonCrashed) && own.EndedForGood():
		s.Log.Info("the engine has ended on another node")
	case time.Since(since) < s.DrainDelay:
		return false
	case w.unknown != nil || s.NodeRank == 0 && !s.health.TellsLoad:
		s.Log.Info("the drain delay is over", "note", cmp.Or(w.unknown, stock.ErrLoadUnknown))
	case w.idleAfter(since.Add(s.DrainDelay)):
		s.Log.Info("the engine has no work left")
	case time.Since(since) >= s.DrainTimeout:
		s.Log.Warn("the engine may still have work, but --drain-timeout is over")
	case time.Since(since) >= s.DrainStall && time.Since(w.progressAt) >= s.DrainStall:
		s.Log.Warn("the engine may still have work, but has made no token for --drain-stall")
	default:
		return false
	}
	return true
}

// loadMonitor returns whom the next round asks for the load, or nil.
func (s *server) loadMonitor() *stock.Monitor {
	w := &s.work
	if own := s.agent.nodes.of(s.boot.id); own != nil && s.NodeRank > 0 && s.Spec.Endpoint == "" && w.leader == nil && own.Endpoint != "" {
		w.leader = s.newMonitor(own.Endpoint, "")
	}
	switch isDraining := func(l *lease) bool { return !l.drainingSince().IsZero() }; {
	case s.agent.isStopping() && w.leader != nil:
		return w.leader
	case s.agent.isStopping(), s.health.TellsLoad && slices.ContainsFunc(s.leases(), isDraining):
		return s.monitor
	}
	return nil
}

func (s *server) noteLoad(seen *observation) {
	w, load, err := &s.work, seen.load, seen.loadErr
	if seen.round.load == nil {
		w.idleAt, w.progress = [2]time.Time{}, nil
		return
	}
	if err != nil && s.NodeRank > 0 && s.agent.isStopping() {
		load, err = s.loadInRegistry()
	}
	w.unknown = nil
	if errors.Is(err, stock.ErrLoadUnknown) {
		w.unknown = err
	}
	w.idleAt = [2]time.Time{w.idleAt[1], seen.at}
	if err != nil || load.Busy {
		w.idleAt = [2]time.Time{}
	}
	if err != nil {
		return
	}
	if w.progress != nil && *w.progress != load.Progress && s.health.Ready {
		w.progressAt = time.Now()
	}
	w.progress = &load.Progress
}

// loadInRegistry is for a node that cannot ask the engine. Node 0's agent then judges the progress, and its engine's exit ends the wait.
func (s *server) loadInRegistry() (stock.Load, error) {
	own := s.agent.nodes.of(s.boot.id)
	switch {
	case own == nil || !s.agent.nodes.current || own.State == engine.Down || own.DrainingSince().IsZero():
		return stock.Load{Busy: true}, nil
	case own.Work == "":
		return stock.Load{}, stock.ErrLoadUnknown
	}
	return stock.Load{Busy: own.Work == engine.Busy, Progress: time.Since(s.agent.stoppingSince).Seconds()}, nil
}

func (s *server) watchesWork() bool { return s.health.TellsLoad && s.work.unknown == nil }

// withWork adds whether the engine has finished its work for a lease's drain. Routers get the drain delay to hear of that drain.
func (s *server) withWork(body engine.Registration, l *lease) engine.Registration {
	w, since := &s.work, l.drainingSince()
	if since.IsZero() {
		delete(w.drains, l)
		return body
	}
	if !w.drains[l].since.Equal(since) {
		w.drains[l] = seenDrain{since, time.Now()}
	}
	if body.WatchesWork && w.idleAfter(w.drains[l].seenAt.Add(s.DrainDelay)) {
		body.IdleForDrain = since
	}
	return body
}
