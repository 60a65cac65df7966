package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/learn"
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
	// learned means that the agent could register the spec, if no plug-in does.
	learned bool
}

// askTries is how often a healthy engine may fail to answer, before it is registered with what is known.
const askTries = 5

// describer learns the engine's spec and ranks. Each boot has a new one.
type describer struct {
	config *Config
	log    *changeLog
	server learn.Server

	engine *learn.Engine
	// asked says that the engine has told all that it will, and askErr why that is not everything.
	asked    bool
	askErr   error
	failures int
	// weights is read once the engine has told all else.
	weights    learn.Fact
	weightsErr error

	reader   mirror.Reader
	readerAt engine.HostPort
	reading  mirror.Reading
	readErr  error

	// fixed is the first spec that was not provisional.
	fixed *draft
	// The spec stays provisional unless registrar is byAgent.
	registrar registrar
	// warnings hold for this boot alone.
	warnings []string
}

func newDescriber(c *Config, log *changeLog) *describer {
	d := &describer{
		config: c, log: log, engine: c.engine, asked: !c.canAsk(),
		server: learn.Server{Client: newProbeClient(), Endpoint: c.Spec.Endpoint, APIKey: c.APIKey},
	}
	if c.plugins || c.hasForeignConnector() {
		d.registrar = undecided
	}
	return d
}

// describe asks the engine. healthy says whether it has just passed a health check.
func (d *describer) describe(ctx context.Context, healthy bool) description {
	var found description
	switch {
	case !healthy || !d.config.canAsk():
	case !d.asked:
		d.ask(ctx)
	case d.engine.HasSwitched(ctx, d.server):
		return description{body: d.known(), switched: true}
	}
	// A bootstrap server that was not named may be another engine's, until ours has started.
	if d.asked && d.registrar == byAgent || d.config.Mirror != "" {
		d.readMirror(ctx, &found)
	}
	now, _ := d.draft()
	found.body, found.learned = d.known(), d.asked && now.isWhole() && d.config.canAsk()
	return found
}

func (d *describer) ask(ctx context.Context) {
	told, err := d.config.engine.Ask(ctx, d.server)
	if ctx.Err() != nil {
		return
	}
	d.engine = told
	d.failures++
	now, _ := d.draft()
	d.asked = err == nil || errors.Is(err, learn.ErrNeedsKey) || d.failures >= askTries && now.isWhole()
	d.askErr = nil
	if err != nil && (d.asked || d.failures >= askTries) {
		d.askErr = fmt.Errorf("part of the spec stays unknown: %w", err)
	}
	if d.asked {
		d.readWeights()
	}
}

func (d *describer) readWeights() {
	if c := d.config; c.Spec.Model.Weights == "" && !c.isLiteral() {
		d.weights, d.weightsErr = c.weights.of(d.engine)
	}
}

func (d *describer) readMirror(ctx context.Context, found *description) {
	now, _ := d.draft()
	if now.mirror == "" {
		d.reader, d.reading, d.readErr = nil, mirror.Reading{}, nil
		return
	}
	if at := *now.spec.Bootstrap; d.reader == nil || at != d.readerAt {
		d.reader, d.readerAt, d.reading = now.mirror.NewReader(d.server.Client, at), at, mirror.Reading{}
	}
	reading, err := d.reader.Read(ctx)
	if ctx.Err() != nil {
		return
	}
	// The engine's life is judged by a port only if the operator has named the mirror.
	found.mirrored, found.port = d.config.Mirror != "", monitor.PortOf(err)
	if found.port != monitor.PortUnknown {
		found.restarted = !continues(d.reading.Workers, reading.Workers)
		d.reading = reading
	}
	d.readErr = err
	d.log.change("cannot read the bootstrap server", "reading the bootstrap server", err)
}

// draft has the fixed spec once there is one, with the present warnings.
func (d *describer) draft() (draft, error) {
	now, err := d.config.draft(d.engine, d.reading, d.weights)
	if d.fixed == nil {
		return now, err
	}
	fixed := *d.fixed
	fixed.warnings = now.warnings
	return fixed, nil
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

// known joins what was given and what has been learned, without a request to the engine.
// When they disagree on the ranks, it has no workers, so that the engine is incomplete rather than wrong.
func (d *describer) known() engine.Registration {
	now, problem := d.draft()
	body, err := d.body(&now)
	problem = cmp.Or(problem, err)
	d.log.change("publishing no ranks", "", problem)

	warnings := slices.Concat(d.config.warnings, d.warnings, now.warnings)
	if d.registrar == byPlugins {
		warnings = slices.DeleteFunc(warnings, learn.IsAboutStock)
	}
	for _, err := range []error{d.askErr, d.weightsErr} {
		if err != nil {
			warnings = append(warnings, err.Error())
		}
	}
	if d.asked && now.spec.Role == "" && now.noRole != "" && d.config.isSidecar() {
		warnings = append(warnings, now.noRole+": give --role")
	}
	d.config.logOnce(warnings)
	if problem != nil {
		body.Warnings = append(body.Warnings, problem.Error())
	}
	if d.readErr != nil && d.engine.Answered() {
		body.Warnings = append(body.Warnings, "cannot read the bootstrap server: "+d.readErr.Error())
	}
	body.Warnings = append(body.Warnings, warnings...)
	return body
}

func (d *describer) body(now *draft) (engine.Registration, error) {
	c := d.config
	body, err := c.registration(now.spec, nil, !d.isFinal(now))
	if err != nil {
		return engine.Registration{Spec: c.Spec, Provisional: true}, err
	}
	if body.Provisional {
		return body, nil
	}
	d.fixed = now
	workers := now.workers
	if now.mirror != "" {
		workers = d.reading.Workers
	}
	whole, err := c.registration(now.spec, workers, false)
	if err := cmp.Or(disagreement(now.spec, d.reading), err); err != nil {
		return body, err
	}
	return whole, nil
}

// isFinal reports whether there is nothing more to learn, and the spec is ours to register.
func (d *describer) isFinal(now *draft) bool {
	c := d.config
	switch {
	case d.fixed != nil:
		return true
	case !now.isWhole() || d.registrar != byAgent:
		return false
	case c.isLiteral():
		return true
	case c.NodeRank > 0 || !d.asked:
		return false
	}
	return now.mirror != mirror.SGLang || d.reading.Parallel.TP != 0 || d.engine.Answered()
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
