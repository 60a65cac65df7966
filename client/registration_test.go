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
	"github.com/kvregistry/kvregistry/internal/testkit"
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
	testkit.Eventually(t, "the registration ends", func() bool { return reg.Err() != nil })
	<-reg.Done()
	return reg.Err()
}

// outlastTTL returns once a lease that is granted now, and never renewed, has expired.
// By then any earlier lease of the same TTL has been renewed or is gone.
func outlastTTL(t testing.TB, ttl int) {
	t.Helper()
	c := must(client.New(client.Options{Namespace: uuid.NewString()}))(t)
	defer c.Close()
	publish(t, c, "control", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
	awaitState(t, c, "control", engine.Down)
}

// expectNoOutage fails if the table has seen p change. A second engine proves that the watch has caught up.
func expectNoOutage(t testing.TB, changes *callLog[string]) {
	t.Helper()
	publish(t, connect(t), "last", newBoot(engine.Prefill, 1, 0))
	equal(t, "changes", changes.await(t, 2), []string{"p ready", "last ready"})
}

func TestAnIdleEngineKeepsItsLease(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	register(t, connect(t, proxy.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 2))
	_, changes := watchTable(t, connect(t))
	outlastTTL(t, 2)
	outlastTTL(t, 2)
	expectNoOutage(t, changes)
	equal(t, "publications", proxy.Count("PUT"), 1)
}

func TestAHangDoesNotCostTheLease(t *testing.T) {
	t.Parallel()
	const ttl = 6
	cases := map[string]func(t *testing.T) (hung *testkit.HTTPProxy){
		"one renewal": func(t *testing.T) *testkit.HTTPProxy {
			proxy := testkit.NewHTTPProxy(t, sharedURL())
			register(t, connect(t, proxy.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			var hung atomic.Bool
			proxy.Set(func(w http.ResponseWriter, req *http.Request) bool { return !hung.Swap(true) && testkit.Hang(w, req) })
			return proxy
		},
		"two servers of three": func(t *testing.T) *testkit.HTTPProxy {
			a, b := testkit.NewHTTPProxy(t, sharedURL()), testkit.NewHTTPProxy(t, sharedURL())
			register(t, connect(t, a.URL, b.URL, sharedURL()), "p", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			a.Set(testkit.Hang)
			b.Set(testkit.Hang)
			return b
		},
		"a publication": func(t *testing.T) *testkit.HTTPProxy {
			proxy := testkit.NewHTTPProxy(t, sharedURL())
			reg := register(t, connect(t, proxy.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			proxy.Set(func(w http.ResponseWriter, req *http.Request) bool {
				return req.Method == http.MethodPut && testkit.Hang(w, req)
			})
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			equal(t, "error", errors.Is(reg.SetReady(ctx, false), context.Canceled), true)
			return proxy
		},
	}
	for name, start := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			hung := start(t)
			_, changes := watchTable(t, connect(t))
			outlastTTL(t, ttl)
			expectNoOutage(t, changes)
			if hung.Count("/renew") == 0 {
				t.Error("no renewal met the fault")
			}
		})
	}
}

func TestALostLeaseIsRepublishedUnderTheSameBoot(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	reg := register(t, connect(t, proxy.URL), "p", withTTL(newBoot(engine.Prefill, 2, 0), 2))
	before := reg.Status().Engine
	proxy.Cut()
	equal(t, "reason", awaitState(t, direct, "p", engine.Down).Reason, engine.ReasonExpired)
	if status := reg.Status(); status.Held || status.Err == nil || reg.Err() != nil {
		t.Fatalf("while cut off, the status is %+v and the error %v", status, reg.Err())
	}
	proxy.Heal()
	equal(t, "summary", *awaitState(t, direct, "p", engine.Ready), before)
	testkit.Check(t, reg.Wait(waitContext(t)))
}

func TestRegisteringWaitsForTheRegistry(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	proxy.Cut()
	c := connect(t, proxy.URL)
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
	proxy.Heal()
	testkit.Check(t, reg.Wait(waitContext(t)))
	s := read(c.Get(t.Context(), "p"))(t)
	equal(t, "boot and state", []string{s.BootID, string(s.State)}, []string{reg.BootID(), "unready"})
}

// The refusals are stand-ins, as a real registry gives them only under load or a full quota.
func TestTransientRefusalsAreRetried(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	refusals := make(chan [2]any, 3)
	refusals <- [2]any{http.StatusTooManyRequests, engine.CodeRateLimited}
	refusals <- [2]any{http.StatusServiceUnavailable, engine.CodeUnavailable}
	refusals <- [2]any{http.StatusInsufficientStorage, engine.CodeStoreFull}
	proxy.Set(func(w http.ResponseWriter, _ *http.Request) bool {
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
	register(t, connect(t, proxy.URL), "p", newBoot(engine.Prefill, 1, 0))
	equal(t, "publications", proxy.Count("PUT"), 4)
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
	testkit.Eventually(t, "the rival is refused", func() bool { return engine.CodeOf(rival.Status().Err) == engine.CodeRankConflict })
	testkit.Check(t, holder.Close(t.Context()))
	testkit.Check(t, rival.Wait(waitContext(t)))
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
	testkit.Check(t, c.Evict(t.Context(), "evicted", ""))
	testkit.Check(t, crasher.CloseCrashed(t.Context()))

	e, _ := errors.AsType[*engine.Error](awaitEnd(t, old))
	equal(t, "superseded", []string{string(e.Code), e.CurrentBootID}, []string{"superseded", successor.BootID()})
	for reason, reg := range map[string]*client.Registration{"evicted": evicted, "crashed": sibling} {
		e, _ := errors.AsType[*engine.Error](awaitEnd(t, reg))
		equal(t, "ended", []string{string(e.Code), e.Reason}, []string{"down", reason})
	}
	wantCode(t, old.SetReady(t.Context(), true), engine.CodeSuperseded)
	testkit.Check(t, old.CloseCrashed(t.Context()))
	equal(t, "the successor", *read(c.Get(t.Context(), "restarted"))(t), successor.Status().Engine)
}

func TestClosingReleasesAndAbandoningDoesNot(t *testing.T) {
	t.Parallel()
	c := connect(t)
	closed := register(t, c, "closed", newBoot(engine.Prefill, 1, 0))
	for range 2 {
		testkit.Check(t, closed.Close(t.Context()))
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
	testkit.Check(t, reg.SetReady(waitContext(t), true))
	equal(t, "addresses", read(c.Lookup(t.Context(), client.LookupQuery{Name: "p"}))(t).Workers[0].KVBaseAddrs, []engine.Address{0})

	var updates sync.WaitGroup
	for range 8 {
		updates.Go(func() {
			if err := errors.Join(reg.SetWorkers(waitContext(t), boot.Workers), reg.SetReady(waitContext(t), false)); err != nil {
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
	wantCode(t, reg.SetWorkers(waitContext(t), []engine.Worker{bad}), engine.CodeTooLarge)

	testkit.Check(t, reg.SetReady(waitContext(t), false))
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
	oldPath, newPath := testkit.NewHTTPProxy(t, first.URL), testkit.NewHTTPProxy(t, first.URL)
	old := register(t, connect(t, oldPath.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 3))
	oldPath.Cut() // It never hears that it was superseded.
	newer := register(t, connect(t, newPath.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 3))
	generation := newer.Status().Engine.Generation
	newPath.Cut()
	first.Stop()

	wiped := connect(t, registrytest.Start(t, registrytest.Options{Listen: strings.TrimPrefix(first.URL, "http://")}).URL)
	oldPath.Heal()
	equal(t, "the first to return", awaitState(t, wiped, "p", engine.Ready).BootID, old.BootID())
	newPath.Heal()
	wantCode(t, awaitEnd(t, old), engine.CodeSuperseded)
	s := awaitState(t, wiped, "p", engine.Ready)
	equal(t, "the winner", []any{s.BootID, s.Generation}, []any{newer.BootID(), generation})
}

func TestAnAgentsLeaseFollowsAnEngineFromStartToExit(t *testing.T) {
	t.Parallel()
	c := must(client.New(client.Options{Namespace: uuid.NewString()}))(t)
	defer c.Close()
	reg := must(c.Register(t.Context(), "p", engine.Registration{Provisional: true, TTLSeconds: 3}))(t)
	defer reg.Abandon()
	awaitState(t, c, "p", engine.Incomplete)
	if err := reg.Update(t.Context(), newBoot(engine.Prefill, 1, 0)); err != nil {
		t.Fatal(err)
	}
	if e := reg.Status().Engine; e.State != engine.Ready || e.BootID != reg.BootID() {
		t.Fatalf("after the update: %+v", e)
	}

	drained := must(c.Drain(t.Context(), "p", engine.DrainRequest{}))(t)
	testkit.Eventually(t, "a renewal tells of the drain", func() bool { return reg.Status().DrainingSince.Equal(drained.Drain.At) })

	if err := reg.CloseBoot(t.Context(), engine.Exit{Reason: engine.ReasonCrashed, Code: new(137), Signal: "SIGKILL"}); err != nil {
		t.Fatal(err)
	}
	history, _, err := c.History(t.Context(), "p")
	if err != nil || history.Boots[0].Signal != "SIGKILL" || *history.Boots[0].ExitCode != 137 {
		t.Errorf("the history: %+v, %v", history, err)
	}
}

func TestARegistrationThatLapsedInAFullNamespaceReturnsWhenThereIsRoom(t *testing.T) {
	t.Parallel()
	var options registrytest.Options
	options.Registry.MaxBytes = 3000
	url := registrytest.Start(t, options).URL
	proxy, direct := testkit.NewHTTPProxy(t, url), connect(t, url)
	large := func() engine.Registration {
		b := newBoot(engine.Prefill, 1, 1)
		b.Workers[0].Payload = make([]byte, 1500)
		return b
	}
	boot, hog := large(), large()
	boot.TTLSeconds = engine.MinTTL
	reg := register(t, connect(t, proxy.URL), "p", boot)
	proxy.Cut()
	awaitState(t, direct, "p", engine.Down)
	publish(t, direct, "hog", hog)
	proxy.Heal()
	testkit.Eventually(t, "it is refused", func() bool { return engine.CodeOf(reg.Status().Err) == engine.CodeTooLarge })
	testkit.Check(t, direct.Release(t.Context(), hog.Lease, ""))
	equal(t, "the boot", awaitState(t, direct, "p", engine.Ready).BootID, boot.BootID)
}
