package view_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const settle = 15 * time.Second

// rig is a view on a fake clock, fed events that stand in for etcd's.
type rig struct {
	*view.View
	t        *testing.T
	revision int64
	// told has what the changes said, until want takes it.
	told chan string
	// These two stand in for the keeper.
	owed, behind atomic.Bool
}

func (r *rig) Owed(lease.ID) bool { return r.owed.Load() }
func (r *rig) Behind() bool       { return r.behind.Load() }

// run gives the test a view that has loaded and settled.
func run(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, revision: 1, told: make(chan string, 100)}
		r.View = view.New(view.Options{Keys: "/k", Self: 0xa, Keeper: r, Settle: settle, OnChange: r.record})
		go r.Run(t.Context())
		r.install()
		r.wait(settle)
		r.want("relisted, settled")
		test(r)
	})
}

// record reads the view, and so would deadlock if it were called under the lock.
func (r *rig) record(c *view.Change) {
	if r.Snapshot("ns", nil).Seq != c.Seq {
		r.t.Error("the view moved on before its change was taken")
	}
	for word, said := range map[string]bool{"relisted": c.Relisted, "new replica": c.NewReplica, "outdated": len(c.Outdated) > 0} {
		if said {
			r.told <- word
		}
	}
	for _, e := range c.Events {
		switch {
		case e.Boot != nil:
			s := e.Boot.Summary
			r.told <- strings.TrimSpace(fmt.Sprint(s.BootID, " ", s.State, " ", s.Reason))
		case e.Settled:
			r.told <- "settled"
		default:
			r.told <- "unsettled"
		}
	}
}

func (r *rig) want(want string) {
	r.t.Helper()
	var got []string
	for len(r.told) > 0 {
		got = append(got, <-r.told)
	}
	if strings.Join(got, ", ") != want {
		r.t.Errorf("got %q, want %q", got, want)
	}
}

func (r *rig) wait(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (r *rig) install() {
	s := view.NewEtcdState(r.t.Context(), "/k")
	s.Revision, s.Head = r.revision, "head"
	r.Install(s)
}

func put(key, value string) *mvccpb.Event {
	return &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte("/k/view/" + key), Value: []byte(value)}}
}

func says(replica string, p store.Presence) *mvccpb.Event {
	return put("replica/"+replica, string(store.Marshal(p)))
}

func deleted(key string) *mvccpb.Event {
	e := put(key, "")
	e.Type = mvccpb.Event_DELETE
	return e
}

func (r *rig) apply(events ...*mvccpb.Event) {
	r.revision++
	for _, e := range events {
		e.Kv.ModRevision = r.revision
	}
	r.Apply(events)
}

// register commits a workerless boot, whose id is also its lease's.
func (r *rig) register(name, boot, endpoint string) {
	record := store.Record{
		Boot: engine.Boot{BootID: boot, Generation: r.revision},
		Spec: engine.Spec{Endpoint: endpoint, Workerless: true, Parallel: engine.Parallel{}.WithDefaults()},
	}
	lease := store.LeaseRecord{Namespace: "ns", Name: name, BootID: boot, Ready: true}
	r.apply(put("head", "head"), put("engine/ns/"+name, string(store.Marshal(record))), put("lease/"+boot, string(store.Marshal(lease))))
}

func TestATakeoverEndsTheOldBootFirst(t *testing.T) {
	run(t, func(r *rig) {
		r.register("p", "1", "")
		r.register("p", "2", "")
		r.want("1 ready, outdated, 1 down superseded, 2 ready")
		r.Read(func(s *view.EtcdState) {
			_, current := s.Lease(1)
			if ended := s.Entry(store.Ref{Namespace: "ns", Name: "p"}).EndedLeases(); current || fmt.Sprint(ended) != "[1]" {
				t.Errorf("the old lease is current: %v; the ended ones are %v", current, ended)
			}
		})
		r.apply(deleted("lease/1"))
		r.wait(time.Second)
		r.want("")
		if takeovers, expiries := r.Counts(); takeovers != 1 || expiries != 0 {
			t.Errorf("%d takeovers and %d expiries", takeovers, expiries)
		}
	})
}

// A rebuild takes time in an engine's width, and a wide boot that has ended leaves thousands of leases.
func TestRevokingAnEndedBootsLeaseRebuildsNothing(t *testing.T) {
	run(t, func(r *rig) {
		r.register("p", "1", "")
		r.register("p", "2", "")
		before := r.Snapshot("ns", nil).Boots[0]
		r.apply(deleted("lease/1"))
		r.Read(func(s *view.EtcdState) {
			if e := s.Entry(before.Ref()); e.Boot != before || len(e.EndedLeases()) > 0 {
				t.Errorf("rebuilt: %v; the ended leases are %v", e.Boot != before, e.EndedLeases())
			}
		})
	})
}

func TestAForgottenNameGoesWithItsLastLease(t *testing.T) {
	run(t, func(r *rig) {
		r.register("p", "1", "")
		r.apply(put("head", "head"), deleted("engine/ns/p"))
		r.apply(deleted("lease/1"))
		r.Read(func(s *view.EtcdState) {
			if len(s.Namespaces) > 0 || s.ViewBytes != 0 {
				t.Errorf("%d namespaces and %d bytes are left", len(s.Namespaces), s.ViewBytes)
			}
		})
	})
}

func TestANamespacesEnginesComeByName(t *testing.T) {
	run(t, func(r *rig) {
		for i, name := range []string{"c", "a", "d", "b", "a"} {
			r.register(name, fmt.Sprint(i+1), "")
		}
		r.apply(put("head", "head"), deleted("engine/ns/c"), deleted("lease/1"))
		r.register("c", "6", "")
		var got []string
		for _, b := range r.Snapshot("ns", nil).Boots {
			got = append(got, b.Summary.Name+b.Summary.BootID)
		}
		if fmt.Sprint(got) != "[a5 b4 c6 d3]" {
			t.Errorf("got %v", got)
		}
	})
}

