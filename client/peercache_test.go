package client_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func newCache(t testing.TB, c *client.Client, o client.PeerCacheOptions) (*client.PeerCache, *callLog[client.Drop]) {
	t.Helper()
	drops := &callLog[client.Drop]{}
	if o.OnDrop == nil {
		o.OnDrop = drops.add
	}
	peers := c.NewPeerCache(o)
	t.Cleanup(peers.Close)
	testkit.Eventually(t, "the cache watches", func() bool { return peers.Stats().Watch.Connected })
	return peers, drops
}

func hold(t testing.TB, peers *client.PeerCache, name string) *client.Peer {
	t.Helper()
	return must(peers.Lookup(waitContext(t), client.LookupQuery{Name: name}))(t)
}

func lookUp(t testing.TB, peers *client.PeerCache, name string) *client.Peer {
	t.Helper()
	peer := hold(t, peers, name)
	peer.Release()
	return peer
}

func awaitDone(t testing.TB, peer *client.Peer) {
	t.Helper()
	select {
	case <-peer.Done():
	case <-time.After(testkit.WaitTimeout):
		t.Fatalf("%s is still cached", peer.Engine.Name)
	}
}

// marker returns a function that waits until the cache has applied every event from
// before the call, by ending a peer that the cache holds.
func marker(t testing.TB, direct *client.Client, peers *client.PeerCache) (catchUp func()) {
	s := publish(t, direct, "marker", newBoot(engine.Prefill, 1, 0))
	peer := hold(t, peers, "marker") // Never released, so that it causes no drop.
	return func() {
		testkit.Check(t, direct.Evict(t.Context(), "marker", s.BootID))
		awaitDone(t, peer)
	}
}

func dropped(drops []client.Drop) (lines []string) {
	for _, d := range drops {
		lines = append(lines, fmt.Sprint(d.Engine.Name, " ", d.Reason, " ", d.Workers[0].KVBaseAddrs[0]))
	}
	return lines
}

func TestARestartReplacesTheCachedBoot(t *testing.T) {
	t.Parallel()
	c := connect(t)
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	_, changes := watchTable(t, c)
	a, b := newBoot(engine.Prefill, 2, 0xa0), newBoot(engine.Prefill, 2, 0xb0)
	publish(t, c, "p", a)
	publish(t, c, "d", newBoot(engine.Decode, 2, 0))
	byID := client.HandshakeQuery{Consumer: "d", PeerEngineID: a.Workers[0].EngineID, TP: 1}
	must(peers.Handshake(t.Context(), byID))(t).Release()
	must(peers.Lookup(t.Context(), client.LookupQuery{Name: "p", TP: client.At(0)}))(t).Release()

	publish(t, c, "p", b)
	equal(t, "the dropped workers", drops.await(t, 1)[0].Workers, a.Workers)
	equal(t, "changes", changes.await(t, 4)[2:], []string{"p down superseded", "p ready"})
	equal(t, "the new address", lookUp(t, peers, "p").Workers[0].KVBaseAddrs[0], 0xb0)
	_, err := peers.Handshake(t.Context(), byID)
	wantCode(t, err, engine.CodeSuperseded)
	_, err = peers.Lookup(t.Context(), client.LookupQuery{Name: "p", Conditions: client.Conditions{BootID: a.BootID}})
	wantCode(t, err, engine.CodeSuperseded)

	peers.Close()
	equal(t, "drops", dropped(drops.all()), []string{"p superseded 0xa0", "p closed 0xb0"})
	_, err = peers.Lookup(t.Context(), client.LookupQuery{Name: "p"})
	equal(t, "after Close", errors.Is(err, client.ErrClosed), true)
}

