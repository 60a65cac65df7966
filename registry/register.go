package registry

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Caller is who makes a write.
type Caller struct {
	// Name is that of the token, if there is one.
	Name string
	// Admin may drain any engine; others only the boots that they registered.
	Admin bool
}

// Register declares all that a lease holds. reg must have been through its
// Normalize. It returns the engine, and the lease's TTL in seconds. Its refusals
// are CodeSuperseded, CodeDown, CodeSpecConflict, CodeRankConflict, CodeInvalid,
// and those of the limits and of etcd.
func (r *Registry) Register(ctx context.Context, namespace, name string, reg *engine.Registration, by Caller) (Engine, int, error) {
	if err := checkRegistration(namespace, name, reg); err != nil {
		return Engine{}, 0, err
	}
	p := newPendingRegistration(r, store.Ref{Namespace: namespace, Name: name}, reg, by)
	if err := r.CheckWritable(ctx); err != nil {
		return Engine{}, 0, err
	}
	for attempt := 1; ; attempt++ {
		b, err := p.submit(ctx)
		if err == nil {
			return Engine{b}, p.lease.TTL, nil
		}
		lapsed := errors.Is(err, store.ErrRestage) || errors.Is(err, rpctypes.ErrLeaseNotFound) || errors.Is(err, lease.ErrNotFound)
		if !lapsed || attempt == 3 {
			return Engine{}, 0, store.Refusal(err)
		}
	}
}

func checkRegistration(namespace, name string, reg *engine.Registration) error {
	if err := engine.CheckName("the namespace", namespace); err != nil {
		return err
	}
	if err := engine.CheckName("the engine's name", name); err != nil {
		return err
	}
	if reg.Parallel.Size() == 0 || reg.TTLSeconds == 0 {
		return engine.Errorf(engine.CodeInvalid, "the registration has no defaults filled in: call its Normalize first")
	}
	return nil
}

// pendingRegistration is one registration on its way to etcd.
type pendingRegistration struct {
	*committer
	opts      *Options
	roster    *rosterKeeper
	reg       *engine.Registration
	lease     *store.LeaseRecord
	specBytes int64
	by        Caller
	// bornAt is zero unless the registration gave its age.
	bornAt time.Time
	// encoded has each worker as lookups return it.
	encoded [][]byte
	// data is nil until encoded has been staged.
	data    *store.WorkerData
	renewed time.Time
}

func newPendingRegistration(r *Registry, at store.Ref, reg *engine.Registration, by Caller) *pendingRegistration {
	p := &pendingRegistration{committer: r.committer, opts: &r.opts, reg: reg, by: by, lease: &store.LeaseRecord{
		Namespace: at.Namespace, Name: at.Name, BootID: reg.BootID,
		Seq: reg.Seq, Ready: reg.Ready == nil || *reg.Ready, By: by.Name,
		UnreadyReason: reg.UnreadyReason, Warnings: reg.Warnings, Provisional: reg.Provisional,
		WatchesWork: reg.WatchesWork, IdleForDrain: reg.IdleForDrain, Node: reg.Node, Unreachable: reg.Unreachable,
	}}
	p.roster = r.roster
	if reg.AgeMS > 0 {
		p.bornAt = store.Now().Add(-time.Duration(reg.AgeMS) * time.Millisecond)
	}
	p.specBytes = int64(len(store.Marshal(&reg.Spec)))
	slices.SortFunc(reg.Workers, func(x, y engine.Worker) int { return reg.Parallel.Index(x.Rank) - reg.Parallel.Index(y.Rank) })
	for i := range reg.Workers {
		w := &reg.Workers[i]
		data := store.Marshal(w)
		p.encoded = append(p.encoded, data)
		p.lease.Workers = append(p.lease.Workers, store.WorkerMeta{
			Rank: w.Rank, Host: w.Host, Ports: w.Ports, EngineID: w.EngineID, Digest: store.DigestOf(data), Size: len(data),
		})
	}
	p.lease.Link(lease.Derive(at.Namespace, reg.Lease), 0)
	return p
}

// submit checks, gets the lease, writes the workers' data and commits.
func (p *pendingRegistration) submit(ctx context.Context) (*view.Boot, error) {
	before, err := p.precheck(ctx)
	if err != nil {
		return nil, err
	}
	old, bytes := before.lease, p.specBytes+view.LeaseBytes(p.lease)+before.history
	newData := !p.outdated(old) && !p.sameWorkers(old)
	if newData {
		bytes += p.lease.Bytes()
	}
	written, err := p.space.Take(p.lease.Namespace, bytes, before.grows)
	if err != nil {
		return nil, err
	}
	defer written()
	if err := p.grant(ctx, old); err != nil {
		return nil, err
	}
	stopRenewing := p.keepAlive(ctx)
	b, err := p.write(ctx, newData)
	lapsed := stopRenewing()
	switch {
	case err != nil:
		return nil, err
	case b == nil: // The name may have been forgotten or taken over between the commit and the view.
		return nil, store.ErrRestage
	case b.Summary.BootID != p.reg.BootID:
		return nil, superseded(b, p.reg.BootID)
	case lapsed != nil:
		return nil, lapsed
	}
	return b, nil
}

