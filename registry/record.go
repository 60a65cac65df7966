package registry

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// nextRecord returns the name's record after this registration, or nil if it stays.
func (p *pendingRegistration) nextRecord(e *view.Entry) *store.Record {
	if e.Boot == nil || e.Boot.Summary.BootID != p.reg.BootID {
		first := p.newBoot(e)
		rec := &store.Record{Boot: first, Spec: p.reg.Spec}
		if e.Boot != nil {
			rec = successorRecord(e.Boot, first, p.reg.Spec, p.opts.Retention)
		}
		rec.Provisional, rec.By, rec.Leases = p.reg.Provisional, p.by.Name, []lease.ID{p.lease.ID}
		rec.Nodes, _ = p.join(nil)
		// A request that was held up on its way makes the boot look younger than it is.
		rec.BornAt = slices.MinFunc([]time.Time{p.bornAt, first.StartedAt}, time.Time.Compare)
		if p.reg.Generation != 0 {
			p.restore(rec)
		}
		remember(rec, view.BuildRankSet(&p.reg.Spec, slices.Values([]*store.LeaseRecord{p.lease})))
		return rec
	}
	was := e.Boot.Record
	rec := *was
	rec.Boot.Generation, rec.Boot.EndedAt = max(rec.Boot.Generation, p.reg.Generation), time.Time{}
	rec.EndpointYielded = false
	if was.Provisional {
		rec.Spec, rec.Provisional = p.reg.Spec, p.reg.Provisional
	}
	if was.Provisional && !p.reg.Provisional {
		rec.By = p.by.Name
	}
	// Only a complete set is remembered, so that n processes write the record twice, not n times.
	if after, complete := p.ranksAfter(e, &rec.Spec); complete {
		remember(&rec, after)
	}
	var joined bool
	rec.Nodes, joined = p.join(was.Nodes)
	sameBoot := rec.Boot.Generation == was.Boot.Generation && was.Boot.EndedAt.IsZero()
	if sameBoot && rec.Version == was.Version && !was.Provisional && !was.EndpointYielded && !joined {
		return nil
	}
	const rememberedLeases = 64
	others := e.OtherLeases(p.lease.ID)
	rec.Leases = []lease.ID{p.lease.ID}
	for _, l := range others[:min(len(others), rememberedLeases-1)] {
		rec.Leases = append(rec.Leases, l.ID)
	}
	return &rec
}

// ranksAfter returns the boot's ranks with this registration, if that leaves none missing.
func (p *pendingRegistration) ranksAfter(e *view.Entry, spec *engine.Spec) (after view.RankSet, complete bool) {
	if !e.Boot.Record.Provisional && e.Boot.MissingCount > len(p.lease.Workers) {
		return after, false
	}
	after = view.BuildRankSet(spec, slices.Values(append(e.OtherLeases(p.lease.ID), p.lease)))
	return after, after.MissingCount == 0
}

// newBoot gives a boot that is new to the store its generation and start time.
func (p *pendingRegistration) newBoot(e *view.Entry) engine.Boot {
	now := store.Now()
	b := engine.Boot{BootID: p.reg.BootID, Generation: p.reg.Generation, StartedAt: now}
	if b.Generation != 0 {
		// It returns after etcd lost its data, and its generation is when it started.
		if then := time.UnixMilli(b.Generation).UTC(); then.Before(now) && then.After(now.AddDate(-10, 0, 0)) {
			b.StartedAt = then
		}
		return b
	}
	b.Generation = now.UnixMilli()
	if e.Boot != nil {
		b.Generation = max(b.Generation, e.Boot.Summary.Generation+1)
	}
	// It outranks the endpoint's last owner, within the same millisecond too.
	if e.Space != nil {
		if owner := e.Space.EndpointOwner(&p.reg.Spec); owner != nil {
			b.Generation = max(b.Generation, owner.Boot.Summary.Generation+1)
		}
	}
	return b
}

// join returns the nodes with the registration's in the place of its rank, and whether that is a change.
func (p *pendingRegistration) join(nodes []engine.Node) (_ []engine.Node, changed bool) {
	node := p.reg.Node
	if node == nil {
		return nodes, false
	}
	i, found := slices.BinarySearchFunc(nodes, node.Rank, func(n engine.Node, rank int) int { return cmp.Compare(n.Rank, rank) })
	if !found {
		return slices.Insert(slices.Clone(nodes), i, *node), true
	}
	if nodes[i].Equal(*node) {
		return nodes, false
	}
	return slices.Replace(slices.Clone(nodes), i, i+1, *node), true
}

// restore gives a boot that returns after etcd lost it what had kept it out of routing.
// It grants no more than the caller could ask for: nothing outlives the boot or holds for another.
func (p *pendingRegistration) restore(rec *store.Record) {
	if d := p.reg.Drain; d != nil && rec.Drain == nil {
		rec.Drain = &store.Drain{Drain: engine.Drain{Reason: d.Reason, By: p.by.Name, At: d.At}, Own: !p.by.Admin && d.By == p.by.Name}
	}
	if c := p.reg.Cordon; c != nil {
		rec.Cordon = &engine.Cordon{Host: c.Host, Reason: c.Reason, By: p.by.Name, At: c.At}
	}
}
