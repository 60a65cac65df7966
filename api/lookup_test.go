package api_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/registry"
)

func TestALookupWaitsForTheLastRank(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(4, 0xa000)
	c.get("engines/p/workers?wait=50ms").refused(http.StatusNotFound, engine.CodeNotFound)
	waiting := c.later("engines/p/workers?wait=60s")
	for _, rank := range []int{3, 0, 1} {
		c.register("p", process(boot, rank))
	}
	for _, query := range []string{"", "tp=0", "wait=0.05"} {
		refusal := c.get("engines/p/workers?"+query).refused(http.StatusConflict, engine.CodeIncomplete, "tp 2")
		same(t, "missing", fmt.Sprint(refusal.Missing), "[(dp 0, pp 0, tp 2, pcp 0)]")
	}
	c.register("p", process(boot, 2))
	got := decoded[engine.Lookup](<-waiting)
	same(t, "workers", len(got.Workers), 4)
	for rank, w := range got.Workers {
		same(t, "the rank", w.Rank.TP, rank)
	}
}

func TestAWaitEndsWhenItsPinnedBootIsSuperseded(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	a := process(newBoot(2, 0xa000), 0)
	c.register("p", a)
	waiting := c.later("engines/p/workers?wait=60s&boot_id=" + a.BootID)
	c.register("p", newBoot(2, 0xb000))
	(<-waiting).refused(http.StatusConflict, engine.CodeSuperseded)
}

func TestETagsCoverTheWholeReply(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 0xa000)
	c.register("p", boot)
	etag := c.get("engines/p/workers").header.Get("ETag")
	holding := c.with("If-None-Match", `"other", W/`+etag)
	holding.get("engines/p/workers").is(http.StatusNotModified)
	holding.get("engines/p/workers?tp=1").is(http.StatusOK)
	holding.get("engines/p/workers?version=old").refused(http.StatusConflict, engine.CodeVersionChanged)
	c.do(http.MethodPut, "engines/p/drain", nil).is(http.StatusOK)
	same(t, "the state", holding.lookup("p", "").Engine.State, engine.Draining)
}

func TestOnlyPublishingPCPRanksAreNeeded(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	for name, want := range map[engine.Connector]int{engine.NIXL: 1, engine.SGLang: 3} {
		boot := newBoot(1, 1)
		boot.Connector, boot.Parallel = name, engine.Parallel{PCP: 4, DCP: 2}
		same(t, "missing ranks of "+string(name), len(c.register(string(name), boot).Missing), want)
	}
}

func TestAWorkerlessEngineIsRoutableOnly(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	d := process(newDecoder(4))
	d.Workerless = true
	same(t, "the state", c.register("d", d).State, engine.Ready)
	c.get("engines/d/workers?wait=60s").refused(http.StatusNotFound, engine.CodeNotFound, "workerless")
}

func TestLargeWorkersComeBackWholeAndStayOutOfWatches(t *testing.T) {
	c := newLoneCaller(t, registrytest.Options{})
	boot := newBoot(3, 0xa000)
	for i, size := range []int{2 << 20, 0, 700 << 10} {
		boot.Workers[i].Payload = make([]byte, size)
		_, _ = rand.Read(boot.Workers[i].Payload)
	}
	w := c.watch("")
	c.register("p", boot)
	for i, got := range c.lookup("p", "").Workers {
		same(t, "the payload is whole", bytes.Equal(got.Payload, boot.Workers[i].Payload), true)
	}
	for _, public := range [][]byte{[]byte((<-w.events)[1]), c.get("engines").body, c.get("engines/p/ranks").body,
		c.get("engines/p/history").body} {
		if len(public) > 2000 || bytes.Contains(public, []byte("0xa000")) || bytes.Contains(public, []byte(boot.Lease)) {
			t.Errorf("memory or a lease shows in %.2000s", public)
		}
	}
}

func TestRepliesOfEverySizeAroundOneBufferArriveWhole(t *testing.T) {
	c := newLoneCaller(t, registrytest.Options{})
	for payload := 2100; payload < 6000; payload += 39 {
		c.register("p", heavy(payload))
		same(t, "the payload's size", len(c.lookup("p", "").Workers[0].Payload), payload)
	}
}

func TestTheCacheKeepsToItsBounds(t *testing.T) {
	for name, bound := range map[string]registry.Options{"entries": {CacheEntries: 3}, "bytes": {CacheBytes: 3*(14<<10) + 2000}} {
		t.Run(name, func(t *testing.T) {
			c := newCaller(t, registrytest.Options{Registry: bound})
			boot := newBoot(8, 0xa000)
			for i := range boot.Workers {
				boot.Workers[i].Payload = make([]byte, 10<<10)
			}
			c.register("p", boot)
			for _, rank := range []int{0, 1, 2, 0, 3, 0, 1} {
				same(t, "the address", c.lookup("p", fmt.Sprint("tp=", rank)).Workers[0].KVBaseAddrs[0], engine.Address(0xa000+rank))
			}
			cache := c.status().Cache
			same(t, "entries, hits and misses", fmt.Sprint(cache.Entries, cache.Hits, cache.Misses), "3 2 5")
			same(t, "workers in a reply that may not fit", len(c.lookup("p", "").Workers), 8)
			cache = c.status().Cache
			same(t, "within bounds", cache.Entries == 3 && cache.Bytes <= cache.MaxBytes, true)
			c.release(boot, "stopped")
			same(t, "bytes once the boot has ended", c.status().Cache.Bytes, 0)
		})
	}
}

func TestConcurrentMissesShareOneRead(t *testing.T) {
	c := newLoneCaller(t, registrytest.Options{})
	boot := newBoot(1, 0xa000)
	boot.Workers[0].Payload = make([]byte, 400<<10)
	var lookups sync.WaitGroup
	for range 16 {
		lookups.Go(func() {
			if a := c.get("engines/p/workers?wait=60s"); a.status != http.StatusOK {
				t.Errorf("got %d", a.status)
			}
		})
	}
	testkit.Eventually(t, "the lookups wait", func() bool { return c.metric("kvregistry_waiting_lookups") == "16" })
	c.register("p", boot)
	lookups.Wait()
	same(t, "reads of etcd", c.metric(`kvregistry_etcd_request_duration_seconds_count{operation="read"}`), "1")
}
