package agent

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/podref"
)

// probesBeforeWarning is for how many probes a healthy engine may lack its spec, or some of its plug-in's ranks.
const probesBeforeWarning = 15

// server is one API server of the engine, which is one name in the registry.
type server struct {
	*Config
	agent *agent
	// sidecar is nil under a supervisor, where the engine's process bounds the boot.
	sidecar *sidecar
	// isRank says that the server is one DP rank's, whose port is portOffset above the engine's.
	isRank     bool
	portOffset int

	monitor *stock.Monitor
	probing bool
	due     time.Time
	// portOwner is set while another engine may serve on the endpoint. portErr then says so, and ownerName names it.
	portOwner *portOwner
	portErr   error
	ownerName string

	health stock.Health
	// served says that the engine's process has been ready.
	served    bool
	hungSince time.Time
	downLink  string
	work      work

	// plugin is the last report of the engine's plug-in, or nil for a stock engine. pluginFailure says why the agent has given up on it.
	plugin        *socket.Engine
	pluginFailure string

	boot *boot
	// marker lists an engine that was superseded and runs on.
	marker *lease
}

// boot is the engine for as long as it has one spec.
type boot struct {
	id    string
	lease *lease
	// fixed is the first spec that was not provisional, and source is whose it was.
	fixed   *draft
	source  specSource
	learned learned
	// switched says that a stock engine has taken another role.
	switched bool
	wasReady bool
	// lacking counts the probes in a row that found the engine healthy, and its registration not whole.
	lacking int
	selfRegistered
}

// specSource tells whose spec a boot has. The engine needs a new boot when that changes.
type specSource struct {
	byPlugin bool
	switches int
}

func (s *server) source() specSource {
	if s.plugin == nil {
		return specSource{}
	}
	return specSource{true, s.plugin.Switches}
}

func newServer(a *agent, c *Config) *server {
	s := &server{Config: c, agent: a, monitor: c.newMonitor(c.Spec.Endpoint, c.HealthURL), work: work{drains: map[*lease]seenDrain{}}}
	s.boot = s.newBoot(a.bootID)
	return s
}

func (c *Config) newMonitor(endpoint, healthURL string) *stock.Monitor {
	return &stock.Monitor{
		Kinds: kinds, Server: probe.Server{Base: endpoint, APIKey: c.APIKey}, HealthURL: healthURL, DeepInterval: deepEvery * c.Interval,
	}
}

func (s *server) newBoot(id string) *boot {
	return &boot{id: id, learned: learned{engine: s.engine, asked: !s.canAsk()}}
}

// probeIfDue starts a round unless one is under way, and returns how long the next can wait.
func (s *server) probeIfDue(ctx context.Context) time.Duration {
	if wait := time.Until(s.due); !s.probing && wait > 0 {
		return wait
	}
	if !s.probing {
		s.probing = true
		r := s.nextRound()
		s.agent.task(ctx, func() func() {
			seen := s.observe(ctx, r)
			return func() { s.note(ctx, seen) }
		})
	}
	return s.Interval
}

func (s *server) nextRound() *round {
	b := s.boot
	return &round{
		boot: b, bootID: b.id, learned: b.learned, fixed: b.fixed, weights: s.agent.weights, plugin: s.plugin, portOwner: s.portOwner,
		load: s.loadMonitor(), otherEndpoints: b.otherEndpoints, searches: s.searchIsDue(),
	}
}

// note takes in what a round has found.
func (s *server) note(ctx context.Context, seen *observation) {
	s.probing, s.due = false, time.Now().Add(s.Interval)
	if s.agent.isStopping() {
		s.due = time.Now().Add(min(s.Interval, drainRetry))
	}
	b, log := s.boot, s.agent.log
	if !slices.Contains(s.agent.servers, s) || seen.round.boot != b || s.sidecar != nil && s.sidecar.endIfOver(seen) {
		return // What was seen may mix two boots.
	}
	if s.portOwner != nil {
		log.change("not registering as ready yet", "", seen.portErr)
		s.portErr, s.ownerName = seen.portErr, s.portOwner.name
	}
	if s.portErr == nil {
		s.portOwner = nil
	} else if s.ownerName != "" {
		s.health, s.served, b.wasReady = stock.Health{}, false, false // What has answered is the other engine.
		return
	}
	s.noteHealth(seen)
	b.learned, b.switched = seen.learned, seen.switched
	if b.learned.reader != nil {
		log.change(s.inLog("cannot read the bootstrap server"), s.inLog("reading the bootstrap server"), b.learned.readErr)
	}
	b.lacking++
	if !s.health.Ready || !s.isLacking() {
		b.lacking = 0
	}
	s.noteLoad(seen)
	s.noteSearch(seen)
	if s.sidecar != nil {
		s.sidecar.beginIfUp(ctx, seen)
	}
}

func (s *server) noteHealth(seen *observation) {
	s.health = seen.health
	if s.health.Ready {
		s.health.Err, s.served, s.boot.wasReady = nil, true, true
	}
	s.agent.log.change(s.inLog("the engine is not ready"), s.inLog("the engine is ready"), s.health.Err)
	if !s.health.Hung {
		s.hungSince = time.Time{}
	} else if s.served && s.hungSince.IsZero() {
		s.hungSince = seen.at
	}
}

// inLog tells the messages of several servers apart.
func (s *server) inLog(message string) string {
	if s.isRank {
		return s.Name + ": " + message
	}
	return message
}

// isLacking reports whether the boot has no spec, or lacks ranks that only a plug-in can give.
func (s *server) isLacking() bool {
	b := s.boot
	switch {
	case s.NodeRank > 0 || b.lease == nil || len(b.found) > 0:
		return false
	case b.fixed == nil:
		return true
	case !b.source.byPlugin:
		return false
	case s.sharesBoot() && !s.isRank:
		return s.agent.nodes.lacksRanks(b.id)
	}
	status := b.lease.reg.Status()
	return status.Held && status.Engine.State == engine.Incomplete
}