func TestALateDropLeavesTheSuccessorCached(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	peers, drops := newCache(t, connect(t, proxy.URL), client.PeerCacheOptions{})
	catchUp := marker(t, direct, peers)
	publish(t, direct, "p", newBoot(engine.Prefill, 1, 0xa0))
	lookUp(t, peers, "p")

	// The watch has yet to deliver A's end, a boot in between, and B while it was incomplete.
	resume := proxy.HoldWatches()
	publish(t, direct, "p", newBoot(engine.Prefill, 1, 0xcc))
	b := newBoot(engine.Prefill, 2, 0xb0)
	publish(t, direct, "p", share(b, 0, 1))
	publish(t, direct, "p", share(b, 1, 2))
	answered, deliver := proxy.HoldFirstReply("/p/workers")
	go func() { <-answered; deliver(); resume() }()
	peer := must(peers.Lookup(t.Context(), client.LookupQuery{Name: "p", Conditions: client.Conditions{BootID: b.BootID}}))(t)
	peer.Release()
	catchUp()

	if lookUp(t, peers, "p") != peer {
		t.Error("B was fetched again")
	}
	equal(t, "drops", dropped(drops.await(t, 1)), []string{"p superseded 0xa0"})
}

func TestAFetchThatAChangeOvertookIsNotCached(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(r engine.Registration) engine.Registration{
		"restart": func(engine.Registration) engine.Registration { return newBoot(engine.Prefill, 1, 0xb0) },
		"new version": func(r engine.Registration) engine.Registration {
			r.Seq, r.Workers[0].KVBaseAddrs = 2, []engine.Address{0xb0}
			return r
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy, direct, boot := testkit.NewHTTPProxy(t, sharedURL()), connect(t), newBoot(engine.Prefill, 1, 0xa0)
			peers, drops := newCache(t, connect(t, proxy.URL), client.PeerCacheOptions{})
			publish(t, direct, "p", boot)
			catchUp := marker(t, direct, peers)

			answered, deliver := proxy.HoldFirstReply("/p/workers")
			var fetched callLog[any]
			go func() {
				peer, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "p"})
				if err != nil {
					fetched.add(err)
					return
				}
				fetched.add(peer.Workers[0].KVBaseAddrs[0])
			}()
			<-answered
			publish(t, direct, "p", change(boot))
			catchUp()
			deliver()
			equal(t, "the address", fetched.await(t, 1)[0], any(engine.Address(0xb0)))
			equal(t, "drops", len(drops.all()), 0)
		})
	}
}

func TestEveryFetchIsPinnedToWhatTheTableShows(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	var pins callLog[string]
	proxy.Set(func(_ http.ResponseWriter, req *http.Request) bool {
		if q := req.URL.Query(); req.Method == http.MethodGet {
			pins.add(q.Get("boot_id") + " " + q.Get("version"))
		}
		return false
	})
	p := publish(t, direct, "p", newBoot(engine.Prefill, 1, 0xa0))
	publish(t, direct, "d", newBoot(engine.Decode, 1, 0))
	peers, _ := newCache(t, connect(t, proxy.URL), client.PeerCacheOptions{})
	lookUp(t, peers, "p")
	must(peers.Handshake(t.Context(), client.HandshakeQuery{Producer: "p", Consumer: "d"}))(t).Release()
	equal(t, "pins", pins.all(), []string{p.BootID + " " + p.Version, p.BootID + " " + p.Version})
}

func TestAPeerThatTheWatchDoesNotShowIsNotHandedOut(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	publish(t, direct, "p", newBoot(engine.Prefill, 1, 0xa0))
	proxy.Set(func(w http.ResponseWriter, req *http.Request) bool {
		if req.Method == http.MethodPost {
			http.Error(w, "no streams here", http.StatusBadGateway)
		}
		return req.Method == http.MethodPost
	})
	peers := connect(t, proxy.URL).NewPeerCache(client.PeerCacheOptions{})
	defer peers.Close()
	var results callLog[error]
	go func() {
		_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "p"})
		results.add(err)
	}()
	testkit.Eventually(t, "the registry has been asked", func() bool { return proxy.Count("/workers") > 0 })
	_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "nobody"})
	wantCode(t, err, engine.CodeNotFound)
	equal(t, "answers without a watch", len(results.all()), 0)
	testkit.Check(t, direct.Evict(t.Context(), "p", ""))
	proxy.Heal()
	wantCode(t, results.await(t, 1)[0], engine.CodeDown)
}

