package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/learn"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

// draft is the spec as it stands: what the operator gave, laid over what the engine has told.
type draft struct {
	facts   learn.Facts
	spec    engine.Spec
	workers []engine.Worker
	// mirror is set if the ranks come from the spec's bootstrap server.
	mirror   mirror.Kind
	warnings []string
	// noRole says why the engine itself gives no role.
	noRole string
}

func (d *draft) isWhole() bool { return d.spec.Role != "" && d.spec.Model.Name != "" }

// draft joins the given spec with what e, its bootstrap server and its checkpoint have told.
func (c *Config) draft(e *learn.Engine, reading mirror.Reading, weights learn.Fact) (draft, error) {
	report, given := e.Describe(&c.Spec), c.givenFacts()
	learned := report.Facts
	learned.Set("model.weights", weights.Value, weights.Source)
	maps.Copy(learned, learn.FactsOf(engine.Spec{Parallel: reading.Parallel, KV: reading.KV}, func(string) string { return "the bootstrap server" }))
	d := draft{facts: learn.Facts{}, workers: c.Workers, noRole: report.NoRole}
	if report.Switched { // The flags describe the start.
		given["role"] = learned["role"]
	}
	if c.isLiteral() {
		defaults := engine.Spec{Connector: engine.Generic, Parallel: engine.Parallel{}.WithDefaults()}
		d.facts = learn.FactsOf(defaults, func(string) string { return "the default" })
	}
	maps.Copy(d.facts, given)
	d.warnings = append(learn.Contradictions(d.facts, learned), report.Warnings...)
	if !c.isLiteral() {
		if learned.Text("parallel.pp") != cmp.Or(given.Text("parallel.pp"), learned.Text("parallel.pp")) {
			delete(learned, "parallel.pp_layers")
		}
		maps.Copy(learned, given)
		d.facts = learned
		if err := c.chooseRanks(&d, e, &report); err != nil {
			return d, err
		}
	}
	var err error
	d.spec, err = d.facts.Spec()
	return d, err
}

func (c *Config) givenFacts() learn.Facts {
	return learn.FactsOf(c.Spec, func(field string) string { return cmp.Or(c.Sources[field], c.Sources[""], "the agent's settings") })
}

// chooseRanks decides whether the engine's ranks are mirrored, listed or left out.
func (c *Config) chooseRanks(d *draft, e *learn.Engine, report *learn.Report) error {
	f := d.facts
	role := engine.Role(f.Text("role"))
	kind := c.Mirror
	if e.Known() {
		kind = cmp.Or(kind, mirror.KindOf(engine.Connector(f.Text("connector"))))
	}
	switch {
	case kind != "" && role.Produces(): // Only producers have a bootstrap server.
		at, _ := c.Spec.EndpointAddress()
		if f.Text("bootstrap.host") == "" {
			f.Set("bootstrap.host", at.Host, "the endpoint")
		}
		if f.Text("bootstrap.port") == "" {
			f.Set("bootstrap.port", mirror.DefaultPort, "the engine's default")
		}
		if !c.Spec.Workerless && (c.NodeRank == 0 || c.Mirror != "") {
			d.mirror = kind
		}
		if d.mirror != "" && f.Text("bootstrap.host") == "" {
			return errors.New("the ranks are read from the bootstrap server: give --bootstrap, or an --endpoint such as http://192.0.2.10:8100")
		}
	case c.Spec.Bootstrap == nil || report.Switched:
		delete(f, "bootstrap.host")
	}
	if f.Text("bootstrap.host") == "" {
		maps.DeleteFunc(f, func(field string, _ learn.Fact) bool { return strings.HasPrefix(field, "bootstrap.") })
	}
	switch {
	case c.Spec.Workerless, d.mirror != "", role == "":
	case len(report.Workers) > 0:
		d.workers = report.Workers
	default:
		f.Set("workerless", true, fmt.Sprintf("this %s engine shows no ranks", role))
	}
	return nil
}
