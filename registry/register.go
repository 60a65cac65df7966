package registry

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// errRestage means that the workers' data must be written (again) before the commit.
var errRestage = errors.New("the lease lapsed while its data was being written")

// Caller is who makes a write.
type Caller struct {
	// Name is that of the token, if there is one.
	Name string
	// Admin may drain any engine; others only the boots that they registered.
	Admin bool
}

// Register declares all that a lease holds, given a normalized registration.
// It returns the engine, and the lease's TTL in seconds. Its refusals are
// CodeSuperseded, CodeDown, CodeSpecConflict, CodeRankConflict, CodeInvalid,
// and those of the limits and of etcd.
func (r *Registry) Register(ctx context.Context, namespace, name string, reg *engine.Registration, by Caller) (*Boot, int, error) {
	if ahead := time.Until(time.UnixMilli(reg.Generation)); ahead > time.Hour {
		return nil, 0, engine.Errorf(engine.CodeInvalid, "generation is %d, over an hour ahead of this server's clock: send the one that the registry gave, or none", reg.Generation)
	}
	done, err := r.admit(ctx)
	if err != nil {
		return nil, 0, err
	}
	defer done()
	a := newApplication(r, ref{namespace, name}, reg, by)
	for range 3 {
		var b *Boot
		if b, err = a.submit(ctx); err == nil {
			return b, a.holding.TTL, nil
		}
		if !errors.Is(err, errRestage) && !errors.Is(err, errLapsed) && !errors.Is(err, lease.ErrNotFound) {
			break
		}
	}
	return nil, 0, refusal(err)
}

// application is one registration on its way to etcd.
type application struct {
	*Registry
	at      ref
	reg     *engine.Registration
	holding *holding
	// encoded has each worker as lookups return it.
	encoded [][]byte
	renewed time.Time
	// inline is data small enough to go with the commit; staged is data written ahead.
	inline []clientv3.Op
	staged bool
}

func newApplication(r *Registry, at ref, reg *engine.Registration, by Caller) *application {
	a := &application{Registry: r, at: at, reg: reg, holding: &holding{
		Namespace: at.namespace, Name: at.name, BootID: reg.BootID,
		Seq: reg.Seq, Ready: reg.Ready == nil || *reg.Ready, By: by.Name,
	}}
	slices.SortFunc(reg.Workers, func(x, y engine.Worker) int { return reg.Parallel.Index(x.Rank) - reg.Parallel.Index(y.Rank) })
	for i := range reg.Workers {
		w := &reg.Workers[i]
		data := marshal(w)
		a.encoded = append(a.encoded, data)
		a.holding.Members = append(a.holding.Members, member{
			Rank: w.Rank, Host: w.Host, Ports: w.Ports, EngineID: w.EngineID, Digest: digestOf(data), Size: len(data),
		})
	}
	a.holding.link(lease.Derive(at.namespace, reg.Lease), 0)
	return a
}

func (a *application) submit(ctx context.Context) (*Boot, error) {
	// Look first, so that a refused registration leaves no lease and no data.
	old, err := a.preview()
	if err != nil {
		if err := a.sync(ctx); err != nil {
			return nil, err
		}
		if old, err = a.preview(); err != nil {
			return nil, err
		}
	}
	if err := a.grant(ctx, old); err != nil {
		return nil, err
	}
	if a.inline, a.staged = nil, false; !a.outdated(old) && !a.sameWorkers(old) {
		if err := a.stage(ctx); err != nil {
			return nil, err
		}
	}
	b, err := a.commit(ctx, a.at, a.decide)
	if err != nil {
		return nil, err
	}
	// Another boot may have taken over between the commit and the view.
	if b == nil {
		return nil, errRestage
	}
	if b.Summary.BootID != a.reg.BootID {
		return nil, superseded(b, a.reg.BootID)
	}
	if err := a.keepAlive(ctx); err != nil {
		return nil, err
	}
	a.vouchFor(a.holding.id, a.renewed, a.holding.TTL)
	return b, nil
}

// preview returns the refusal that the view suggests, or what the lease holds.
func (a *application) preview() (old *holding, err error) {
	v := a.view
	v.mu.RLock()
	defer v.mu.RUnlock()
	return a.check(v, v.entryOrBlank(a.at))
}