func TestAStaleReplicaCannotRefillTheCacheWithADeadBoot(t *testing.T) {
	t.Parallel()
	// The replica that is behind is played by a second registry that has only boot A.
	proxy, direct, behind := testkit.NewHTTPProxy(t, sharedURL()), connect(t), testkit.NewHTTPProxy(t, registrytest.Start(t, registrytest.Options{}).URL)
	a := newBoot(engine.Prefill, 1, 0xa0)
	a.Generation = publish(t, direct, "p", a).Generation
	publish(t, connect(t, behind.URL), "p", a)
	publish(t, direct, "p", withGeneration(newBoot(engine.Prefill, 1, 0xb0), time.Now().Add(time.Minute).UnixMilli()))
	peers, _ := newCache(t, connect(t, proxy.URL), client.PeerCacheOptions{})
	proxy.Set(func(w http.ResponseWriter, req *http.Request) bool {
		if req.Method == http.MethodPost { // The watch stays where it is.
			return false
		}
		w.Header().Set(engine.HeaderStale, "9")
		behind.Upstream.ServeHTTP(w, req)
		return true
	})
	_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "p"})
	wantCode(t, err, engine.CodeUnavailable)
}

func withGeneration(r engine.Registration, generation int64) engine.Registration {
	r.Generation = generation
	return r
}

func TestAnIdleDecoderHearsOfADeadPeer(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), withTTL(newBoot(engine.Prefill, 2, 0), 2)
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	reg := register(t, c, "p", boot)
	lookUp(t, peers, "p")
	reg.Abandon()
	killed := time.Now()
	d := drops.await(t, 1)[0]
	t.Logf("told after %v, with a TTL of 2s", time.Since(killed))
	equal(t, "the drop", []any{d.Reason, d.Engine.Replicas[0].EngineID, d.Workers}, []any{"expired", boot.Workers[0].EngineID, boot.Workers})
}

func TestTheDropWaitsForTheLastHolder(t *testing.T) {
	t.Parallel()
	c := connect(t)
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	publish(t, c, "p", newBoot(engine.Prefill, 1, 0xa0))
	publish(t, c, "d", newBoot(engine.Decode, 1, 0))
	holders := []*client.Peer{hold(t, peers, "p"), hold(t, peers, "p"), must(peers.Handshake(t.Context(), client.HandshakeQuery{Producer: "p", Consumer: "d"}))(t)}

	testkit.Check(t, c.Evict(t.Context(), "p", ""))
	for _, peer := range holders {
		awaitDone(t, peer)
	}
	_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "p"})
	wantCode(t, err, engine.CodeDown)
	holders[0].Release()
	holders[1].Release()
	peers.Close() // It waits for every callback that is due.
	equal(t, "drops while held", len(drops.all()), 0)
	holders[2].Release()
	holders[2].Release() // A mistake, which must not drop it twice.
	drops.await(t, 1)
	equal(t, "drops", dropped(drops.all()), []string{"p evicted 0xa0"})
}

func TestAPeerThatReturnsWhileHeldIsNotDropped(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), newBoot(engine.Prefill, 2, 0xa0)
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	second := share(boot, 1, 2)
	publish(t, c, "p", share(boot, 0, 1))
	publish(t, c, "p", second)
	before := hold(t, peers, "p")
	testkit.Check(t, c.Release(t.Context(), second.Lease, ""))
	awaitDone(t, before)

	publish(t, c, "p", share(boot, 1, 2))
	after := hold(t, peers, "p")
	before.Release()
	after.Release()
	peers.Close()
	equal(t, "drops", dropped(drops.all()), []string{"p closed 0xa0"})
}

func TestNewMemoryAtTheSameAddressesIsANewVersion(t *testing.T) {
	t.Parallel()
	c, boot := connect(t), newBoot(engine.Prefill, 1, 0xa0)
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	reg := register(t, c, "p", boot)
	old := lookUp(t, peers, "p")
	boot.Workers[0].MemoryEpoch++
	testkit.Check(t, reg.SetWorkers(waitContext(t), boot.Workers))

	equal(t, "drops", dropped(drops.await(t, 1)), []string{"p version_changed 0xa0"})
	equal(t, "epoch", lookUp(t, peers, "p").Workers[0].MemoryEpoch, 1)
	_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "p", Conditions: client.Conditions{Version: old.Engine.Version}})
	wantCode(t, err, engine.CodeVersionChanged)
}

