package registry

import (
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// spareLeases is how many leases an engine may have that hold no rank, as agents' do.
const spareLeases = 1024

// checkQuotas judges by the view, so writes in flight can overshoot a little.
func (p *pendingRegistration) checkQuotas(s *view.EtcdState, e *view.Entry, old *store.LeaseRecord) error {
	opts, b := p.opts, e.Boot
	var used int64
	switch {
	case e.Space == nil && s.LiveNamespaces() >= opts.MaxNamespaces:
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitNamespaces,
			"the registry has its limit of %d namespaces with live engines: use an existing one, or raise the limit", opts.MaxNamespaces)
	case e.Space == nil:
	case (b == nil || b.Summary.State == engine.Down) && e.Space.Live() >= opts.MaxEngines:
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitEngines,
			"namespace %s has its limit of %d engines: stop one, or raise the limit", e.Namespace, opts.MaxEngines)
	default:
		used = e.Space.Bytes
	}
	sameBoot := b != nil && b.Summary.BootID == p.reg.BootID
	if sameBoot && old == nil && b.Leases >= b.Summary.Parallel.Size()+spareLeases {
		return engine.Errorf(engine.CodeRateLimited,
			"%s has %d leases, the most for its number of ranks: renew a lease instead of making new ones", e.Name, b.Leases)
	}
	if more := p.growth(e, old, (*store.LeaseRecord).Bytes); more > 0 && used+more > opts.MaxBytes {
		return engine.OverLimit(engine.CodeTooLarge, engine.LimitWorkerBytes,
			"namespace %s holds %d bytes of worker data, and %d more is over its limit of %d", e.Namespace, used, more, opts.MaxBytes)
	}
	more := p.growth(e, old, view.LeaseBytes)
	switch {
	case b == nil:
		more += view.RecordBytes(p.specBytes)
	case !sameBoot || b.Record.Provisional:
		more += max(view.RecordBytes(p.specBytes)-view.RecordBytes(b.Record.Size), 0)
	}
	return checkViewBytes(s, e, more, opts)
}

// growth is what the registration's lease measures, less the leases that it replaces.
func (p *pendingRegistration) growth(e *view.Entry, old *store.LeaseRecord, measure func(*store.LeaseRecord) int64) int64 {
	more := measure(p.lease)
	switch {
	case old != nil:
		more -= measure(old)
	case e.Boot != nil && e.Boot.Summary.BootID != p.reg.BootID:
		for l := range e.CurrentLeases {
			more -= measure(l)
		}
	}
	return more
}

func checkViewBytes(s *view.EtcdState, e *view.Entry, more int64, opts *Options) error {
	var held int64
	if e.Space != nil {
		held = e.Space.ViewBytes
	}
	if more > 0 && !admission.Fits(held, more, opts.MaxViewBytes-s.ViewBytes) {
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitViewBytes, "the specs, ranks and history of namespace %s take about "+
			"%d bytes of memory, which is its share of the limit of %d: stop some engines, or raise the limit",
			e.Namespace, held, opts.MaxViewBytes)
	}
	return nil
}
