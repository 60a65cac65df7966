package agent

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

// observation is what the agent knows of the engine after one round of probes.
type observation struct {
	// port is the bootstrap server's where there is a mirror, and otherwise the health URL's.
	port portState
	// restarted means that a rank that was there has moved or gone.
	restarted bool
	ready     bool
	// body has the spec and the workers. It is nil until the sizes are known.
	body *engine.Registration
}

// observer probes the engine through its health URL and its bootstrap server.
type observer struct {
	config  *Config
	health  health
	reader  mirror.Reader
	reading mirror.Reading
	// lastError holds the error that was last logged with each message, so that none is repeated.
	lastError map[string]string
}

func newObserver(c *Config) *observer {
	client := newProbeClient()
	o := &observer{config: c, health: health{client: client, url: c.HealthURL}, lastError: map[string]string{}}
	if c.Mirror != "" {
		o.reader = c.Mirror.NewReader(client, *c.Spec.Bootstrap)
	}
	return o
}

func (o *observer) observe(ctx context.Context) observation {
	var (
		s                    observation
		reading              mirror.Reading
		healthErr, mirrorErr error
		probes               sync.WaitGroup
	)
	probes.Go(func() { s.port, healthErr = o.health.check(ctx) })
	if o.reader != nil {
		reading, mirrorErr = o.reader.Read(ctx)
	}
	probes.Wait()
	if ctx.Err() != nil {
		return observation{}
	}
	s.ready = o.health.ready
	if s.ready {
		healthErr = nil
	}
	o.logChange("the engine is not ready", "the engine is ready", healthErr)
	if o.reader != nil {
		s.port = portStateOf(mirrorErr)
		if s.port != portUnknown {
			s.restarted = !continues(o.reading.Workers, reading.Workers)
			o.reading = reading
		}
		o.logChange("cannot read the bootstrap server", "reading the bootstrap server", mirrorErr)
	}
	if !o.config.selfRegisters() {
		var err error
		s.body, err = o.describe()
		o.logChange("publishing no ranks", "", err)
	}
	return s
}

// logChange logs bad when err is a new error, and good when the error has gone.
func (o *observer) logChange(bad, good string, err error) {
	text := fmt.Sprint(err)
	switch was := o.lastError[bad]; {
	case was == text:
	case err != nil:
		o.config.Log.Warn(bad, "error", err)
	case good != "":
		o.config.Log.Info(good)
	}
	o.lastError[bad] = text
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

// describe joins the configured spec and the last reading. When they disagree,
// the body has no workers, so that the engine is incomplete rather than wrong.
func (o *observer) describe() (*engine.Registration, error) {
	c, r := o.config, o.reading
	spec, workers := c.Spec, c.Workers
	if c.Mirror != "" {
		workers = r.Workers
	}
	if p := &spec.Parallel; c.Mirror == mirror.SGLang && max(p.DP, p.PP, p.TP, p.PCP) == 0 {
		if r.Parallel.TP == 0 {
			return nil, nil
		}
		p.DP, p.PP, p.TP, p.PCP = r.Parallel.DP, r.Parallel.PP, r.Parallel.TP, r.Parallel.PCP
		spec.KV.DType, spec.KV.BlockSize = cmp.Or(spec.KV.DType, r.KV.DType), cmp.Or(spec.KV.BlockSize, r.KV.BlockSize)
	}
	body, problem := c.registration(spec, workers)
	problem = cmp.Or(disagreement(spec, r), problem)
	if problem != nil {
		var err error
		body, err = c.registration(spec, nil)
		if err != nil {
			return nil, err
		}
	}
	if c.Mirror != "" && c.NodeRank > 0 { // Node 0 holds the whole engine's ranks.
		body.Workers = nil
	}
	return &body, problem
}

func disagreement(spec engine.Spec, r mirror.Reading) error {
	sizes := func(p engine.Parallel) string {
		return fmt.Sprintf("dp %d, pp %d, tp %d, pcp %d", p.DP, p.PP, p.TP, p.PCP)
	}
	if given := sizes(spec.Parallel.WithDefaults()); r.Parallel.TP != 0 && given != sizes(r.Parallel) {
		return fmt.Errorf("the spec has %s, but the engine has %s (tp is the attention TP size): correct the sizes, or leave them all out", given, sizes(r.Parallel))
	}
	if given, actual := spec.KV.BlockSize, r.KV.BlockSize; given != 0 && actual != 0 && given != actual {
		return fmt.Errorf("kv.block_size is %d, but the engine's page size is %d", given, actual)
	}
	return nil
}