func TestADrainedPeerStaysCached(t *testing.T) {
	t.Parallel()
	c := connect(t)
	peers, _ := newCache(t, c, client.PeerCacheOptions{})
	publish(t, c, "p", newBoot(engine.Prefill, 1, 0xa0))
	before, catchUp := lookUp(t, peers, "p"), marker(t, c, peers)
	must(c.Drain(t.Context(), "p", engine.DrainRequest{}))(t)
	catchUp()
	if lookUp(t, peers, "p") != before {
		t.Error("the drain emptied the cache")
	}
	equal(t, "a new query", must(peers.Lookup(t.Context(), client.LookupQuery{Name: "p", TP: client.At(0)}))(t).Engine.State, engine.Draining)
}

func TestAHandshakeFollowsTheAskersNewLayout(t *testing.T) {
	t.Parallel()
	c := connect(t)
	publish(t, c, "p", newBoot(engine.Prefill, 2, 0))
	publish(t, c, "d", newBoot(engine.Decode, 2, 0))
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	q, catchUp := client.HandshakeQuery{Producer: "p", Consumer: "d"}, marker(t, c, peers)
	equal(t, "peers of TP 2", len(must(peers.Handshake(t.Context(), q))(t).Workers), 1)
	publish(t, c, "d", newBoot(engine.Decode, 1, 0))
	catchUp()
	equal(t, "peers of TP 1", len(must(peers.Handshake(t.Context(), q))(t).Workers), 2)
	equal(t, "drops", len(drops.all()), 0)
}

func TestAFullCacheEvictsTheLeastRecentlyUsedPeerThatIsNotHeld(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]client.PeerCacheOptions{"entries": {MaxEntries: 3}, "bytes": {MaxBytes: 3 * 150_000}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := connect(t)
			for _, name := range []string{"held", "used", "unused", "new"} {
				boot := newBoot(engine.Prefill, 1, 0xa0)
				boot.Workers[0].Payload = make([]byte, 100_000)
				publish(t, c, name, boot)
			}
			peers, drops := newCache(t, c, options)
			defer hold(t, peers, "held").Release()
			for _, name := range []string{"used", "unused", "used", "new"} {
				lookUp(t, peers, name)
			}
			equal(t, "drops", dropped(drops.await(t, 1)), []string{"unused cache_full 0xa0"})
			equal(t, "entries", peers.Stats().Entries, 3)
		})
	}
}

func TestAPeerIsNotHandedOutWhileItsDropRuns(t *testing.T) {
	t.Parallel()
	c := connect(t)
	publish(t, c, "p", newBoot(engine.Prefill, 1, 0))
	dropping, finish := make(chan struct{}, 2), make(chan struct{})
	peers, _ := newCache(t, c, client.PeerCacheOptions{MaxBytes: 1, OnDrop: func(client.Drop) { dropping <- struct{}{}; <-finish }})
	lookUp(t, peers, "p")
	<-dropping
	soon, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := peers.Lookup(soon, client.LookupQuery{Name: "p"})
	close(finish)
	equal(t, "it waited", errors.Is(err, context.DeadlineExceeded), true)
	lookUp(t, peers, "p")
}

func TestMissesShareOneFetchThatOutlivesItsFirstCaller(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	publish(t, direct, "p", newBoot(engine.Prefill, 1, 0xa0))
	peers, drops := newCache(t, connect(t, proxy.URL), client.PeerCacheOptions{})
	answered, deliver := proxy.HoldFirstReply("/workers")
	first, giveUp := context.WithCancel(t.Context())
	var results callLog[error]
	var callers sync.WaitGroup
	ask := func(ctx context.Context) {
		callers.Go(func() {
			peer, err := peers.Lookup(ctx, client.LookupQuery{Name: "p"})
			results.add(err)
			if err == nil {
				peer.Release()
			}
		})
	}
	ask(first)
	<-answered
	for range 16 {
		ask(t.Context())
	}
	testkit.Eventually(t, "all have missed", func() bool { return peers.Stats().Misses == 17 })
	giveUp()
	equal(t, "the first caller", errors.Is(results.await(t, 1)[0], context.Canceled), true)
	deliver()
	callers.Wait()
	testkit.Check(t, errors.Join(results.all()[1:]...))
	equal(t, "fetches", proxy.Count("/workers"), 1)
	peers.Close()
	equal(t, "drops, as no hold is left", len(drops.all()), 1)
}

