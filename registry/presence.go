package registry

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	presenceInterval = 400 * time.Millisecond
	// A replica says for so long that it has shed any request, and a registration.
	sheddingMemory, sheddingWritesMemory = time.Minute, 2 * time.Second
)

// shedding returns what the replica has to say of its load, or "".
func shedding(capacity *admission.Capacity) string {
	switch shed := capacity.Shed(); {
	case time.Since(shed[admission.Write].Last) < sheddingWritesMemory:
		return store.PresenceSheddingWrites
	case slices.ContainsFunc(shed[:], func(s admission.ShedCount) bool { return time.Since(s.Last) < sheddingMemory }):
		return store.PresenceShedding
	}
	return ""
}

// presence keeps the key by which replicas see each other. The view's
// notePresence says what they learn from it.
type presence struct {
	store    *store.Store
	view     *view.View
	capacity *admission.Capacity
	self     lease.ID
	// newReplica asks this replica to confirm that the registry is settled.
	newReplica chan struct{}
	// lapse asks it to say what it knows of one.
	lapse chan struct{}
}

func newPresence(s *store.Store, v *view.View, capacity *admission.Capacity, self lease.ID) *presence {
	return &presence{store: s, view: v, capacity: capacity, self: self, newReplica: make(chan struct{}, 1), lapse: make(chan struct{}, 1)}
}

func (p *presence) onChange(c *view.Change) {
	if c.NewReplica {
		signal(p.newReplica)
	}
	if c.Lapse {
		signal(p.lapse)
	}
}

func (p *presence) run(ctx context.Context) {
	select {
	case <-p.view.Loaded():
	case <-ctx.Done():
		return
	}
	for confirmSettled := false; ; {
		_ = p.refresh(ctx, confirmSettled) // The prober reports an outage, and a lost key shows in the view.
		select {
		case <-ctx.Done():
			p.leave(context.WithoutCancel(ctx))
			return
		case <-p.newReplica:
			confirmSettled = true
		case <-p.lapse:
			confirmSettled = false
		case <-time.After(presenceInterval):
			confirmSettled = false
		}
	}
}

// refresh renews the key's lease, and writes the key if it is missing or has something to say.
func (p *presence) refresh(ctx context.Context, confirmSettled bool) error {
	// The other replicas then see the key lapse, and do not believe the expiries that may follow.
	if p.store.Leases.Behind() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, p.store.Timeouts.Step)
	defer cancel()
	var (
		said    store.Presence
		witness store.Witness
		present bool
	)
	p.view.Read(func(s *view.EtcdState) {
		said, present = s.Replicas[p.self]
		witness = s.Witness
		confirmSettled = confirmSettled && s.Health.Settled() && !s.Lapsing()
	})
	_, err := p.store.Leases.Renew(ctx, p.self, engine.MinTTL)
	if errors.Is(err, lease.ErrNotFound) {
		_, err = p.store.Leases.Grant(ctx, p.self, engine.MinTTL)
		present, confirmSettled = false, false
	}
	switch sheds := shedding(p.capacity); {
	case err != nil:
		return err
	case sheds == "" && confirmSettled:
		return p.store.PutPresence(ctx, p.self, store.Presence{State: store.PresenceSettled, Witness: witness})
	case !present || witness != said.Witness || sheds != said.State && (sheds != "" || said.Sheds()):
		return p.store.PutPresence(ctx, p.self, store.Presence{State: sheds, Witness: witness})
	}
	return nil
}

// leave tells the other replicas that the key's end will be no fault. If it cannot, they are only unsettled for a while.
func (p *presence) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, p.store.Timeouts.Round)
	defer cancel()
	_ = p.store.PutPresence(ctx, p.self, store.Presence{State: store.PresenceLeaving})
}

// signal wakes the reader of a channel with a buffer of one, and never waits.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
