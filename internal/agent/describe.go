package agent

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
	"github.com/kvregistry/kvregistry/internal/agent/monitor"
)

// description is what one round of requests has shown of the engine's spec and ranks.
type description struct {
	// body has the spec, the workers and warnings. It is provisional until the spec is whole,
	// and for good if another process registers the spec. After that only its workers and warnings change.
	body engine.Registration
	// mirrored is set if a bootstrap server was asked, and port is then that server's.
	mirrored bool
	port     monitor.Port
	// restarted means that a rank that was there has moved or gone.
	restarted bool
	// switched means that the running engine now has another spec, as after a switch of role.
	switched bool
}

// describer learns the engine's spec and ranks. Each boot has a new one.
type describer struct {
	config  *Config
	log     *changeLog
	reader  mirror.Reader
	reading mirror.Reading
}

func newDescriber(c *Config, log *changeLog) *describer {
	d := &describer{config: c, log: log}
	if c.Mirror != "" {
		d.reader = c.Mirror.NewReader(newProbeClient(), *c.Spec.Bootstrap)
	}
	return d
}

// describe asks the engine. Its second argument says whether the engine has just passed a health check.
func (d *describer) describe(ctx context.Context, _ bool) description {
	var found description
	if d.reader != nil {
		reading, err := d.reader.Read(ctx)
		if ctx.Err() != nil {
			return description{body: d.known()}
		}
		found.mirrored, found.port = true, monitor.PortOf(err)
		if found.port != monitor.PortUnknown {
			found.restarted = !continues(d.reading.Workers, reading.Workers)
			d.reading = reading
		}
		d.log.change("cannot read the bootstrap server", "reading the bootstrap server", err)
	}
	found.body = d.known()
	return found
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

// known joins the configured spec and the last reading, without a request to the engine.
// When they disagree, it has no workers, so that the engine is incomplete rather than wrong.
func (d *describer) known() engine.Registration {
	body, problem := d.join()
	d.log.change("publishing no ranks", "", problem)
	if problem != nil {
		body.Warnings = append(body.Warnings, problem.Error())
	}
	return body
}

func (d *describer) join() (engine.Registration, error) {
	c, r := d.config, d.reading
	spec, workers := c.Spec, c.Workers
	suggestion := engine.Registration{Spec: spec, Provisional: true}
	if c.selfRegisters() {
		return suggestion, nil
	}
	if c.Mirror != "" {
		workers = r.Workers
	}
	if p := &spec.Parallel; c.Mirror == mirror.SGLang && max(p.DP, p.PP, p.TP, p.PCP) == 0 {
		if r.Parallel.TP == 0 {
			return suggestion, nil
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
			return suggestion, err
		}
	}
	if c.Mirror != "" && c.NodeRank > 0 { // Node 0 holds the whole engine's ranks.
		body.Workers = nil
	}
	return body, problem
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
