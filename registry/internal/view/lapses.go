package view

import (
	"time"

	"github.com/kvregistry/kvregistry/registry/internal/store"
)

const (
	// expiryGrace delays the news of a lapsed lease. When etcd drops every lease at
	// once, watchers must hear that the registry is unsettled before they hear of
	// engines that only look dead.
	expiryGrace = 200 * time.Millisecond
	// witnessWait is how long that news waits for the other replicas. It outlasts a dead one's presence key.
	witnessWait = 3 * time.Second
)

// lapse is a lease that has left etcd, and is still in the view.
type lapse struct {
	lease    *leaseState
	revision int64
	at       time.Time
}

// Lapsing reports whether a lease has lapsed that is not yet known to have done so rightly.
func (s *EtcdState) Lapsing() bool { return len(s.lapses) > 0 }

func (v *View) startGrace(l *leaseState, now time.Time) {
	s := v.state
	s.Witness.Seen, v.pending.Lapse = s.Revision, true
	if v.opts.Keeper.Owed(l.ID) {
		s.Witness.Dropped = s.Revision
		v.markUnsettled(reasonLeasesDropped, now)
	}
	l.lapsed = true
	s.lapses = append(s.lapses, lapse{l, s.Revision, now})
}

// witnessed reports whether every other replica has judged the lapses up to a revision.
// One that was renewing such a lease has unsettled this one with the same write.
func (v *View) witnessed(revision int64) bool {
	for id, p := range v.state.Replicas {
		if id != v.opts.Self && p.State != store.PresenceLeaving && p.Seen < revision {
			return false
		}
	}
	return true
}

// expire removes the lapsed leases whose grace is over.
func (v *View) expire(now time.Time) {
	s := v.state
	for s.Lapsing() {
		first := s.lapses[0]
		age, witnessed := now.Sub(first.at), v.witnessed(first.revision)
		if age < expiryGrace || !witnessed && age < witnessWait {
			break
		}
		if l := first.lease; s.leases[l.ID] == l {
			if !witnessed {
				v.markUnsettled(reasonNoWitness, now)
			}
			s.setLease(l.ID, nil)
			v.expiries++
		}
		s.lapses[0] = lapse{}
		s.lapses = s.lapses[1:]
	}
	v.rebuild()
}
