package plan

import (
	"cmp"
	"fmt"

	"github.com/kvregistry/kvregistry/engine"
)

// A pair is a producer and a consumer being judged. What only one of them says about the
// model is taken to hold for both.
type pair struct {
	producer, consumer *engine.Spec
	// p and c are their sizes, with the defaults filled in.
	p, c engine.Parallel
	// name is the producer's connector, or the consumer's if that is generic.
	name engine.Connector
	// upstream is nil for a connector that has no releases.
	upstream                         *upstream
	producerVersion, consumerVersion version
	mla, hybrid                      bool
	// heads is 1 for MLA. It and layers are 0 when neither side gives them.
	heads, layers int
	// newest gives every change to a side whose version is vague.
	newest   bool
	findings []finding
	// failsOnField says that there is a failure which no guess can lift.
	failsOnField bool
}

func newPair(producer, consumer *engine.Spec) *pair {
	p := &pair{
		producer: producer, consumer: consumer,
		p: producer.Parallel.WithDefaults(), c: consumer.Parallel.WithDefaults(),
		name:   connectorName(producer),
		heads:  cmp.Or(producer.Model.KVHeads, consumer.Model.KVHeads),
		layers: cmp.Or(layerCount(producer), layerCount(consumer)),
	}
	if p.name == engine.Generic {
		p.name = connectorName(consumer)
	}
	p.upstream = upstreamOf(p.name)
	p.producerVersion = parseVersion(producer.KV.EngineVersion)
	p.consumerVersion = p.producerVersion
	if consumer.KV.EngineVersion != producer.KV.EngineVersion {
		p.consumerVersion = parseVersion(consumer.KV.EngineVersion)
	}
	if mla := cmp.Or(producer.Model.MLA, consumer.Model.MLA); mla != nil && *mla {
		p.mla, p.heads = true, 1
	}
	hybrid := cmp.Or(producer.Model.Hybrid, consumer.Model.Hybrid)
	p.hybrid = hybrid != nil && *hybrid
	return p
}

func connectorName(s *engine.Spec) engine.Connector { return cmp.Or(s.Connector, engine.Generic) }

func (p *pair) sameConnector() bool { return connectorName(p.producer) == connectorName(p.consumer) }

func (p *pair) topology() topology { return connectorOf(p.name).link(p) }

// A subject is the field that a finding is about, with the producer's value and the consumer's.
type subject struct {
	field              string
	producer, consumer any
}

func (p *pair) tp() subject  { return subject{"parallel.tp", p.p.TP, p.c.TP} }
func (p *pair) pp() subject  { return subject{"parallel.pp", p.p.PP, p.c.PP} }
func (p *pair) dcp() subject { return subject{"parallel.dcp", p.p.DCP, p.c.DCP} }
func (p *pair) pcp() subject { return subject{"parallel.pcp", p.p.PCP, p.c.PCP} }

func (p *pair) blocks() subject {
	return subject{"kv.block_size", p.producer.KV.BlockSize, p.consumer.KV.BlockSize}
}

func (p *pair) layouts() subject {
	return subject{"kv.layout", p.producer.KV.Layout, p.consumer.KV.Layout}
}

func (p *pair) add(s severity, code string, on subject, rule string) {
	detail := fmt.Sprintf("%s is %s on the producer and %s on the consumer: %s", on.field, show(on.producer), show(on.consumer), rule)
	p.findings = append(p.findings, finding{engine.Mismatch{Code: code, Detail: detail}, s})
}

// fail is for what corrupts, hangs or is compared by a handshake. It fails on every version.
func (p *pair) fail(code string, on subject, rule string, args ...any) {
	p.add(failing, code, on, fmt.Sprintf(rule, args...))
}

// limit is for what upstream refuses loudly, so that a newer release will either refuse it too or serve it.
func (p *pair) limit(code string, on subject, rule string, args ...any) {
	if p.limitsChecked() {
		p.fail(code, on, rule, args...)
		return
	}
	s := unlinked
	// Links are defined for any heads, stages and layouts, and for any block sizes unless tokens are dealt out.
	if code == ReplicatedHeads || code == PPMismatch || code == KVMismatch && p.p.PCP*p.p.DCP*p.c.DCP == 1 {
		s = doubted
	}
	p.add(s, code, on, fmt.Sprintf("%s (last checked on %s %s)", fmt.Sprintf(rule, args...), p.upstream.Name, p.upstream.Checked))
}

// doubt is for what may matter, and leaves the links as they are.
func (p *pair) doubt(code string, on subject, rule string, args ...any) {
	p.add(doubted, code, on, fmt.Sprintf(rule, args...))
}

// unknown is a doubt that leaves the links unknown.
func (p *pair) unknown(code string, on subject, rule string, args ...any) {
	p.add(unlinked, code, on, fmt.Sprintf(rule, args...))
}

// A literal is shown without quotes.
type literal string

// show leaves text as it is between the quotes, so that other languages'
// clients can give the same details. Validation keeps control characters out.
func show(value any) string {
	text, ok := value.(string)
	switch {
	case !ok:
		return fmt.Sprint(value)
	case text == "":
		return "absent"
	}
	return `"` + text + `"`
}

// differ reports whether both sides give a value, and not the same one.
func differ[T comparable](a, b T) bool {
	var absent T
	return a != absent && b != absent && a != b
}