// grant never brings back a lease that the view still shows. A takeover may
// have revoked it, and a lagging replica would then renew the old boot.
func (a *application) grant(ctx context.Context, old *holding) (err error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	a.renewed = time.Now()
	defer a.metrics.timeEtcd("grant", a.renewed)
	if old == nil {
		a.holding.TTL, err = a.leases.Grant(ctx, a.holding.id, a.reg.TTLSeconds)
		return err
	}
	if a.holding.TTL, err = a.leases.Renew(ctx, old.id); !errors.Is(err, lease.ErrNotFound) {
		return err
	}
	return cmp.Or(a.view.await(ctx, func() bool {
		now, _ := a.view.held(old.id)
		return now != old
	}), err)
}

// keepAlive renews the lease during a slow write, as its owner cannot yet.
func (a *application) keepAlive(ctx context.Context) error {
	if time.Since(a.renewed) < time.Duration(a.holding.TTL)*time.Second/5 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	a.renewed = time.Now()
	_, err := a.leases.Renew(ctx, a.holding.id)
	return err
}

func (a *application) outdated(old *holding) bool { return old != nil && old.Seq > a.reg.Seq }

func (a *application) sameWorkers(old *holding) bool {
	if old == nil {
		return len(a.encoded) == 0
	}
	return slices.EqualFunc(old.Members, a.holding.Members, func(x, y member) bool { return x.Digest == y.Digest })
}

func (a *application) decide(v *view, e *entry) (*change, error) {
	old, err := a.check(v, e)
	if err != nil || a.outdated(old) {
		return nil, err
	}
	h, keys := a.holding, a.store.keys
	var revision int64
	if old != nil {
		revision = old.revision
	}
	c := &change{record: a.nextRecord(e), guards: []clientv3.Cmp{clientv3.Compare(clientv3.ModRevision(keys.holding(h.id)), "=", revision)}}
	batch := h.Batch
	switch {
	case a.sameWorkers(old):
		if old != nil {
			h.Batch = old.Batch
		}
	case a.inline == nil && !a.staged && len(a.encoded) > 0:
		return nil, errRestage
	default:
		// A lease's first small registration has nothing to replace.
		if c.ops = slices.Clip(a.inline); old != nil || a.staged {
			c.ops = append(c.ops, keys.dropOtherBatches(h)...)
		}
		if a.staged {
			c.needs = keys.chunk(h, 0, 0)
		}
	}
	c.ops = append(c.ops, clientv3.OpPut(keys.holding(h.id), pack(h), clientv3.WithLease(clientv3.LeaseID(h.id))))
	h.Batch = batch
	return c, nil
}

// nextRecord returns the name's record after this registration, or nil if it stays.
func (a *application) nextRecord(e *entry) *record {
	others := func(yield func(*holding) bool) {
		for h := range e.current {
			if h.id != a.holding.id && !h.lapsed && h.BootID == a.reg.BootID && !yield(h) {
				return
			}
		}
		yield(a.holding)
	}
	after := muster(&a.reg.Spec, others)
	if e.record == nil || e.record.Boot.BootID != a.reg.BootID {
		first := a.firstEntry(e)
		rec := &record{Boot: first, Spec: a.reg.Spec}
		if e.boot != nil {
			rec = e.boot.succeed(first, a.reg.Spec, a.opts.Retention)
		}
		rec.remember(after)
		return rec
	}
	rec := *e.record
	rec.Boot.Generation, rec.Boot.EndedAt = max(rec.Boot.Generation, a.reg.Generation), time.Time{}
	// Only a complete set is remembered, so that n processes write the record twice, not n times.
	if len(after.missing) == 0 {
		rec.remember(after)
	}
	if was := e.record; rec.Version == was.Version && rec.Boot.Generation == was.Boot.Generation && was.Boot.EndedAt.IsZero() {
		return nil
	}
	return &rec
}

// firstEntry gives a boot that is new to the store its generation and start time.
func (a *application) firstEntry(e *entry) engine.Boot {
	now := timestamp()
	b := engine.Boot{BootID: a.reg.BootID, Generation: a.reg.Generation, StartedAt: now}
	if b.Generation != 0 {
		// It returns after etcd lost its data, and its generation is when it started.
		if then := time.UnixMilli(b.Generation).UTC(); then.Before(now) && then.After(now.AddDate(-10, 0, 0)) {
			b.StartedAt = then
		}
		return b
	}
	b.Generation = now.UnixMilli()
	if e.record != nil {
		b.Generation = max(b.Generation, e.record.Boot.Generation+1)
	}
	// It outranks the endpoint's last owner, within the same millisecond too.
	if e.space != nil {
		if c := e.space.endpoints[endpointOf(&a.reg.Spec)]; c != nil {
			b.Generation = max(b.Generation, c.latest.record.Boot.Generation+1)
		}
	}
	return b
}
