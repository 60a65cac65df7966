package plan

import (
	"net/url"

	"github.com/kvregistry/kvregistry/engine"
)

// ascendLayerwise is vllm-ascend's MooncakeLayerwiseConnector, in which the
// producer writes each layer as it is computed.
type ascendLayerwise struct{}

func (ascendLayerwise) check(p *pair) {
	w := p.byReplicas()
	if p.checkAscendGrids(w) && w.from.replicas%w.to.replicas != 0 {
		report, code := p.unknown, Unsupported
		if w.from.replicas < w.to.replicas { // Upstream asserts only that each of the consumer's gets one.
			report, code = p.limit, DCPMismatch
		}
		report(code, p.dcp(), "ascend-layerwise needs the producer's copies of the cache (%d) to be a multiple of the consumer's (%d)",
			w.from.replicas, w.to.replicas)
	}
	if p.p.PP > 1 || p.c.PP > 1 {
		p.unknown(Unsupported, p.pp(), "ascend-layerwise has no known rule for stages")
	}
	switch {
	case !p.blocksDiffer():
	case p.consumer.KV.BlockSize%p.producer.KV.BlockSize != 0:
		p.limit(KVMismatch, p.blocks(), "ascend-layerwise needs the consumer's to be a multiple of the producer's")
	case p.p.PCP*p.p.DCP*p.c.DCP > 1:
		p.limit(KVMismatch, p.blocks(), "ascend-layerwise needs them equal with PCP or DCP")
	}
}

func (ascendLayerwise) link(p *pair) topology {
	w := p.byReplicas()
	w.period = w.to.replicas
	return topology{stages: p.stages(), wiring: w}
}

func (ascendLayerwise) route(r *request) error {
	if u, err := url.Parse(r.callbackURL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return engine.Errorf(engine.CodeInvalid, "callback_url must be an http or https URL: "+
			"an ascend-layerwise consumer posts its blocks there, for the router to pass to the producer")
	}
	_, decode := r.vllm("xfer-", ConsumerFirst)
	decode["metaserver"] = r.callbackURL
	r.Producer.Forward = []string{kvParams}
	return nil
}