// sync publishes the wanted registration.
func (s *server) sync() {
	s.advance()
	b, body := s.boot, s.wanted()
	if b.lease == nil && s.sidecar == nil && s.mayRegister() {
		l, err := s.agent.newLease(leaseID{name: s.Name, bootID: b.id, secret: uuid.NewString()}, body)
		s.agent.log.change("cannot register", "", err)
		if err == nil {
			b.lease = l
		}
	}
	s.join(body)
	if s.isSuperseded() {
		s.standDown(body)
	}
	for _, l := range s.leases() {
		if l == s.marker {
			body = s.markerOf(body)
		}
		l.update(s.withWork(body, l))
	}
}

// mayRegister lists the engine as starting beside one that has its port, unless that would supersede the other.
func (s *server) mayRegister() bool {
	return !s.agent.isStopping() && (s.portOwner == nil || s.ownerName != "" && s.ownerName != s.Name)
}

// advance begins a new boot when the engine's spec has changed, since a boot's spec is fixed. Only node 0 decides that.
func (s *server) advance() {
	b := s.boot
	if s.sidecar != nil || s.agent.isStopping() {
		return
	}
	if s.NodeRank > 0 {
		if own := s.agent.nodes.own; own != nil && own.BootID != b.id && isSibling(s.agent.bootID, own.BootID) && own.State != engine.Down {
			s.restartAs(own.BootID)
		}
		return
	}
	if b.source.byPlugin && s.plugin != nil && b.lacking >= probesBeforeWarning {
		s.giveUpOnPlugin("only some ranks were registered by a plug-in, so the agent has registered the engine: " +
			"give every node an agent and the Python package, or set " + pluginsVariable + "=off")
	}
	// A new boot would take the name back from a successor, or undo an eviction.
	refused := b.lease != nil && (b.lease.reg.Err() != nil || b.lease.conflict != nil)
	if !refused && (b.fixed != nil && b.source != s.source() || b.switched && s.plugin == nil) {
		s.Log.Info("the engine's spec has changed, so it gets a new boot")
		s.restartAs(siblingOf(s.agent.bootID))
	}
}

func (s *server) restartAs(bootID string) {
	s.end(engine.Exit{Reason: engine.ReasonStopped}, false)
	s.boot, s.due = s.newBoot(bootID), time.Time{}
	s.boot.wasReady = s.health.Ready
}

func (s *server) giveUpOnPlugin(warning string) { s.plugin, s.pluginFailure = nil, warning }

// announcement tells the plug-ins their boot, if that has their ranks.
func (s *server) announcement() (socket.Boot, bool) {
	boot := socket.Boot{Name: s.Name, BootID: s.boot.id}
	if s.plugin == nil { // With NIXL a scheduler on another node may report the ranks of this one.
		return boot, s.NodeRank > 0 && len(s.agent.reported.Stock) == 0
	}
	boot.Key = s.plugin.Key
	return boot, s.boot.fixed != nil && s.boot.source == s.source()
}

// leases returns the boot's own first, and the marker last.
func (s *server) leases() []*lease {
	all := slices.Concat([]*lease{s.boot.lease}, s.boot.joined, []*lease{s.marker})
	return slices.DeleteFunc(all, func(l *lease) bool { return l == nil })
}

// end ends the boot under each of its names.
func (s *server) end(exit engine.Exit, stoppedIfDrained bool) {
	s.dropMarker()
	var ending sync.WaitGroup
	for _, l := range s.leases() {
		ending.Go(func() { l.log.Info("the boot is over", "reason", l.end(exit, stoppedIfDrained).Reason) })
	}
	ending.Wait()
}

// isSuperseded is never true on other nodes for a new boot that node 0 has given the same engine.
func (s *server) isSuperseded() bool {
	l, own := s.boot.lease, s.agent.nodes.own
	if l == nil || engine.CodeOf(l.reg.Err()) != engine.CodeSuperseded {
		return false
	}
	return s.NodeRank == 0 || own != nil && own.BootID != s.agent.bootID && !isSibling(s.agent.bootID, own.BootID)
}

// standDown stops a superseded engine, or lists it under a name of its own, so that operators can see what holds the GPUs.
func (s *server) standDown(body engine.Registration) {
	switch {
	case s.OnSuperseded == Exit:
		notify(s.agent.superseded)
	case s.marker == nil && s.NodeRank == 0 && !s.agent.isStopping():
		id := leaseID{name: fmt.Sprintf("%.100s.superseded-%.8s", s.Name, s.boot.id), bootID: uuid.NewString(), secret: uuid.NewString()}
		l, err := s.agent.newLease(id, s.markerOf(body))
		s.agent.log.change("cannot list the superseded engine", "", err)
		if err == nil {
			s.marker = l
		}
	}
}

// markerOf claims nothing that the successor has. It names its pod, which a feed that was away may have left serving.
func (s *server) markerOf(body engine.Registration) engine.Registration {
	labels := podref.Of(s.Spec.Labels).Labels()
	labels[engine.LabelSuperseded] = s.Name
	return engine.Registration{
		Provisional: true, Ready: new(false), TTLSeconds: body.TTLSeconds, WatchesWork: body.WatchesWork, Node: &s.node,
		Spec: engine.Spec{Labels: labels},
	}
}

func (s *server) dropMarker() {
	if s.marker != nil {
		s.marker.end(engine.Exit{Reason: engine.ReasonStopped}, false)
		s.marker = nil
	}
}
