package view

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// expiryGrace delays the news of a lapsed lease. When etcd drops every lease at
// once, watchers must hear that the registry is unsettled before they hear of
// engines that only look dead.
const expiryGrace = 200 * time.Millisecond

// ErrHeadChanged is a reason to list etcd again.
var ErrHeadChanged = errors.New("etcd was wiped, or its data was upgraded")

type lapse struct {
	lease *leaseState
	due   time.Time
}

// Install replaces the state with a new listing.
func (v *View) Install(listed *EtcdState) {
	v.update(func() {
		listed.sortEvents()
		listed.rebuildDirty(func(at store.Ref, _, b *Boot) {
			if b != nil {
				b.inherit(v.state.Boot(at))
			}
		})
		for namespace := range v.state.Namespaces {
			for old := range v.state.Boots(namespace) {
				v.pending.outdate(old, listed.Boot(old.Ref()))
			}
		}
	}, func(now time.Time) {
		first := v.state.Revision == 0
		listed.Health = &v.health
		if _, present := listed.Replicas[v.opts.Self]; present {
			v.health.presenceLost = false
		}
		v.health.term = 0 // A restored etcd counts from the start.
		v.state, v.lapses, v.pending.Relisted = listed, nil, true
		v.markReachable(now)
		if first {
			v.markUnsettled(reasonStarted, now)
			v.settleIfDue(now)
			close(v.loaded)
		} else {
			v.markUnsettled(reasonBack, now)
		}
		v.advance()
	})
}

// Apply takes in one response of the watch.
func (v *View) Apply(events []*mvccpb.Event) {
	writes := make([]write, len(events))
	for i, event := range events {
		writes[i] = decode(v.opts.Keys, event, &v.opts.Log)
	}
	v.update(nil, func(now time.Time) {
		s, from := v.state, v.state.Revision
		for _, w := range writes {
			if w.kv.ModRevision <= from {
				continue
			}
			if w.kv.ModRevision != s.Revision {
				v.rebuild()
				s.Revision = w.kv.ModRevision
			}
			if w.Kind == store.KindHead && !s.Continues(w.kv.Value) {
				s.Abandon(ErrHeadChanged)
				break
			}
			v.applyWrite(w, now)
		}
		v.rebuild()
		s.sweepEvents()
		v.advance()
	})
}

func (v *View) applyWrite(w write, now time.Time) {
	s := v.state
	if w.deleted {
		s.KeyCount--
	} else if w.kv.Version == 1 {
		s.KeyCount++
	}
	if w.Kind == store.KindPresence {
		v.notePresence(w, now)
	}
	// A commit writes the head first, so a lease that goes without it has lapsed.
	if w.Kind == store.KindLease && w.deleted && s.headRevision != s.Revision {
		if _, current := s.Lease(w.Lease); current {
			v.startGrace(s.leases[w.Lease], now)
			return
		}
	}
	s.store(w)
}

func (v *View) startGrace(l *leaseState, now time.Time) {
	if v.opts.Keeper.Owed(l.ID) {
		v.markUnsettled(reasonLeasesDropped, now)
	}
	l.lapsed = true
	v.lapses = append(v.lapses, lapse{l, now.Add(expiryGrace)})
}

// Run does what falls due without an event, until ctx ends: expiries and settling.
func (v *View) Run(ctx context.Context) {
	for retry.Sleep(ctx, 50*time.Millisecond) {
		v.update(nil, func(now time.Time) {
			v.checkKeeping(now)
			v.expire(now)
			v.settleIfDue(now)
		})
	}
}

// expire removes the lapsed leases whose grace is over.
func (v *View) expire(now time.Time) {
	for len(v.lapses) > 0 && !v.lapses[0].due.After(now) {
		if l := v.lapses[0].lease; v.state.leases[l.ID] == l {
			v.state.setLease(l.ID, nil)
			v.expiries++
		}
		v.lapses[0] = lapse{}
		v.lapses = v.lapses[1:]
	}
	v.rebuild()
}

// rebuild brings the engines that were written to up to date.
func (v *View) rebuild() {
	v.state.rebuildDirty(func(_ store.Ref, old, next *Boot) {
		if next != nil {
			next.inherit(old)
		}
		if old != nil && next != nil && old.Summary.BootID != next.Summary.BootID {
			v.takeovers++
		}
		if old != nil || next != nil {
			v.pending.steps = append(v.pending.steps, step{old: old, next: next})
		}
	})
}
