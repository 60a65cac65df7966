package client_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func withTTL(r engine.Registration, seconds int) engine.Registration {
	r.TTLSeconds = seconds
	return r
}

// share is the part of a boot that one of its processes holds.
func share(r engine.Registration, from, to int) engine.Registration {
	r.Lease, r.Workers = uuid.NewString(), r.Workers[from:to]
	return r
}

func awaitEnd(t testing.TB, reg *client.Registration) error {
	t.Helper()
	registrytest.Eventually(t, "the registration ends", func() bool { return reg.Err() != nil })
	<-reg.Done()
	return reg.Err()
}

// The process does nothing for ten TTLs, so nothing but the registration's own
// goroutines can hold the lease.
func TestAnIdleEngineKeepsItsLease(t *testing.T) {
	t.Parallel()
	r := newRelay(t, sharedURL())
	register(t, connect(t, r.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 2))
	_, changes := watchTable(t, connect(t))
	time.Sleep(10 * 2 * time.Second)
	equal(t, "changes", changes.all(), []string{"p ready"})
	equal(t, "publications", r.count("PUT"), 1)
}

func TestAHangDoesNotCostTheLease(t *testing.T) {
	t.Parallel()
	const ttl = 6
	cases := map[string]func(t *testing.T) (hung *relay){
		"one renewal": func(t *testing.T) *relay {
			r := newRelay(t, sharedURL())
			register(t, connect(t, r.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			var hung atomic.Bool
			r.set(func(w http.ResponseWriter, req *http.Request) bool { return !hung.Swap(true) && hang(w, req) })
			return r
		},
		"two servers of three": func(t *testing.T) *relay {
			a, b := newRelay(t, sharedURL()), newRelay(t, sharedURL())
			register(t, connect(t, a.URL, b.URL, sharedURL()), "p", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			a.set(hang)
			b.set(hang)
			return b
		},
		"a publication": func(t *testing.T) *relay {
			r := newRelay(t, sharedURL())
			reg := register(t, connect(t, r.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			r.set(func(w http.ResponseWriter, req *http.Request) bool {
				return req.Method == http.MethodPut && hang(w, req)
			})
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			equal(t, "error", errors.Is(reg.SetReady(ctx, false), context.Canceled), true)
			return r
		},
	}
	for name, start := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hung := start(t)
			_, changes := watchTable(t, connect(t))
			time.Sleep((ttl + 2) * time.Second)
			equal(t, "changes", changes.all(), []string{"p ready"})
			if hung.count("/renew") == 0 {
				t.Error("no renewal met the fault")
			}
		})
	}
}

func TestALostLeaseIsRepublishedUnderTheSameBoot(t *testing.T) {
	t.Parallel()
	r, direct := newRelay(t, sharedURL()), connect(t)
	reg := register(t, connect(t, r.URL), "p", withTTL(newBoot(engine.Prefill, 2, 0), 2))
	before := reg.Status().Engine
	r.cut()
	equal(t, "reason", awaitState(t, direct, "p", engine.Down).Reason, engine.ReasonExpired)
	if status := reg.Status(); status.Held || status.Err == nil || reg.Err() != nil {
		t.Fatalf("while cut off, the status is %+v and the error %v", status, reg.Err())
	}
	r.heal()
	equal(t, "summary", *awaitState(t, direct, "p", engine.Ready), before)
	check(t, reg.Wait(patient(t)))
}

func TestRegisteringWaitsForTheRegistry(t *testing.T) {
	t.Parallel()
	r := newRelay(t, sharedURL())
	r.cut()
	c := connect(t, r.URL)
	soon, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := c.Register(soon, "p", newBoot(engine.Prefill, 1, 0)); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v, want the deadline", err)
	}

	boot := newBoot(engine.Prefill, 1, 0)
	boot.BootID, boot.Lease = "", ""
	reg := must(c.RegisterInBackground("p", boot))(t)
	defer reg.Abandon()
	equal(t, "a change during the outage", errors.Is(reg.SetReady(soon, false), context.DeadlineExceeded), true)
	r.heal()
	check(t, reg.Wait(patient(t)))
	s := read(c.Get(t.Context(), "p"))(t)
	equal(t, "boot and state", []string{s.BootID, string(s.State)}, []string{reg.BootID(), "unready"})
}

// The refusals are stand-ins, as a real registry gives them only under load or a full quota.
func TestPassingRefusalsAreRetried(t *testing.T) {
	t.Parallel()
	r := newRelay(t, sharedURL())
	refusals := make(chan [2]any, 3)
	refusals <- [2]any{http.StatusTooManyRequests, engine.CodeRateLimited}
	refusals <- [2]any{http.StatusServiceUnavailable, engine.CodeUnavailable}
	refusals <- [2]any{http.StatusInsufficientStorage, engine.CodeStoreFull}
	r.set(func(w http.ResponseWriter, _ *http.Request) bool {
		if len(refusals) == 0 {
			return false
		}
		refusal := <-refusals
		w.Header().Set("Content-Type", "application/problem+json")
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(refusal[0].(int))
		fmt.Fprintf(w, `{"code":%q,"detail":"later"}`, refusal[1])
		return true
	})
	started := time.Now()
	register(t, connect(t, r.URL), "p", newBoot(engine.Prefill, 1, 0))
	equal(t, "publications", r.count("PUT"), 4)
	if took := time.Since(started); took < 2*time.Second {
		t.Errorf("three pauses of about a second took only %v", took)
	}
}

func TestARankConflictIsRetriedUntilTheRankIsFree(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), newBoot(engine.Prefill, 2, 0)
	register(t, c, "p", share(boot, 0, 1))
	holder := register(t, c, "p", share(boot, 1, 2))
	rival := must(c.RegisterInBackground("p", share(boot, 1, 2)))(t)
	defer rival.Abandon()
	registrytest.Eventually(t, "the rival is refused", func() bool { return engine.CodeOf(rival.Status().Err) == engine.CodeRankConflict })
	check(t, holder.Close(t.Context()))
	check(t, rival.Wait(patient(t)))
	equal(t, "state", read(c.Get(t.Context(), "p"))(t).State, engine.Ready)
}

