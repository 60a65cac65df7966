package api_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/registry"
)

func heavy(payload int) engine.Registration {
	boot := newBoot(1, 1)
	boot.Workers[0].Payload = make([]byte, payload)
	return boot
}

// dial sends the start of a request, and leaves the connection to the test.
func (c caller) dial(format string, args ...any) net.Conn {
	c.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(c.URL, "http://"))
	if err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(testkit.WaitTimeout))
	if _, err := fmt.Fprintf(conn, format, args...); err != nil {
		c.t.Fatal(err)
	}
	return conn
}

const slowPut = "PUT /v1/namespaces/default/engines/slow HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"

func TestSizeLimits(t *testing.T) {
	c := newCaller(t, registrytest.Options{API: api.Options{MaxRequestBytes: 4000, Limits: engine.Limits{Workers: 4, PayloadBytes: 100}}})
	c.put("p", heavy(4000)).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge, "--max-request-bytes")
	unannounced := io.MultiReader(strings.NewReader(strings.Repeat(" ", 4001)))
	c.do(http.MethodPut, "engines/p", unannounced).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge, "4000")
	c.put("p", heavy(101)).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge, "payload has 101", "--max-payload-bytes")
	c.put("p", newBoot(5, 1)).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge, "4 workers", "--max-workers")
	same(t, "refusals by --max-workers", c.metric(`kvregistry_limit_refusals_total{limit="max-workers"}`), "1")
	c.register("p", heavy(100))
	c.register("q", newBoot(4, 1))
}

func TestNamespaceLimitsSpareRestartsAndOtherTenants(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{
		MaxEngines: 2, MaxBytes: 20000, MaxNamespaces: 2, MaxWatches: 1, MaxWaits: 1,
	}})
	other := c.in("other")
	c.register("a", heavy(10000))
	c.put("b", heavy(10000)).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge, "--max-bytes")
	b := heavy(10)
	c.register("b", b)
	c.put("c", heavy(10)).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-engines")
	c.register("a", heavy(10000))
	other.register("a", heavy(10000))
	c.in("third").put("a", heavy(10)).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-namespaces")

	c.watch("")
	c.get("watch").refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-watches")
	other.watch("")
	waiting := c.later("engines/c/workers?wait=60s")
	c.get("engines/c/workers?wait=60s").refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-waits")
	c.lookup("a", "wait=60s")
	c.release(b, "stopped")
	c.register("c", heavy(10))
	(<-waiting).is(http.StatusOK)
}

func TestUrgentRequestsPassWhenWritesAreLimited(t *testing.T) {
	c := newCaller(t, registrytest.Options{API: api.Options{MaxWriteRate: 1}})
	boot := newBoot(1, 1)
	var last answer
	testkit.Eventually(t, "a write is refused", func() bool { last = c.put("p", boot); return last.status != http.StatusOK })
	last.refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-write-rate")
	same(t, "Retry-After", last.header.Get("Retry-After"), "1")
	for range 20 {
		c.renew(boot).is(http.StatusOK)
	}
	c.in("other").register("p", boot)
	c.do(http.MethodPut, "engines/p/drain", nil).is(http.StatusOK)
	c.do(http.MethodPut, "cordons/node-0.example", nil).is(http.StatusOK)
	c.release(boot, "stopped")
	c.do(http.MethodDelete, "engines/p", nil).is(http.StatusNoContent)
}

func TestNamespacesOfStoppedEnginesMakeRoom(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxNamespaces: 2}})
	for i := range 5 {
		boot := newBoot(1, 1)
		c.in(fmt.Sprint("job-", i)).register("p", boot)
		c.in(fmt.Sprint("job-", i)).release(boot, "stopped")
	}
}

func TestOneNamespaceCannotTakeTheWholeView(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxViewBytes: 256 << 10}})
	last := c.put("p", newBoot(1, 1))
	for i := 0; last.status == http.StatusOK && i < 100; i++ {
		last = c.put(fmt.Sprint("p-", i), newBoot(1, 1))
	}
	last.refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-view-bytes")
	c.register("p", newBoot(1, 1))
	c.in("other").register("p", newBoot(1, 1))
}

