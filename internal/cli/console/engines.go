package console

import (
	"cmp"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// Engines writes a table of engines. A wide one has more columns and is never cut.
// mark gives the code of a finding for each engine that has one.
func (p *Printer) Engines(engines []engine.Summary, mark func(*engine.Summary) string, wide bool) {
	columns := []column{
		{"NAMESPACE", whole}, {"NAME", whole}, {"ROLE", whole}, {"STATE", whole}, {"MODEL", cut}, {"AGE", optional}, {"LAYOUT", optional},
		{"BOOT", optional}, {"HOSTS", optional}, {"CONNECTOR", optional}, {"ENDPOINT", optional}, {"LABELS", optional}, {"NOTE", cut},
	}
	rows := make([][]string, len(engines))
	for i := range engines {
		s := &engines[i]
		boot, hosts, connector, endpoint, labels := shortID(s.BootID), joinFirst(hostsOf(s), 1), "", "", ""
		if wide {
			boot, hosts = s.BootID, strings.Join(hostsOf(s), ",")
			connector, endpoint, labels = string(s.Connector), s.Endpoint, keyValues(s.Labels)
		}
		rows[i] = []string{
			either(p.AllNamespaces, s.Namespace, ""), s.Name, cmp.Or(string(s.Role), "?"), string(s.State), cmp.Or(modelName(s.Model), "?"),
			shortDuration(time.Since(s.StartedAt)), knownLayout(s), boot, hosts, connector, endpoint, labels,
			joinNonEmpty(either(mark(s) != "", "! ", "")+cmp.Or(stateReason(s, 2), mark(s)), strings.Join(s.Warnings, ", ")),
		}
	}
	if wide {
		defer func(width int) { p.Width = width }(p.Width)
		p.Width = 0
	}
	p.table("", columns, rows)
}

// hostsOf returns the hosts of the workers or, for an engine without any, those at which it is dialled, or else its nodes.
func hostsOf(s *engine.Summary) (hosts []string) {
	if len(s.Hosts) > 0 {
		return s.Hosts
	}
	if dialled := s.ListenHosts(); len(dialled) > 0 {
		return dialled
	}
	for i := range s.Nodes {
		hosts = append(hosts, s.Nodes[i].Name)
	}
	return hosts
}

// Conflicts warns of the first few things that several engines claim.
func (p *Printer) Conflicts(conflicts []plan.Conflict) {
	const most = 8
	for _, c := range conflicts[:min(len(conflicts), most)] {
		p.Remark("warning: %s", c.String())
	}
	if len(conflicts) > most {
		p.Remark("warning: and %s; `kvregistry describe` shows an engine's own", count(len(conflicts)-most, "more conflict"))
	}
}

// Engine writes one engine's summary.
func (p *Printer) Engine(s *engine.Summary) {
	p.field("Name", s.Name)
	p.field("Namespace", s.Namespace)
	p.field("State", state(s, 32))
	if d := s.Drain; d != nil {
		p.field("Drain", joinNonEmpty(ago(d.At), unlessZero("by %s", d.By), unlessZero("%q", d.Reason), either(d.Sticky, "sticky", "")))
	}
	if c := s.Cordon; c != nil {
		p.field("Cordon", joinNonEmpty("on "+c.Host, ago(c.At), unlessZero("by %s", c.By), unlessZero("%q", c.Reason)))
	}
	for _, warning := range s.Warnings {
		if warning == engine.WarningEngineIDReused {
			warning += ": connectors that cache by engine id will not notice the restart"
		}
		p.field("Warning", warning)
	}
	if s.Provisional {
		p.field("Spec", "provisional: only what is known so far")
	}
	p.field("Role", cmp.Or(string(s.Role), "not known yet"))
	p.field("Connector", joinNonEmpty(string(s.Connector), strings.Join(s.Features, ", ")))
	p.field("Model", joinNonEmpty(cmp.Or(modelName(s.Model), "not known yet"), either(s.Model.Layers > 0, count(s.Model.Layers, "layer"), ""),
		either(s.Model.KVHeads > 0, count(s.Model.KVHeads, "KV head"), ""),
		either(s.Model.MLA != nil && *s.Model.MLA, "MLA", ""), either(s.Model.Hybrid != nil && *s.Model.Hybrid, "hybrid", ""),
		unlessZero("context length %d", s.Model.ContextLength)))
	p.field("Weights", s.Model.Weights)
	p.field("KV", joinNonEmpty(s.KV.DType, unlessZero("block size %d", s.KV.BlockSize), s.KV.Layout, unlessZero("hash %s", s.KV.Hash),
		unlessZero("fabric %s", s.KV.Fabric)))
	p.field("Settings", joinNonEmpty(unlessZero("version %s", s.KV.EngineVersion), unlessZero("path %s", s.KV.ModelPath),
		unlessZero("model dtype %s", s.KV.ModelDType), unlessZero("KV dtype setting %s", s.KV.DTypeSetting),
		unlessZero("attention %s", s.KV.AttentionBackend), unlessZero("transfer by %s", s.KV.TransferBackend),
		unlessZero("transfer mode %s", s.KV.TransferMode), unlessZero("draft %s", s.KV.Draft), unlessZero("draft model %s", s.KV.DraftModel),
		unlessZero("sliding window dtype %s", s.KV.SlidingWindowDType), unlessZero("hybrid manager %s", onOrOff(s.KV.HybridManager))))
	p.field("Layout", joinNonEmpty(knownLayout(s), unlessZero("DP offset %d", s.Parallel.DPOffset), either(s.Workerless, "workerless", "")))
	p.field("Endpoint", joinNonEmpty(s.Endpoint, unlessZero("held by %s", s.EndpointHolder)))
	if b := s.Bootstrap; b != nil {
		p.field("Bootstrap", net.JoinHostPort(b.Host, fmt.Sprint(b.Port)))
	}
	const mostSources = 32
	for _, e := range s.KVEvents[:min(len(s.KVEvents), mostSources)] {
		p.field("KV events", joinNonEmpty(fmt.Sprintf("dp %d at %s", e.DP, e.Endpoint), unlessZero("replay at %s", e.ReplayEndpoint),
			unlessZero("topic %q", e.Topic), unlessZero("block size %d", e.BlockSize)))
	}
	if more := len(s.KVEvents) - mostSources; more > 0 {
		p.field("KV events", "and "+count(more, "more rank"))
	}
	p.field("Hosts", joinFirst(hostsOf(s), 32))
	for _, n := range s.Nodes[:min(len(s.Nodes), 32)] {
		p.field("Node", joinNonEmpty(n.Name+either(n.Lost, " (lost)", ""), joinFirst(n.Addresses, 8)))
	}
	p.field("Labels", keyValues(s.Labels))
	p.field("Boot", fmt.Sprintf("%s, generation %d", s.BootID, s.Generation))
	p.field("Version", s.Version)
	p.field("Started", timestamp(s.StartedAt))
}

// Workers writes the workers of a lookup, with their first addresses.
func (p *Printer) Workers(l *engine.Lookup) {
	rows := make([][]string, len(l.Workers))
	for i, w := range l.Workers {
		addresses, payload := "", ""
		if len(w.KVBaseAddrs) > 0 {
			addresses = w.KVBaseAddrs[0].String() + unlessZero(" +%d", len(w.KVBaseAddrs)-1)
		}
		if len(w.Payload) > 0 {
			payload = humanize.IBytes(uint64(len(w.Payload)))
		}
		rows[i] = []string{rankName(l.Engine.Parallel, w.Rank), w.Host, keyValues(w.Ports), addresses, payload, w.EngineID}
	}
	p.table("", []column{{"RANK", whole}, {"HOST", whole}, {"PORTS", whole}, {"KV ADDRESSES", whole}, {"PAYLOAD", optional},
		{"ENGINE ID", optional}}, rows)
}

// Change writes one line of a watch.
func (p *Printer) Change(s engine.Summary) {
	p.Line("%s  %s  %s  boot %s%s  %s", time.Now().Format("15:04:05.000"), s.Name, state(&s, 4), shortID(s.BootID),
		unlessZero("  version %s", shortID(s.Version)), joinFirst(hostsOf(&s), 2))
}

// ChangeJSON is Change as one line of JSON.
func (p *Printer) ChangeJSON(s engine.Summary) {
	event := engine.EventEngine
	if s.State == engine.Down {
		event = engine.EventDown
	}
	p.encode(struct {
		Event  string         `json:"event"`
		Engine engine.Summary `json:"engine"`
	}{event, s})
}

// WatchStatus says that a watch has connected, disconnected or become unsettled.
func (p *Printer) WatchStatus(s client.TableStatus) {
	switch now := time.Now().Format("15:04:05.000"); {
	case !s.Connected:
		p.Remark("%s  disconnected, retrying: %v", now, s.Err)
	case !s.Settled:
		p.Remark("%s  connected, but the registry is unsettled: engines that seem to be gone are kept", now)
	default:
		p.Remark("%s  connected and up to date", now)
	}
}

// Gaps warns of models that would be left with no prefill or decode engine to serve with.
func (p *Printer) Gaps(gaps []fleet.Gap) {
	for _, g := range gaps {
		p.Remark("warning: without %s, %s has no ready %s engine%s", joinFirst(g.Leaving, 4),
			modelName(engine.Model{Name: g.Model, Revision: g.Revision}), g.Role, either(g.Unpaired, " that pairs", ""))
	}
}

// State writes an engine's state after a change to it.
func (p *Printer) State(s *engine.Summary) {
	why := either(s.Drain != nil && s.Drain.Sticky, ", and stays drained across restarts", "")
	if s.Cordon != nil {
		why += ", and its host " + s.Cordon.Host + " is cordoned"
	}
	p.Line("%s is %s%s", p.Name(s.Namespace, s.Name), state(s, 4), why)
}

// NoEngines says that a list is empty, and where else to look. known may be nil.
func (p *Printer) NoEngines(namespace string, known *engine.Namespaces) {
	p.Remark("No engine matches in %s.", p.Where(namespace))
	if known == nil {
		return
	}
	down := 0
	for _, ns := range known.Namespaces {
		if p.AllNamespaces || ns.Name == namespace {
			down += ns.Engines[engine.Down]
		}
	}
	if down > 0 {
		p.Remark("--state all includes the %s that went down.", count(down, "engine"))
	}
	p.OtherNamespaces(namespace, known)
}

// OtherNamespaces says where else there are engines.
func (p *Printer) OtherNamespaces(namespace string, known *engine.Namespaces) {
	var others []string
	for _, ns := range known.Namespaces {
		if !p.AllNamespaces && ns.Name != namespace {
			others = append(others, ns.Name)
		}
	}
	if len(others) > 0 {
		p.Remark("-n picks another namespace: %s.", joinFirst(others, 8))
	}
}

// Registered writes the registry's answer to a registration.
func (p *Printer) Registered(s *engine.Summary) {
	p.Line("%s is registered as boot %s, and is %s", s.Name, s.BootID, state(s, 4))
	for _, warning := range s.Warnings {
		p.Remark("warning: %s", warning)
	}
	p.Remark("Holding the lease until interrupted.")
}