func TestAThousandRestartsBesideTwoHundredPeers(t *testing.T) {
	t.Parallel()
	const live, restarts = 200, 1000
	// A process, which the race detector does not slow down.
	c := connect(t, registrytest.Serve(t).URL)
	peers, drops := newCache(t, c, client.PeerCacheOptions{})
	for i := range live {
		publish(t, c, fmt.Sprint("live-", i), newBoot(engine.Prefill, 1, 0))
		lookUp(t, peers, fmt.Sprint("live-", i))
	}
	var last *client.Peer
	for i := range engine.Address(restarts) {
		publish(t, c, "p", newBoot(engine.Prefill, 1, i))
		if last != nil {
			awaitDone(t, last)
		}
		last = lookUp(t, peers, "p")
		equal(t, "the address", last.Workers[0].KVBaseAddrs[0], i)
		lookUp(t, peers, fmt.Sprint("live-", int(i)%live))
	}
	stats := peers.Stats()
	equal(t, "entries, hits and misses", []int64{int64(stats.Entries), stats.Hits, stats.Misses}, []int64{live + 1, restarts, live + restarts})
	equal(t, "drops", len(drops.await(t, restarts-1)), restarts-1)
}

// cachedHits returns a function that makes one hit of each kind.
func cachedHits(t testing.TB) func() {
	c, boot := connect(t), newBoot(engine.Prefill, 8, 0)
	publish(t, c, "p", boot)
	publish(t, c, "d", newBoot(engine.Decode, 8, 0))
	peers, _ := newCache(t, c, client.PeerCacheOptions{})
	ctx := t.Context()
	hits := func() {
		a, errA := peers.Lookup(ctx, client.LookupQuery{Name: "p", TP: client.At(3), Conditions: client.Conditions{BootID: boot.BootID}})
		b, errB := peers.Handshake(ctx, client.HandshakeQuery{Consumer: "d", PeerEngineID: boot.Workers[0].EngineID, TP: 3})
		if errA != nil || errB != nil {
			t.Fatal(errA, errB)
		}
		a.Release()
		b.Release()
	}
	hits()
	return hits
}

func TestAHitAllocatesNothing(t *testing.T) {
	// The average is rounded down, which hides the server's background work and no allocation of a hit.
	equal(t, "allocations", testing.AllocsPerRun(100_000, cachedHits(t)), 0)
}

func BenchmarkHandshake(b *testing.B) {
	c := connect(b)
	publish(b, c, "p", newBoot(engine.Prefill, 8, 0))
	publish(b, c, "d", newBoot(engine.Decode, 8, 0))
	peers, _ := newCache(b, c, client.PeerCacheOptions{})
	q := client.HandshakeQuery{Producer: "p", Consumer: "d", TP: 3}
	b.Run("peer cache hit", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			peer, err := peers.Handshake(b.Context(), q)
			if err != nil {
				b.Fatal(err)
			}
			peer.Release()
		}
	})
	b.Run("request", func(b *testing.B) {
		b.ReportAllocs()
		for b.Loop() {
			read(c.Handshake(b.Context(), q))(b)
		}
	})
}

func TestAnAskerThatRestartsLeavesItsPeerInASmallCache(t *testing.T) {
	t.Parallel()
	c, drops := connect(t), &callLog[client.Drop]{}
	cache := c.NewPeerCache(client.PeerCacheOptions{MaxEntries: 3, OnDrop: drops.add})
	defer cache.Close()
	publish(t, c, "p", newBoot(engine.Prefill, 1, 1))
	for range 6 {
		asker := newBoot(engine.Decode, 1, 2)
		publish(t, c, "d", asker)
		must(cache.Handshake(waitContext(t), client.HandshakeQuery{Producer: "p", Consumer: "d"}))(t).Release()
		testkit.Eventually(t, "the watch is alive", func() bool { return cache.Stats().Watch.Synced })
		testkit.Check(t, c.Release(t.Context(), asker.Lease, ""))
		testkit.Eventually(t, "the handshake is forgotten", func() bool { s := cache.Stats(); return s.Entries == 0 && s.Bytes == 0 })
	}
	equal(t, "drops", len(drops.all()), 0)
}