func TestFinalRefusalsEndARegistration(t *testing.T) {
	t.Parallel()
	c := connect(t)
	old := register(t, c, "restarted", withTTL(newBoot(engine.Prefill, 1, 0), 3))
	evicted := register(t, c, "evicted", withTTL(newBoot(engine.Prefill, 1, 0), 3))
	boot := withTTL(newBoot(engine.Prefill, 2, 0), 3)
	crasher, sibling := register(t, c, "crashed", share(boot, 0, 1)), register(t, c, "crashed", share(boot, 1, 2))

	other := share(boot, 0, 0)
	other.Model.Name = "another"
	_, err := c.Register(t.Context(), "crashed", other)
	wantCode(t, err, engine.CodeSpecConflict)

	successor := register(t, c, "restarted", newBoot(engine.Prefill, 1, 0))
	check(t, c.Evict(t.Context(), "evicted", ""))
	check(t, crasher.CloseCrashed(t.Context()))

	e, _ := errors.AsType[*engine.Error](awaitEnd(t, old))
	equal(t, "superseded", []string{string(e.Code), e.CurrentBootID}, []string{"superseded", successor.BootID()})
	for reason, reg := range map[string]*client.Registration{"evicted": evicted, "crashed": sibling} {
		e, _ := errors.AsType[*engine.Error](awaitEnd(t, reg))
		equal(t, "ended", []string{string(e.Code), e.Reason}, []string{"down", reason})
	}
	wantCode(t, old.SetReady(t.Context(), true), engine.CodeSuperseded)
	check(t, old.CloseCrashed(t.Context()))
	equal(t, "the successor", *read(c.Get(t.Context(), "restarted"))(t), successor.Status().Engine)
}

