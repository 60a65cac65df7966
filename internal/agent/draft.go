package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// accounts are what there is on the engine besides the operator's values.
type accounts struct {
	// plugin is nil for an engine that runs as stock.
	plugin  *socket.Engine
	engine  *stock.Engine
	reading stock.Reading
	// weights is nil until the checkpoint has been read.
	weights *digest
}

// draft is the spec as it stands: the operator's values, over the plug-in's, over what the agent has learned.
type draft struct {
	facts   facts.Facts
	spec    engine.Spec
	workers []engine.Worker
	// mirror is set if the ranks come from the spec's bootstrap server.
	mirror       *stock.Bootstrap
	sideChannels []engine.HostPort
	// stockWarnings hold only while the agent's own findings give the spec.
	warnings, stockWarnings []string
	// noRole says why the engine itself gives no role.
	noRole  string
	weights *digest
}

func (d *draft) isWhole() bool { return d.spec.Role != "" && d.spec.Model.Name != "" }

func from(source string) func(field string) string { return func(string) string { return source } }

func (c *Config) draft(a accounts) (d draft, err error) {
	report := a.engine.Describe(&c.Spec)
	d = draft{facts: facts.Facts{}, workers: c.Workers, sideChannels: report.SideChannels, noRole: report.NoRole, weights: a.weights}
	told := report.Facts
	if a.weights != nil {
		told.Set("model.weights", a.weights.fact.Value, a.weights.fact.Source)
	}
	switched := report.Switched
	if a.plugin != nil {
		addPlugin(told, a.plugin.Spec)
		switched = a.plugin.Switches > 0
	} else {
		maps.Copy(told, facts.Of(engine.Spec{Parallel: a.reading.Parallel, KV: a.reading.KV}, from("the bootstrap server")))
		d.stockWarnings = report.StockWarnings
	}
	if err := c.checkEventSources(told); err != nil { // The engine serves as well without them.
		delete(told, "kv_events")
		report.Warn("the KV event sources are left out: %v", err)
	}
	given := facts.Of(c.Spec, func(field string) string { return cmp.Or(c.Sources[field], c.Sources[""], "the agent's settings") })
	told.Redact()
	given.Redact()
	if switched { // The flags describe the start.
		given["role"] = told["role"]
	}
	literal := c.isLiteral() && a.plugin == nil
	if literal {
		d.facts = facts.Of(engine.Spec{Connector: engine.Generic, Parallel: engine.Parallel{}.WithDefaults()}, from("the default"))
	}
	maps.Copy(d.facts, given)
	d.warnings = append(facts.Contradictions(d.facts, told), report.Warnings...)
	if !literal {
		if told.Text("parallel.pp") != cmp.Or(given.Text("parallel.pp"), told.Text("parallel.pp")) {
			delete(told, "parallel.pp_layers")
		}
		maps.Copy(told, given)
		d.facts = told
		if err := c.chooseRanks(&d, &a, &report, switched); err != nil {
			return d, err
		}
	}
	d.spec, err = d.facts.Spec()
	return d, err
}

func (c *Config) checkEventSources(told facts.Facts) error {
	sources, _ := told["kv_events"].Value.([]engine.KVEventSource)
	if len(sources) == 0 {
		return nil
	}
	_, err := c.registration(engine.Spec{KVEvents: sources}, nil, true)
	return err
}

// addPlugin lays a plug-in's spec over what the agent has learned. Its sizes and its bootstrap server are whole.
func addPlugin(told facts.Facts, spec engine.Spec) {
	spec.Parallel = spec.Parallel.WithDefaults()
	told.Drop("features." + fleet.FeatureStandalone)         // A plug-in runs only in a connector.
	if spec.Role == engine.Both && told.Text("role") != "" { // The plug-in's settings may name a side for kv_both.
		spec.Role = ""
	}
	told.Drop("parallel.")
	told.Drop("bootstrap.")
	for field, fact := range facts.Of(spec, from("the plug-in")) {
		if told.Text(field) != fact.String() { // An equal one knows its other spellings.
			told[field] = fact
		}
	}
	if told.Text("role") == string(engine.Both) {
		told.Allow("role", string(engine.Prefill), string(engine.Decode))
	}
}

// chooseRanks decides whether the engine's ranks are the plug-in's, mirrored, listed or left out.
func (c *Config) chooseRanks(d *draft, a *accounts, report *stock.Report, switched bool) error {
	f := d.facts
	role, server := engine.Role(f.Text("role")), c.mirror
	if server == nil && (a.engine.Known() && !report.Standalone || a.plugin != nil) {
		server = kinds.BootstrapOf(engine.Connector(f.Text("connector")))
	}
	switch {
	case server != nil && role.Produces(): // Only producers have a bootstrap server.
		if f.Text("bootstrap.host") == "" {
			f.Set("bootstrap.host", c.endpointHost(), "the endpoint")
		}
		if f.Text("bootstrap.port") == "" {
			f.Set("bootstrap.port", stock.DefaultBootstrapPort, "the engine's default")
		}
		if a.plugin == nil && !c.Spec.Workerless && (c.NodeRank == 0 || c.mirror != nil) {
			d.mirror = server
		}
		if d.mirror != nil && f.Text("bootstrap.host") == "" {
			return errors.New("the ranks are read from the bootstrap server: " +
				"give --bootstrap, or an --endpoint such as http://192.0.2.10:8100")
		}
	case c.Spec.Bootstrap == nil || switched:
		delete(f, "bootstrap.host")
	}
	if f.Text("bootstrap.host") == "" {
		f.Drop("bootstrap.")
	}
	switch {
	case a.plugin != nil:
		d.workers = a.plugin.Workers
	case d.mirror != nil:
		d.workers = a.reading.Workers
	case c.Spec.Workerless, role == "":
	case len(report.Workers) > 0:
		d.workers = report.Workers
	default:
		f.Set("workerless", true, fmt.Sprintf("this %s engine shows no ranks", role))
	}
	return nil
}

// disagreement returns why a bootstrap server's ranks cannot be published under a spec.
func disagreement(spec engine.Spec, r stock.Reading) error {
	sizes := func(p engine.Parallel) string {
		return fmt.Sprintf("dp %d, pp %d, tp %d, pcp %d", p.DP, p.PP, p.TP, p.PCP)
	}
	if given := sizes(spec.Parallel.WithDefaults()); r.Parallel.TP != 0 && given != sizes(r.Parallel) {
		return fmt.Errorf("the spec has %s, but the engine has %s (tp is the attention TP size): correct the sizes, or leave them all out",
			given, sizes(r.Parallel))
	}
	if given, actual := spec.KV.BlockSize, r.KV.BlockSize; given != 0 && actual != 0 && given != actual {
		return fmt.Errorf("kv.block_size is %d, but the engine's page size is %d", given, actual)
	}
	return nil
}
