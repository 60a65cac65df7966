package api_test

import (
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// shortTTL is as short as a loaded machine can be relied on to renew.
const shortTTL = 3

func TestAnExpiredBootIsAnnouncedAndMayReturn(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 0xa000)
	boot.TTLSeconds = shortTTL
	w := c.watch("")
	before := c.register("p", boot)
	w.expect(boot, "ready")
	same(t, "the engine id", w.expect(boot, "down/expired").Replicas[0].EngineID, boot.Workers[0].EngineID)
	same(t, "the reason", c.get("engines/p/workers").refused(http.StatusGone, engine.CodeDown).Reason, "expired")
	c.renew(boot).refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	c.release(boot, "stopped")
	same(t, "a real death unsettles nothing", c.status().Settled, true)

	waiting := c.later("engines/p/workers?wait=60s&boot_id=" + boot.BootID)
	boot.TTLSeconds = engine.MaxTTL
	after := c.register("p", boot)
	same(t, "the boot, generation and version", fmt.Sprint(after.BootID, after.Generation, after.Version),
		fmt.Sprint(before.BootID, before.Generation, before.Version))
	w.expect(boot, "ready")
	same(t, "the address", decoded[engine.Lookup](<-waiting).Workers[0].KVBaseAddrs[0], 0xa000)
	same(t, "the boot's end", decoded[engine.History](c.get("engines/p/history")).Boots[0].EndedAt.IsZero(), true)
}

func TestAnExpiredBootThatIsSupersededCannotReturn(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	a, b := newBoot(1, 0xa000), newBoot(1, 0xb000)
	a.TTLSeconds = shortTTL
	w := c.watch("")
	c.register("p", a)
	w.expect(a, "ready")
	w.expect(a, "down/expired")
	c.register("p", b)
	w.expect(a, "down/superseded")
	w.expect(b, "ready")
	c.put("p", a).refused(http.StatusConflict, engine.CodeSuperseded)
	same(t, "why A ended", decoded[engine.History](c.get("engines/p/history")).Boots[1].Reason, "expired")
}

func TestOneDeadProcessOfEightIsNamed(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(8, 0xa000)
	boot.TTLSeconds = shortTTL
	var kill func()
	for rank := range 8 {
		p := process(boot, rank)
		c.register("p", p)
		if stop := c.beat(p); rank == 5 {
			kill = stop
		}
	}
	w := c.watch("")
	same(t, "before", w.snapshot.Engines[0].State, engine.Ready)
	kill()
	same(t, "missing", fmt.Sprint(w.expect(boot, "incomplete").Missing), "[(dp 0, pp 0, tp 5, pcp 0)]")
	same(t, "routable engines", c.names("state=ready"), "")
	ranks := decoded[engine.Ranks](c.get("engines/p/ranks")).Ranks
	same(t, "ranks present", len(ranks), 7)
	same(t, "the rank after the gap", ranks[5].Host, "node-6.example")
}

func TestAnIdleEngineLivesOnRenewalsThatWriteNothing(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(1, 0xa000)
	boot.TTLSeconds = shortTTL
	c.register("p", boot)
	c.beat(boot)
	w := c.watch("")
	// The replica announces itself once, shortly after it starts.
	var bookmark engine.Bookmark
	same(t, "what an idle stream says", w.next(&bookmark, true), engine.EventBookmark)
	revision := c.status().Etcd.Revision
	// Bookmarks are more than a TTL apart, so a lapse would come before the next one.
	same(t, "what an idle stream says", w.next(&bookmark, true), engine.EventBookmark)
	// The replica notes now and then that it serves, far less often than the lease is renewed.
	same(t, "that at most one revision was written", c.status().Etcd.Revision <= revision+1, true)
	same(t, "the state", c.summary("p").State, engine.Ready)
}

func TestManyProcessesOfOneEngineRegisterAtOnce(t *testing.T) {
	c := newLoneCaller(t, registrytest.Options{})
	const n = 256
	boot := newBoot(n, 0xa000)
	w, revision := c.watch(""), c.status().Etcd.Revision
	var all sync.WaitGroup
	answers := make([]answer, n)
	for rank := range n {
		all.Go(func() { answers[rank] = c.insist("p", process(boot, rank)) })
	}
	all.Wait()
	for _, a := range answers {
		a.is(http.StatusOK)
	}
	for last, missing := new(engine.Summary), n; last.State != engine.Ready; missing = len(last.Missing) {
		w.next(last, false)
		same(t, "each event has fewer ranks missing", len(last.Missing) < missing, true)
	}
	for rank, got := range c.lookup("p", "").Workers {
		same(t, "the address", got.KVBaseAddrs[0], engine.Address(0xa000+rank))
	}
	if writes := c.status().Etcd.Revision - revision; writes > n+n/4 {
		t.Errorf("%d processes took %d writes", n, writes)
	}
}
