package view

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// ErrHeadChanged is a reason to list etcd again.
var ErrHeadChanged = errors.New("etcd was wiped, or its data was upgraded")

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
		listed.Health, listed.Witness = &v.health, listed.Replicas[v.opts.Self].Witness
		// A new replica has renewed nothing, and an old one cannot speak for the lapses that it missed. A restore lowers the revision.
		if first || listed.Witness.Seen > listed.Revision {
			listed.Witness.Seen = listed.Revision
		}
		if _, present := listed.Replicas[v.opts.Self]; present {
			v.health.presenceLost = false
		}
		v.health.term = 0 // A restored etcd counts from the start.
		v.state, v.pending.Relisted = listed, true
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