func TestClosingReleasesAndAbandoningDoesNot(t *testing.T) {
	t.Parallel()
	c := connect(t)
	closed := register(t, c, "closed", newBoot(engine.Prefill, 1, 0))
	for range 2 {
		check(t, closed.Close(t.Context()))
	}
	equal(t, "error", errors.Is(closed.Err(), client.ErrClosed), true)
	equal(t, "closed", read(c.Get(t.Context(), "closed"))(t).Reason, engine.ReasonStopped)

	register(t, c, "abandoned", withTTL(newBoot(engine.Prefill, 1, 0), 2)).Abandon()
	equal(t, "abandoned", awaitState(t, c, "abandoned", engine.Down).Reason, engine.ReasonExpired)
}

func TestConcurrentUpdatesAllLand(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), newBoot(engine.Prefill, 1, 0)
	reg := register(t, c, "p", boot)
	boot.Workers[0].KVBaseAddrs[0] = 0xbad // The registration has its own copy.
	check(t, reg.SetReady(patient(t), true))
	equal(t, "addresses", read(c.Lookup(t.Context(), client.LookupQuery{Name: "p"}))(t).Workers[0].KVBaseAddrs, []engine.Address{0})

	var updates sync.WaitGroup
	for range 8 {
		updates.Go(func() {
			if err := errors.Join(reg.SetWorkers(patient(t), boot.Workers), reg.SetReady(patient(t), false)); err != nil {
				t.Error(err)
			}
		})
	}
	updates.Wait()
	got := read(c.Lookup(t.Context(), client.LookupQuery{Name: "p"}))(t)
	equal(t, "workers", got.Workers, boot.Workers)
	equal(t, "state", got.Engine.State, engine.Unready)
}

func TestARefusedUpdateKeepsTheEarlierWorkers(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), newBoot(engine.Prefill, 1, 0)
	reg := register(t, c, "p", boot)
	bad := boot.Workers[0]
	bad.Host = "0.0.0.0"
	wantCode(t, reg.SetWorkers(t.Context(), []engine.Worker{bad}), engine.CodeInvalid)
	bad.Host, bad.KVBaseAddrs = "192.0.2.1", make([]engine.Address, 4097)
	wantCode(t, reg.SetWorkers(patient(t), []engine.Worker{bad}), engine.CodeTooLarge)

	check(t, reg.SetReady(patient(t), false))
	equal(t, "workers", read(c.Lookup(t.Context(), client.LookupQuery{Name: "p"}))(t).Workers, boot.Workers)
}

func TestARestartedProcessTakesOverItsLease(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), withTTL(newBoot(engine.Prefill, 1, 0), 6)
	boot.Seq = 40
	publish(t, c, "p", boot)
	boot.Seq, boot.Ready = 0, new(false)
	register(t, c, "p", boot)
	awaitState(t, c, "p", engine.Unready)
}

func TestTheNewestBootWinsAfterAWipe(t *testing.T) {
	t.Parallel()
	first := registrytest.Start(t, registrytest.Options{})
	oldPath, newPath := newRelay(t, first.URL), newRelay(t, first.URL)
	old := register(t, connect(t, oldPath.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 3))
	oldPath.cut() // It never hears that it was superseded.
	newer := register(t, connect(t, newPath.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 3))
	generation := newer.Status().Engine.Generation
	newPath.cut()
	first.Stop()

	wiped := connect(t, registrytest.Start(t, registrytest.Options{Listen: strings.TrimPrefix(first.URL, "http://")}).URL)
	oldPath.heal()
	equal(t, "the first to return", awaitState(t, wiped, "p", engine.Ready).BootID, old.BootID())
	newPath.heal()
	wantCode(t, awaitEnd(t, old), engine.CodeSuperseded)
	s := awaitState(t, wiped, "p", engine.Ready)
	equal(t, "the winner", []any{s.BootID, s.Generation}, []any{newer.BootID(), generation})
}
