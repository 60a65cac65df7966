package registry

import (
	"context"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// Renew restarts a lease's TTL. CodeLeaseNotFound means "register again". It queues behind no
// other request, writes no etcd revision, and waits for the keeper only if the lease is short of time.
func (r *Registry) Renew(ctx context.Context, namespace, secret string) (engine.Renewed, error) {
	held, err := r.reader.currentLease(ctx, lease.Derive(namespace, secret))
	if err != nil {
		return engine.Renewed{}, err
	}
	if held != nil {
		renewal, safe := r.store.Leases.Hear(held.ID, held.TTL)
		// A takeover revokes the old leases before it is acknowledged. So etcd's answer rules one out, and so does a fresh view.
		if safe && !r.reader.refresh(Fresh) {
			if reply, current := r.renewed(held); current {
				return reply, nil
			}
		}
		ctx, cancel := context.WithTimeout(ctx, r.store.Timeouts.Step)
		defer cancel()
		_, err := renewal.Wait(ctx)
		if err == nil {
			reply, _ := r.renewed(held)
			return reply, nil
		}
		if !errors.Is(err, lease.ErrNotFound) {
			return engine.Renewed{}, store.Refusal(err)
		}
	}
	return engine.Renewed{}, engine.Errorf(engine.CodeLeaseNotFound,
		"this lease holds nothing of a current boot in namespace %s: register again", namespace)
}

// renewed acts on the news that an engine is alive, and tells it whether it is being drained.
func (r *Registry) renewed(held *store.LeaseRecord) (reply engine.Renewed, current bool) {
	reply = engine.Renewed{TTLSeconds: held.TTL, Seq: held.Seq}
	r.view.Read(func(s *view.EtcdState) {
		_, current = s.Lease(held.ID)
		if current {
			e := s.Entry(held.Ref())
			now := &e.Boot.Summary
			reply.DrainingSince, reply.Drain, reply.Cordon = now.DrainingSince(), now.Drain, now.Cordon
			r.reclaimer.request(deadOwners(s, e))
		}
	})
	return reply, current
}

// currentLease returns the record of a current boot's lease. It asks etcd before it returns nil.
func (r *reader) currentLease(ctx context.Context, id lease.ID) (held *store.LeaseRecord, err error) {
	look := func(s *view.EtcdState) {
		if record, current := s.Lease(id); current {
			held = record
		}
	}
	r.view.Read(look)
	if held == nil {
		if err := r.barrier.Sync(ctx); err != nil {
			return nil, store.Refusal(err)
		}
		r.view.Read(look)
	}
	return held, nil
}

// Release gives up a lease's workers, and stops the boot if no lease is left.
// For a lapsed or superseded lease it does nothing.
func (r *Registry) Release(ctx context.Context, namespace, secret string) error {
	return r.release(ctx, namespace, secret, nil)
}

// EndBoot ends the boot that a lease belongs to, with all its other leases, and records
// how. For a superseded lease it does nothing, nor for a lapsed one that the boot is complete without.
func (r *Registry) EndBoot(ctx context.Context, namespace, secret string, exit engine.Exit) error {
	if err := exit.Check(); err != nil {
		return err
	}
	return r.release(ctx, namespace, secret, &exit)
}

func (r *Registry) release(ctx context.Context, namespace, secret string, exit *engine.Exit) error {
	id := lease.Derive(namespace, secret)
	held, err := r.reader.currentLease(ctx, id)
	if held == nil && err == nil && exit != nil {
		return r.endLapsed(ctx, namespace, id, exit)
	}
	if held == nil {
		return err
	}
	_, err = r.committer.writeUrgently(ctx, namespace, held.Ref(), func(s *view.EtcdState, e *view.Entry) (*store.Change, error) {
		held, current := s.Lease(id)
		if !current || held.Ref() != e.Ref {
			return nil, nil
		}
		change := new(store.Change)
		if exit != nil {
			change = ending(e.Boot, exit)
		} else if len(e.OtherLeases(id)) == 0 {
			change = ending(e.Boot, &engine.Exit{Reason: engine.ReasonStopped})
		}
		change.Lease, change.Release = held, true
		return change, nil
	})
	// A full etcd cannot record the end, but it can still let the workers go.
	if err == nil || errors.Is(err, rpctypes.ErrNoSpace) {
		_ = r.store.Revoke(ctx, id) // Unrenewed, it lapses by itself.
	}
	return store.Refusal(err)
}

// endLapsed records the end of a boot whose lease lapsed first, as when the registry was out of its reach.
func (r *Registry) endLapsed(ctx context.Context, namespace string, id lease.ID, exit *engine.Exit) error {
	had := func(b *view.Boot) bool {
		return b != nil && slices.Contains(b.Record.Leases, id) && !b.Summary.EndedForGood()
	}
	boots := r.view.Snapshot(namespace, nil).Boots
	i := slices.IndexFunc(boots, had)
	if i < 0 {
		return nil
	}
	_, err := r.committer.write(ctx, boots[i].Ref(), func(_ *view.EtcdState, e *view.Entry) (*store.Change, error) {
		// A boot that is complete has replaced that process.
		if !had(e.Boot) || e.Boot.Summary.Complete() && len(e.OtherLeases(id)) > 0 {
			return nil, nil
		}
		return ending(e.Boot, exit), nil
	})
	return err
}

func ending(b *view.Boot, exit *engine.Exit) *store.Change {
	rec, end := endedRecord(b, exit.Reason), endOf(b, exit.Reason)
	rec.Boot.ExitCode, rec.Boot.Signal = exit.Code, exit.Signal
	end.ExitCode, end.Signal = exit.Code, exit.Signal
	return &store.Change{Record: rec, Events: append(unrecordedExpiry(b), end)}
}
