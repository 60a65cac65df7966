package agent

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/sglang"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/vllm"
)

// probesPerDial is how many probes of the engine pass between two dials of its peers.
const probesPerDial = 5

// stoppingTick is how often the loop looks at the clock while a SIGTERM waits.
const stoppingTick = 100 * time.Millisecond

// agent is all that this node knows of its engine. While run runs, only its goroutine touches that. Whatever
// may wait for the engine or the registry is a task, which hands its result back to the loop.
type agent struct {
	*Config
	client *client.Client
	log    *changeLog
	// socket has the plug-ins' reports, and the node's one watch.
	socket *socket.Server
	// bootID is the id under which the engine was started.
	bootID string
	// servers has one entry, or one for each DP rank with a port of its own.
	servers  []*server
	reported socket.Reported
	weights  *loadedWeights
	// readsWeights says that a task has been started for them.
	readsWeights bool
	fabric       fabric
	nodes        nodes
	health       health

	// stoppingSince is zero until the engine is to stop.
	stoppingSince time.Time
	// stop tells the loop that, and drained is closed when the engine may then get its SIGTERM.
	stop, drained chan struct{}
	// superseded receives if the engine is to stop because a successor has its name.
	superseded chan struct{}

	tasks   sync.WaitGroup
	results chan func()
	woken   chan struct{}
}

func newAgent(c *client.Client, config *Config) *agent {
	return &agent{
		Config: config, client: c, log: newChangeLog(config.Log), socket: socket.New(c), weights: &loadedWeights{},
		fabric: fabric{map[string]string{}}, stop: make(chan struct{}), drained: make(chan struct{}),
		superseded: make(chan struct{}, 1), results: make(chan func()), woken: make(chan struct{}, 1),
	}
}

// openSocket lets the engine's plug-ins reach the agent.
func (a *agent) openSocket() {
	if listening, err := socket.Listen(a.client, a.Log, probesPerDial*a.Interval); err == nil {
		a.socket = listening
	} else {
		a.warnings = append(a.warnings, "the engine runs as stock, as there is "+err.Error())
	}
}

// run is the sync loop. It returns when ctx has ended, and all tasks with it.
func (a *agent) run(ctx context.Context) {
	if a.sharesBoot() && len(a.portRanks()) == 0 {
		a.socket.Follow(a.Name)
	}
	for stop := a.stop; ctx.Err() == nil; {
		select {
		case <-time.After(a.sync(ctx)):
		case apply := <-a.results:
			apply()
		case <-a.socket.Changed():
		case <-a.woken:
		case <-stop:
			stop = nil
			a.beginStop(ctx)
		case <-ctx.Done():
		}
	}
	a.tasks.Wait()
	for _, s := range a.servers {
		s.monitor.Wait()
	}
}

// sync brings the registry, the plug-ins and the health routes up to date, and starts
// the probes that are due. It returns how long the loop may wait if nothing happens.
func (a *agent) sync(ctx context.Context) (wait time.Duration) {
	a.readPlugins(ctx)
	a.followNodes(ctx)
	wait = a.Interval
	var boots []socket.Boot
	for _, s := range a.servers {
		s.sync()
		wait = min(wait, s.probeIfDue(ctx))
		if boot, ok := s.announcement(); ok {
			boots = append(boots, boot)
		}
	}
	a.socket.Announce(boots...)
	a.health.update(a.servers)
	if a.isStopping() {
		a.checkDrained()
		wait = min(wait, stoppingTick)
	}
	return wait
}

// task runs work beside the loop, and what that returns in the loop, unless ctx has ended by then.
func (a *agent) task(ctx context.Context, work func() (apply func())) {
	a.tasks.Go(func() {
		if apply := work(); ctx.Err() == nil {
			select {
			case a.results <- apply:
			case <-ctx.Done():
			}
		}
	})
}

// wake makes the loop sync. Any goroutine may call it.
func (a *agent) wake() { notify(a.woken) }

func notify(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// readPlugins hands each server its plug-in's report.
func (a *agent) readPlugins(ctx context.Context) {
	a.reported = a.socket.Reported()
	for _, s := range a.servers {
		// Ranks also go at a switch of role and at the exit, which leaves the spec as it was.
		if s.plugin != nil {
			s.plugin = &socket.Engine{Key: s.plugin.Key, Spec: s.plugin.Spec}
		}
		if len(a.reported.Stock) > 0 {
			s.plugin = nil
		}
	}
	for i := range a.reported.Engines {
		report := &a.reported.Engines[i]
		if s := a.serverOf(report); s != nil && s.pluginFailure == "" {
			s.plugin = report
			a.readWeights(ctx, report)
		}
	}
}

// serverOf also finds the DP ranks that a start script has given ports of their own.
func (a *agent) serverOf(report *socket.Engine) *server {
	i := slices.IndexFunc(a.servers, func(s *server) bool { return s.portOffset == report.PortOffset && s.isRank == report.MultiPort })
	switch {
	case i >= 0:
		return a.servers[i]
	case !report.MultiPort || a.isStopping():
		return nil
	}
	if whole := a.servers[0]; !whole.isRank { // It has only stood for the ranks while they started.
		whole.end(engine.Exit{Reason: engine.ReasonStopped}, false)
		a.servers = nil
	}
	s := newServer(a, a.atRank(report.DPRank, report.PortOffset))
	s.isRank, s.portOffset = true, report.PortOffset
	a.servers = append(a.servers, s)
	return s
}

// readWeights starts at the first report, which a plug-in makes once its engine has loaded them.
func (a *agent) readWeights(ctx context.Context, report *socket.Engine) {
	if a.readsWeights || a.NodeRank > 0 || !a.takesWeights(report) {
		return
	}
	a.readsWeights = true
	var kind stock.Kind = vllm.Kind{}
	if report.Spec.Connector == engine.SGLang {
		kind = sglang.Kind{}
	}
	c := report.Checkpoint
	weights, loading := a.weights, a.engine.Loading(kind, c.Model, c.Revision, c.LoadFormat, c.DownloadDir)
	a.task(ctx, func() func() {
		weights.read(loading)
		return func() {}
	})
}
