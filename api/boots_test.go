package api_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestANewBootWinsAtOnce(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	a, b := newBoot(2, 0xa000), newBoot(2, 0xb000)
	b.Workers[0].Ports = map[string]int{"side_channel": 7000}
	first := c.register("p", a)
	same(t, "A's address", c.lookup("p", "").Workers[1].KVBaseAddrs[0], 0xa001)
	w := c.watch("")

	second := c.register("p", b)
	same(t, "B is the later generation", second.Generation > first.Generation, true)
	last := w.expect(a, "down/superseded")
	same(t, "the successor", last.SupersededBy, b.BootID)
	same(t, "A's engine id", last.Replicas[0].EngineID, a.Workers[0].EngineID)
	w.expect(b, "ready")
	same(t, "cached lookups of A", c.status().Cache.Entries, 0)
	got := c.lookup("p", "")
	same(t, "B's address", got.Workers[1].KVBaseAddrs[0], 0xb001)
	same(t, "B's port", got.Workers[0].Ports["side_channel"], 7000)
	pinned := c.get("engines/p/workers?wait=60s&boot_id="+a.BootID).refused(http.StatusConflict, engine.CodeSuperseded)
	same(t, "the current boot", pinned.CurrentBootID, b.BootID)

	// A can neither return nor harm B.
	c.renew(a).refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	c.put("p", a).refused(http.StatusConflict, engine.CodeSuperseded)
	a.Generation = second.Generation + 1000
	c.put("p", a).refused(http.StatusConflict, engine.CodeSuperseded)
	c.release(a, "crashed")
	c.do(http.MethodDelete, "engines/p?boot_id="+a.BootID, nil).refused(http.StatusConflict, engine.CodeSuperseded)
	c.do(http.MethodPut, "engines/p/drain", engine.DrainRequest{BootID: a.BootID}).refused(http.StatusConflict, engine.CodeSuperseded)
	same(t, "cached lookups of B", c.status().Cache.Entries, 1)
	c.quiet(w)
}

func TestRacingBootsLeaveOneWinner(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boots := make([]engine.Registration, 16)
	var racing sync.WaitGroup
	for i := range boots {
		boots[i] = newBoot(2, engine.Address(i<<8))
		racing.Go(func() { c.put("p", boots[i]) })
	}
	racing.Wait()
	got := c.lookup("p", "")
	for _, b := range boots {
		won := b.BootID == got.Engine.BootID
		same(t, "the lease renews", c.renew(b).status == http.StatusOK, won)
		same(t, "its address is served", got.Workers[0].KVBaseAddrs[0] == b.Workers[0].KVBaseAddrs[0], won)
	}
}

func TestSentGenerationsOrderBoots(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	current, older, newer := newBoot(1, 1), newBoot(1, 2), newBoot(1, 3)
	current.Generation, older.Generation, newer.Generation = 500, 500, 601
	same(t, "a republished generation", c.register("p", current).Generation, 500)
	c.put("p", older).refused(http.StatusConflict, engine.CodeSuperseded)
	current.Generation = 600
	same(t, "a larger one", c.register("p", current).Generation, 600)
	current.Generation = 400
	same(t, "a smaller one", c.register("p", current).Generation, 600)
	same(t, "a greater boot", c.register("p", newer).BootID, newer.BootID)

	returning, started := newBoot(1, 6), time.Now().Add(-72*time.Hour).Truncate(time.Millisecond)
	returning.Generation = started.UnixMilli()
	same(t, "a boot that returns to an empty store keeps its start", c.register("q", returning).StartedAt.Equal(started), true)

	ahead := newBoot(1, 4)
	ahead.Generation = time.Now().Add(2 * time.Hour).UnixMilli()
	c.put("p", ahead).refused(http.StatusBadRequest, engine.CodeInvalid, "generation is", "hour")
	ahead.Generation = time.Now().Add(30 * time.Minute).UnixMilli()
	c.register("p", ahead)
	same(t, "after a clock that ran ahead", c.register("p", newBoot(1, 5)).Generation, ahead.Generation+1)
}

func TestHalvesOfTwoBootsNeverMix(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	a, b := process(newBoot(4, 0xa000), 0, 1), process(newBoot(4, 0xb000), 2, 3)
	w := c.watch("")
	c.register("p", a)
	for range 3 {
		c.register("p", b)
		c.put("p", a).refused(http.StatusConflict, engine.CodeSuperseded, "node-2.example")
	}
	w.expect(a, "incomplete")
	w.expect(a, "down/superseded")
	w.expect(b, "incomplete")
	c.quiet(w)
	c.get("engines/p/workers").refused(http.StatusConflict, engine.CodeIncomplete)
	var boots []string
	for _, boot := range decoded[engine.History](c.get("engines/p/history")).Boots {
		boots = append(boots, fmt.Sprint(boot.BootID, boot.Hosts, boot.Reason))
	}
	same(t, "the history", strings.Join(boots, ", "),
		b.BootID+"[node-2.example node-3.example], "+a.BootID+"[node-0.example node-1.example]superseded")
}

func TestOneBootHasOneSpec(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 0xa000)
	c.register("p", process(boot, 0))
	other := process(boot, 1)
	other.Model.Revision, other.KV.BlockSize, other.Model.Layers = "b968826", 16, 40
	c.put("p", other).
		refused(http.StatusConflict, engine.CodeSpecConflict, `model.revision is absent, not "b968826"`,
			"kv.block_size is absent, not 16", "model.layers is 36, not 40")
	c.renew(other).refused(http.StatusNotFound, engine.CodeLeaseNotFound)

	spelledOut := process(boot, 1)
	spelledOut.Parallel = spelledOut.Parallel.WithDefaults()
	same(t, "with the defaults spelled out", c.register("p", spelledOut).State, engine.Ready)
}

