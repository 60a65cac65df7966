package agent

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// patientProbes is for how many probes an engine may serve without a spec, before that is worth a warning.
const patientProbes = 15

// publisher keeps the boot of a supervised engine registered.
type publisher struct {
	config   *Config
	client   *client.Client
	observer *observer
	occupant *occupant
	search   *search
	work     workWatch
	bootID   string
	// unregisteredProbes counts those that found the engine healthy, and its spec still provisional.
	unregisteredProbes int
	// incompleteProbes counts those that found the engine healthy, and all or part of its own registration missing.
	incompleteProbes int
	// pluginBootID is the boot that a plug-in registers under. It differs from bootID once the agent has given up on that.
	pluginBootID string
	// replaced says that another start of the engine has superseded ours.
	replaced bool

	mu sync.Mutex
	// leases has one for each name of the engine.
	leases []*lease
	// otherEndpoints are those of the engine's DP ranks, where each has its own.
	otherEndpoints []string
	served         bool
	closed         bool
}

// newPublisher must be called before the engine starts.
func newPublisher(c *client.Client, config *Config, bootID string) *publisher {
	o := newObserver(config)
	return &publisher{
		config: config, client: c, observer: o, bootID: bootID, pluginBootID: bootID, occupant: findOccupant(c, config, bootID),
		search: &search{config: config, client: c, log: o.log}, work: workWatch{config: config, monitor: o.monitor},
	}
}

// run publishes what the probes find, until ctx ends.
func (p *publisher) run(ctx context.Context) {
	defer p.observer.monitor.Close()
	if !p.outwaitOccupant(ctx) {
		return
	}
	p.publish(ctx, p.observer.starting().body)
	for {
		seen := p.observer.observe(ctx)
		if ctx.Err() != nil {
			return
		}
		if seen.switched {
			p.switchBoot(nextBootID(p.pluginBootID))
		}
		if seen.switched || p.config.plugins && p.followPlugins(ctx) {
			seen = p.observer.starting()
		}
		p.mu.Lock()
		p.served = p.served || seen.ready
		p.mu.Unlock()
		registrar := p.observer.describer.registrar
		if (p.config.selfRegisters() || registrar != byAgent) && seen.body.Provisional {
			p.join(ctx, &seen, !seen.ready || registrar == undecided && seen.learned)
		}
		if registrar == undecided && seen.learned && p.decideRegistrar() {
			continue
		}
		p.warnIfUnregistered(&seen)
		p.publish(ctx, seen.body)
		if !retry.Sleep(ctx, p.config.Interval) {
			return
		}
	}
}

// outwaitOccupant returns false if ctx ends while another engine has the endpoint.
// Meanwhile ours is listed as starting, unless that would supersede the other.
func (p *publisher) outwaitOccupant(ctx context.Context) bool {
	for p.occupant != nil {
		err := p.occupant.check(ctx)
		if ctx.Err() != nil {
			return false
		}
		p.observer.log.change("not registering as ready yet", "", err)
		if err == nil {
			break
		}
		if name := p.occupant.name; name != "" && name != p.config.Name {
			body := p.observer.starting().body
			body.Provisional, body.Warnings = true, append(body.Warnings, err.Error())
			p.publish(ctx, body)
		}
		if !retry.Sleep(ctx, p.config.Interval) {
			return false
		}
	}
	return true
}

func (p *publisher) publish(ctx context.Context, body engine.Registration) {
	if len(p.held()) == 0 {
		p.add(p.config.Name, 0, body)
	}
	p.work.publish(ctx, p.held(), body, p.endpoints())
}

// join takes a lease in each registration that the engine has made, for the health, the drain and the exit.
func (p *publisher) join(ctx context.Context, seen *observation, eager bool) {
	fresh := p.search.next(ctx, p.bootID, eager)
	for _, e := range fresh {
		if e.Name != p.config.Name {
			p.add(e.Name, e.Generation, seen.body)
		}
		p.mu.Lock()
		if e.Endpoint != "" && e.Endpoint != p.config.Spec.Endpoint && !slices.Contains(p.otherEndpoints, e.Endpoint) {
			p.otherEndpoints = append(p.otherEndpoints, e.Endpoint)
		}
		p.mu.Unlock()
	}
	// Where the engine uses other names, our own has only stood for them while it started.
	if len(fresh) > 0 && !p.search.has(p.config.Name) {
		p.endAll(p.take(func(l *lease) bool { return l.name == p.config.Name }), engine.Exit{Reason: engine.ReasonStopped}, false)
	}
}

func (p *publisher) warnIfUnregistered(seen *observation) {
	if !seen.ready || !seen.body.Provisional || len(p.search.found) > 0 || p.config.NodeRank > 0 {
		p.unregisteredProbes = 0
		return
	}
	p.unregisteredProbes++
	if p.unregisteredProbes < patientProbes {
		return
	}
	err := fmt.Errorf("the engine has been healthy for over %v, but has not registered, and the agent cannot learn its spec: see the engine's log, or give the agent --role and --model",
		(patientProbes * p.config.Interval).Round(time.Millisecond))
	p.observer.log.change("the engine gets no traffic", "", err)
	seen.body.Warnings = append(seen.body.Warnings, err.Error())
}

// switchBoot makes a new boot of a running engine whose spec has changed, since a boot's spec is fixed.
func (p *publisher) switchBoot(id string) {
	p.config.Log.Info("the engine's spec has changed, so it gets a new boot")
	hadPlugins := len(p.search.found) > 0
	p.pluginBootID = id
	p.newBoot(id)
	if hadPlugins { // The engine is healthy already, and its plug-in may not have got through yet.
		p.search.failedAt = time.Now()
	}
}

func (p *publisher) newBoot(id string) {
	p.endAll(p.take(func(*lease) bool { return true }), engine.Exit{Reason: engine.ReasonStopped}, false)
	p.bootID, p.incompleteProbes = id, 0
	p.search = &search{config: p.config, client: p.client, log: p.observer.log}
	p.observer.newBoot()
}

func (p *publisher) add(name string, generation int64, body engine.Registration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return
	}
	l, err := newLease(p.client, p.config.Log, leaseID{name, p.bootID, uuid.NewString(), generation}, body)
	p.observer.log.change("cannot register", "", err)
	if err == nil {
		p.leases = append(p.leases, l)
	}
}

func (p *publisher) held() []*lease {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.leases)
}

func (p *publisher) endpoints() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.otherEndpoints)
}

// take removes the leases that fit, and returns them.
func (p *publisher) take(fits func(*lease) bool) (taken []*lease) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.leases = slices.DeleteFunc(p.leases, func(l *lease) bool {
		if fits(l) {
			taken = append(taken, l)
		}
		return fits(l)
	})
	return taken
}

// close stops new leases from being taken. It returns those to drain, and whether the engine ever served.
func (p *publisher) close() (leases []*lease, served bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	return slices.Clone(p.leases), p.served
}

func (p *publisher) endAll(leases []*lease, exit engine.Exit, stoppedIfDrained bool) {
	var ending sync.WaitGroup
	for _, l := range leases {
		ending.Go(func() { l.log.Info("the boot is over", "reason", l.end(exit, stoppedIfDrained).Reason) })
	}
	ending.Wait()
}