func TestOnlyTheReplyToAWideEnginesProcessIsCut(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	w, boot := c.watch(""), process(newBoot(200, 1), 7)
	registered := decoded[engine.Registered](c.put("p", boot))
	same(t, "the reply", fmt.Sprint(registered.Truncated, len(registered.Engine.Missing)), "true 64")
	for what, missing := range map[string][]engine.Rank{
		"the summary": c.summary("p").Missing, "the list": decoded[engine.List](c.get("engines")).Engines[0].Missing,
		"the event": w.expect(boot, "incomplete").Missing, "the snapshot": c.watch("").snapshot.Engines[0].Missing,
		"the ranks":   decoded[engine.Ranks](c.get("engines/p/ranks")).Engine.Missing,
		"the refusal": c.get("engines/p/workers").refused(http.StatusConflict, engine.CodeIncomplete, "lacks 199", "195 more").Missing,
	} {
		same(t, what, fmt.Sprint(len(missing), missing[6].TP, missing[7].TP), "199 6 8")
	}
}

func TestRequestsInFlightShareOneMemoryBudget(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxInFlightBytes: 3 << 20}})
	boot := heavy(200 << 10)
	c.register("p", boot)
	c.put("q", heavy(900<<10)).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge, "--max-in-flight-bytes")
	// Announcing a large body holds next to nothing; sending half of one does.
	c.dial(slowPut, 500<<10, "")
	c.register("p", boot)
	hog := c.dial(slowPut, 500<<10, strings.Repeat(" ", 400<<10))
	testkit.Eventually(t, "the memory is held", func() bool {
		held, _ := strconv.ParseFloat(c.metric("kvregistry_in_flight_bytes"), 64)
		return held > 2<<20
	})
	c.put("p", boot).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-in-flight-bytes")
	c.renew(boot).is(http.StatusOK)
	c.do(http.MethodPut, "engines/p/drain", engine.DrainRequest{Reason: strings.Repeat("x", 500)}).is(http.StatusOK)
	c.in("other").register("p", heavy(20<<10))
	_ = hog.Close()
	testkit.Eventually(t, "the memory is given back", func() bool { return c.put("p", boot).status == http.StatusOK })
}

func TestSlowSendersAreDroppedButLongWaitsAreNot(t *testing.T) {
	c := newCaller(t, registrytest.Options{API: api.Options{ClientTimeout: 2 * time.Second}})
	w, waiting := c.watch(""), c.later("engines/p/workers?wait=60s")
	for _, conn := range []net.Conn{c.dial("GET /healthz HTTP/1.1\r\n"), c.dial(slowPut, 100, "{")} {
		if _, err := io.ReadAll(conn); err != nil {
			t.Errorf("the connection was left open: %v", err)
		}
	}
	boot := newBoot(1, 1)
	c.register("p", boot)
	w.expect(boot, "ready")
	(<-waiting).is(http.StatusOK)
}

func TestASlowWatcherIsCutOffAndDelaysNobody(t *testing.T) {
	c := newLoneCaller(t, registrytest.Options{Registry: registry.Options{MaxWatchBacklog: 1 << 20}})
	stalled := c.dial("GET /v1/namespaces/default/watch HTTP/1.1\r\nHost: localhost\r\n\r\n")
	w := c.watch("")
	testkit.Eventually(t, "both watch", func() bool { return c.status().Watchers == 2 })
	boot := newBoot(1, 1)
	boot.Labels = map[string]string{}
	for i := range 60 {
		boot.Labels[fmt.Sprint("label-", i)] = strings.Repeat("x", 1000)
	}
	// The kernel's buffers take a few megabytes before the server feels the stall.
	for i := 0; c.metric("kvregistry_watchers_cut_off_total") == "0"; i++ {
		same(t, "the stalled watcher outlasted 60 MB", i < 1000, true)
		boot.Ready = new(i%2 == 0)
		w.expect(boot, string(c.register("p", boot).State))
	}
	_ = stalled.SetDeadline(time.Now().Add(testkit.WaitTimeout))
	if _, err := io.Copy(io.Discard, stalled); err != nil {
		t.Errorf("the stalled watcher's connection was left open: %v", err)
	}
	c.quiet(w)
}