func TestALapseIsAnnouncedAfterItsGrace(t *testing.T) {
	run(t, func(r *rig) {
		r.register("p", "1", "")
		r.apply(deleted("lease/1"))
		r.wait(150 * time.Millisecond)
		r.want("1 ready")
		r.wait(100 * time.Millisecond)
		r.want("outdated, 1 down expired")
	})
}

func TestALeaseThatEndsEarlyUnsettlesBeforeItsEngineGoes(t *testing.T) {
	run(t, func(r *rig) {
		r.register("p", "1", "")
		r.owed.Store(true)
		r.apply(deleted("lease/1"))
		r.wait(settle - time.Second)
		r.want("1 ready, unsettled, outdated, 1 down expired")
		r.wait(time.Second)
		r.want("settled")
	})
}

func TestALapseWaitsForTheOtherReplicasWord(t *testing.T) {
	const lapse = 4 // Its revision.
	for name, c := range map[string]struct {
		word store.Presence
		want string
	}{
		"it was not renewing the lease": {store.Presence{Witness: store.Witness{Seen: lapse}}, "outdated, 1 down expired"},
		"it was":                        {store.Presence{Witness: store.Witness{Seen: lapse, Dropped: lapse}}, "unsettled, outdated, 1 down expired"},
		"it has not seen the lapse":     {store.Presence{Witness: store.Witness{Seen: lapse - 1}}, "outdated, unsettled, 1 down expired"},
		"it stops":                      {store.Presence{State: store.PresenceLeaving}, "outdated, 1 down expired"},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(r *rig) {
				r.apply(says("b", store.Presence{Witness: store.Witness{Dropped: 1000}})) // That was before a restore.
				r.register("p", "1", "")
				r.wait(settle + time.Second)
				r.apply(deleted("lease/1"))
				r.wait(2 * time.Second)
				r.want("unsettled, 1 ready, settled")
				r.apply(says("b", c.word))
				r.wait(2 * time.Second)
				r.want(c.want)
			})
		})
	}
}

func TestItSettlesOnlyOnceEtcdHasBeenBackForTheWholeTime(t *testing.T) {
	run(t, func(r *rig) {
		_, before := r.Status()
		r.NoteContact(time.Now(), errors.New("no answer"))
		<-before.Lost
		r.wait(time.Hour)
		r.NoteContact(time.Now(), nil)
		r.wait(settle - time.Second)
		r.want("unsettled")
		r.wait(time.Second)
		r.want("settled")
	})
}

func TestPresenceKeys(t *testing.T) {
	run(t, func(r *rig) {
		r.apply(says("a", store.Presence{}))
		r.apply(says("b", store.Presence{}))
		r.apply(says("b", store.Presence{State: store.PresenceLeaving}))
		r.apply(deleted("replica/b"))
		r.want("new replica")
		// After a fault of its own, a replica does not take another's word.
		r.apply(deleted("replica/a"))
		r.apply(says("c", store.Presence{State: store.PresenceSettled}))
		r.wait(time.Hour)
		r.want("unsettled")
		r.apply(says("a", store.Presence{}))
		r.wait(settle)
		r.want("settled")

		// A replica that did not say goodbye may have answered for leases that it then let lapse.
		r.apply(deleted("replica/c"))
		r.wait(settle)
		r.want("unsettled, settled")
	})
}

func TestEveryReplicaIsUnsettledWhileOneShedsRegistrations(t *testing.T) {
	run(t, func(r *rig) {
		r.apply(says("b", store.Presence{State: store.PresenceSheddingWrites}))
		r.wait(time.Minute)
		r.want("new replica, unsettled")
		r.apply(says("b", store.Presence{State: store.PresenceShedding}))
		r.wait(settle + time.Second)
		r.want("settled")
	})
}

func TestAReplicaIsUnsettledWhileItsKeeperIsBehind(t *testing.T) {
	run(t, func(r *rig) {
		r.behind.Store(true)
		r.wait(time.Hour)
		r.behind.Store(false)
		r.wait(settle - time.Second)
		r.want("unsettled")
		r.wait(time.Second)
		r.want("settled")
	})
}

func TestTheLatestBootOwnsAnEndpointHoweverItIsSpelled(t *testing.T) {
	run(t, func(r *rig) {
		r.register("a", "1", "http://node:80")
		r.register("b", "2", "http://Node/")
		r.want("1 ready, 2 ready, 1 unready endpoint_taken")
		r.register("b", "3", "http://elsewhere")
		r.want("outdated, 2 down superseded, 3 ready, 1 ready")
	})
}

func TestADamagedValueCountsAsAbsent(t *testing.T) {
	run(t, func(r *rig) {
		r.register("p", "1", "")
		r.register("q", "2", "")
		r.apply(put("head", "head"), put("engine/ns/p", "{damaged"))
		if boots := r.Snapshot("ns", nil).Boots; len(boots) != 1 || boots[0].Summary.Name != "q" {
			t.Errorf("got %v", boots)
		}
	})
}

func TestARevisionOfAnotherListingIsNeverReached(t *testing.T) {
	run(t, func(r *rig) {
		from, _ := r.Status()
		r.apply(put("head", "another epoch"))
		if cause := context.Cause(from.Following); !errors.Is(cause, view.ErrHeadChanged) {
			t.Errorf("the listing goes on: %v", cause)
		}
		go r.install()
		if reached, err := r.Reach(r.t.Context(), from, r.revision); reached || err != nil {
			t.Errorf("got %v, %v", reached, err)
		}
	})
}