func TestTwoProcessesCannotShareARank(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 0xa000)
	holder, twin := process(boot, 1), process(boot, 0, 1)
	twin.Workers[1].Host, twin.Workers[1].KVBaseAddrs = "twin.example", []engine.Address{0xbad}
	c.register("p", holder)
	c.put("p", twin).refused(http.StatusConflict, engine.CodeRankConflict, "tp 1", "node-1.example", "twin.example")
	same(t, "missing ranks", fmt.Sprint(c.summary("p").Missing), "[(dp 0, pp 0, tp 0, pcp 0)]")

	c.register("p", process(boot, 0))
	same(t, "the holder's address", c.lookup("p", "tp=1").Workers[0].KVBaseAddrs[0], 0xa001)
	c.release(holder, "stopped")
	twin.Workers = twin.Workers[1:]
	same(t, "once the rank is free", c.register("p", twin).State, engine.Ready)
}

func TestALeaseBelongsToOneBoot(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	a, b := newBoot(1, 1), newBoot(1, 2)
	b.Lease = a.Lease
	c.register("p", a)
	c.put("q", a).refused(http.StatusBadRequest, engine.CodeInvalid, "lease is in use")
	c.put("p", b).refused(http.StatusBadRequest, engine.CodeInvalid, "lease is in use")
	same(t, "engines", c.names("state=all"), "p")

	// Nothing crosses a namespace, not even a lease.
	other := c.in("other")
	other.renew(a).refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	other.register("p", b)
	other.release(b, "crashed")
	same(t, "the first namespace's engine", c.lookup("p", "").Engine.BootID, a.BootID)
	c.renew(a).is(http.StatusOK)
}

func TestARepeatedOrLateRegistrationChangesNothing(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(1, 0xa000)
	boot.Seq = 2
	first := c.register("p", boot)
	w := c.watch("")
	same(t, "the generation", c.register("p", boot).Generation, first.Generation)
	late := boot
	late.Seq, late.Workers, late.TTLSeconds = 1, newBoot(1, 0xbad).Workers, 5
	same(t, "the version", c.register("p", late).Version, first.Version)
	same(t, "the renewal", decoded[engine.Renewed](c.renew(boot)), engine.Renewed{TTLSeconds: engine.MaxTTL, Seq: 2})
	same(t, "the address", c.lookup("p", "").Workers[0].KVBaseAddrs[0], 0xa000)
	c.quiet(w)
}

func TestRegisteringMemoryAgainChangesTheVersion(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 0xa000)
	before := c.register("p", boot)
	c.lookup("p", "version="+before.Version)
	w := c.watch("")

	boot.Workers[1].MemoryEpoch++
	after := c.register("p", boot)
	same(t, "the version changed", after.Version != before.Version, true)
	same(t, "the version that watchers hear", w.expect(boot, "ready").Version, after.Version)
	c.get("engines/p/workers?version="+before.Version).refused(http.StatusConflict, engine.CodeVersionChanged, before.Version,
		after.Version)
	same(t, "the epoch", c.lookup("p", "").Workers[1].MemoryEpoch, 1)

	// The same data keeps its version, however it is ordered and whichever lease holds it.
	moved := process(boot, 0)
	boot.Workers = boot.Workers[1:]
	c.register("p", boot)
	same(t, "under two leases", c.register("p", moved).Version, after.Version)
	same(t, "the moved worker", c.lookup("p", "").Workers[0].KVBaseAddrs[0], 0xa000)
}

func TestReleasesEndABoot(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	for reason, afterOne := range map[string]engine.State{"stopped": engine.Incomplete, "crashed": engine.Down} {
		boot := newBoot(2, 0xa000)
		first, second := process(boot, 0), process(boot, 1)
		c.register(reason, first)
		c.register(reason, second)
		c.release(first, reason)
		same(t, "after one release", c.summary(reason).State, afterOne)
		c.release(second, "stopped")
		c.release(second, "crashed")
		same(t, "the reason", c.get("engines/"+reason+"/workers").refused(http.StatusGone, engine.CodeDown).Reason, reason)
		same(t, "the hosts", len(c.summary(reason).Hosts), 2)
		c.renew(second).refused(http.StatusNotFound, engine.CodeLeaseNotFound)
		c.put(reason, process(boot, 0, 1)).refused(http.StatusGone, engine.CodeDown, "new boot_id")
	}
	same(t, "live engines", c.names(""), "")
	same(t, "down engines", c.names("state=down"), "crashed stopped")
	same(t, "down engines in a snapshot", len(c.watch("").snapshot.Engines), 2)
}

func TestAnEngineIDThatComesBackIsFlagged(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	a := newBoot(1, 1)
	c.register("p", a)
	same(t, "warnings for a new id", len(c.register("p", newBoot(1, 2)).Warnings), 0)
	a.BootID, a.Lease = uuid.NewString(), uuid.NewString()
	same(t, "a warning", slices.Contains(c.register("p", a).Warnings, engine.WarningEngineIDReused), true)
}

func TestALaterBootTakesTheEndpoint(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	old, sibling, next := newBoot(1, 1), newBoot(1, 2), newBoot(1, 3)
	old.Endpoint, sibling.Endpoint, next.Endpoint = "http://node:8000", "http://node:8000", "http://node:8000"
	sibling.Parallel.DPOffset = 1
	c.register("z-old", old)
	c.register("sibling", sibling)
	w := c.watch("")
	c.register("a-next", next)
	w.expect(next, "ready")
	w.expect(old, "unready/endpoint_taken")
	c.release(next, "stopped")
	same(t, "ready engines, once the later boot is down", c.names("state=ready"), "sibling")
	c.lookup("z-old", "")
}