// write leaves no data in etcd that the lease does not point to afterwards.
func (p *pendingRegistration) write(ctx context.Context, newData bool) (b *view.Boot, err error) {
	p.data = nil
	if newData {
		p.data, err = p.store.Stage(ctx, p.lease, p.encoded)
	}
	if err == nil {
		b, err = p.commit(ctx, p.lease.Ref(), p.decide)
	}
	if p.data.Staged() && !p.pointsToBatch() {
		if err := p.store.Unstage(context.WithoutCancel(ctx), p.lease); err != nil {
			p.opts.Log.Debug().Err(err).Msg("unused worker data stays until its lease is written again or ends")
		}
	}
	return b, err
}

func (p *pendingRegistration) pointsToBatch() (does bool) {
	p.view.Read(func(s *view.EtcdState) {
		now, _ := s.Lease(p.lease.ID)
		does = now != nil && now.Batch == p.lease.Batch
	})
	return does
}

// prior is what a registration finds in the store.
type prior struct {
	// lease is what its lease holds now, if anything.
	lease *store.LeaseRecord
	// grows says that it adds to the namespace's worker data.
	grows bool
	// history is what a restart costs in etcd: it rewrites the name's record, and so does its end, which nothing charges.
	history int64
}

// precheck keeps a refused registration from leaving a lease or data behind.
func (p *pendingRegistration) precheck(ctx context.Context) (found prior, err error) {
	look := func(s *view.EtcdState) {
		e := s.Entry(p.lease.Ref())
		found.lease, err = p.check(s, e)
		found.grows = p.growth(e, found.lease, (*store.LeaseRecord).Bytes) > 0
		if e.Boot != nil && e.Boot.Summary.BootID != p.reg.BootID {
			found.history = 2 * (e.Boot.Record.Size + eventAndKeys)
		}
	}
	p.view.Read(look)
	if err != nil {
		if err := p.barrier.Sync(ctx); err != nil {
			return prior{}, err
		}
		p.view.Read(look)
	}
	return found, err
}

// grant never brings back a lease that the view still shows. A takeover may
// have revoked it, and a lagging replica would then renew the old boot.
func (p *pendingRegistration) grant(ctx context.Context, old *store.LeaseRecord) (err error) {
	ctx, cancel := context.WithTimeout(ctx, p.store.Timeouts.Step)
	defer cancel()
	p.renewed = time.Now()
	defer p.store.Time("grant", p.renewed)
	if old == nil {
		p.lease.TTL, err = p.store.Leases.Grant(ctx, p.lease.ID, p.reg.TTLSeconds)
		return err
	}
	p.lease.TTL, err = p.store.Leases.Renew(ctx, old.ID, old.TTL)
	if !errors.Is(err, lease.ErrNotFound) {
		return err
	}
	gone := func(s *view.EtcdState) bool {
		now, _ := s.Lease(old.ID)
		return now != old
	}
	if err := p.view.Await(ctx, gone); err != nil {
		return err
	}
	return lease.ErrNotFound
}

// keepAlive renews the lease during a slow write, as its owner cannot yet. stop
// returns an error unless the lease then has most of its TTL ahead.
func (p *pendingRegistration) keepAlive(ctx context.Context) (stop func() error) {
	interval := time.Duration(p.lease.TTL) * time.Second / 5
	renew := func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, p.store.Timeouts.Step)
		defer cancel()
		sent := time.Now()
		_, err := p.store.Leases.Renew(ctx, p.lease.ID, p.lease.TTL)
		if err == nil {
			p.renewed = sent
		}
		return err
	}
	writing, cancel := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for retry.Sleep(writing, interval) {
			_ = renew(writing) // stop tries once more.
		}
	})
	return func() error {
		cancel()
		renewing.Wait()
		if time.Since(p.renewed) < interval {
			return nil
		}
		return renew(ctx)
	}
}

// outdated reports whether the lease already holds a later registration.
func (p *pendingRegistration) outdated(old *store.LeaseRecord) bool {
	return old != nil && old.Seq > p.reg.Seq
}

func (p *pendingRegistration) sameWorkers(old *store.LeaseRecord) bool {
	if old == nil {
		return len(p.encoded) == 0
	}
	return slices.EqualFunc(old.Workers, p.lease.Workers, func(x, y store.WorkerMeta) bool { return x.Digest == y.Digest })
}

func (p *pendingRegistration) decide(s *view.EtcdState, e *view.Entry) (*store.Change, error) {
	old, err := p.check(s, e)
	if err != nil || p.outdated(old) {
		return nil, err
	}
	next := *p.lease
	change := &store.Change{Record: p.nextRecord(e), Lease: &next}
	change.Events = p.events(s, e, change.Record)
	p.noteTurn(e, old, change)
	if old != nil {
		next.Revision = old.Revision
	}
	switch {
	case !p.sameWorkers(old):
		if p.data == nil && len(p.encoded) > 0 {
			return nil, store.ErrRestage
		}
		change.Data = cmp.Or(p.data, new(store.WorkerData))
	case old != nil:
		next.Batch = old.Batch
	}
	return change, nil
}
