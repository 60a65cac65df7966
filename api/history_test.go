package api_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/registry"
)

func unready(r engine.Registration, reason string) engine.Registration {
	r.Ready, r.UnreadyReason = new(false), reason
	return r
}

func (c caller) awaitStory(query, want string) {
	c.t.Helper()
	var got string
	defer func() { same(c.t, "the events", got, want) }()
	testkit.Eventually(c.t, "the events are stored", func() bool {
		got = story(c.events(query).Events)
		return got == want
	})
}

func TestAHangIsAnEventAndDatesTheOutageOfItsModel(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	earlier, later, d0, d1 := newDecoder(1), bootOn("b"), newDecoder(1), newDecoder(1)
	c.register("earlier", earlier)
	c.release(earlier, "crashed")
	c.register("p", bootOn("a"))
	c.register("later", later)
	c.register("d0", unready(d0, engine.ReasonStarting))
	c.register("d0", d0)
	c.register("d1", d1)
	for range 2 {
		c.register("d0", unready(d0, "hangs"))
		c.register("d1", unready(d1, "hangs"))
	}
	time.Sleep(2 * time.Millisecond) // Times are told apart to the millisecond.
	c.release(later, "crashed")
	hung := c.events("kind=unready").Events[1].At
	for range 2 {
		f := decoded[engine.Findings](c.get("findings")).Findings[0]
		same(t, "the finding", f.Code+" "+f.Since.String(), "model_cannot_serve "+hung.String())
		c.Restart()
		c.http.CloseIdleConnections()
	}
	for range 2 {
		c.register("d0", d0)
	}
	same(t, "the events", story(c.events("kind=ready,unready").Events), "d0 ready; d0 unready hangs; d1 unready hangs; d0 ready")
}

func TestAnEngineOfSeveralLeasesTurnsOnlyAsAWhole(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 1)
	first, second := process(boot, 0), process(boot, 1)
	for _, part := range []engine.Registration{first, second, unready(first, "hangs"), unready(second, "too"), first} {
		c.register("p", part)
	}
	const hung = "p started; p completed; p unready hangs"
	same(t, "while one lease is unready", story(c.events("").Events), hung)
	c.register("p", second)
	c.release(second, "stopped")
	c.awaitStory("", hung+"; p ready; p unready lost 1 of its ranks")
	c.register("p", process(boot, 1))
	same(t, "with the rank back", story(c.events("order=newest&limit=1").Events), "p ready; p completed")
}

func TestATurnThatNoWriteOfTheEngineTellsOfIsAnEvent(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	owner, taker := bootOn("a"), bootOn("b")
	owner.Endpoint, taker.Endpoint = "http://a:8000", "http://a:8000"
	c.register("owner", owner)
	c.register("taker", taker)
	const lost = "owner started; owner unready taker has taken its endpoint"
	c.awaitStory("engine=owner", lost)
	c.release(taker, "stopped")
	c.beat(owner)
	c.awaitStory("engine=owner", lost+"; owner ready")
}

func TestARestartOfTheRegistryIsAnOutageInEveryNamespace(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("p", bootOn("a"))
	c.awaitStory("", "p started")
	c.awaitRoster()
	before := time.Now().Truncate(time.Millisecond)
	c.Restart()
	c.http.CloseIdleConnections()
	c.awaitStory("engine=p&host=a", "p started; outage no replica ran")
	c.register("d", newDecoder(1))
	c.awaitStory("order=newest", "d started; outage no replica ran; p started")
	outage := c.in("other").events("").Events[0]
	same(t, "that it has its times", !outage.At.Before(before) && outage.Until.After(outage.At), true)
	same(t, "asked for from its middle", story(c.events("kind=outage&since="+stamp(outage.Until)).Events), "outage no replica ran")
}

// awaitRoster waits until the replica has entered itself, and so can tell of its stop.
func (c caller) awaitRoster() {
	testkit.Eventually(c.t, "the replica is in the roster", func() bool { return strings.Contains(c.Log(), "joined the roster") })
}

func stamp(at time.Time) string { return url.QueryEscape(at.Format(time.RFC3339Nano)) }

func TestACrashLoopPushesOutOnlyItsOwnEventsAndTheGapIsNamed(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxEvents: 20}})
	c.register("steady", bootOn("a"))
	c.do(http.MethodPut, "cordons/z", nil).is(http.StatusOK)
	for range 40 {
		c.register("loop", bootOn("b"))
	}
	testkit.Eventually(t, "the log is cut", func() bool { return len(c.events("kind=started").Events) == 19 })
	same(t, "the oldest", story(c.events("limit=2").Events), "steady started; cordoned")
	for i := range 40 { // As pods do, which get a new name each time.
		c.register(fmt.Sprint("pod-", i), bootOn("c"))
	}
	c.awaitStory("kind=cordoned,started&limit=2", "cordoned; pod-21 started")
	c.Restart()
	c.http.CloseIdleConnections()

	gaps := c.events("engine=loop").Gaps
	same(t, "the loop's gap", gaps[0].Engine+" "+gaps[0].Cause, "loop room")
	same(t, "that it lasts", gaps[0].Until.After(gaps[0].Since), true)
	same(t, "the gap that the other engines share", len(gaps) == 2 && gaps[1].Engine == "", true)
	same(t, "all gaps", len(c.events("").Gaps), 17)
	same(t, "gaps since", len(c.events("since="+stamp(time.Now())).Gaps), 0)
}

func TestEventsAreKeptForAWeekAndWhatIsOlderIsAGap(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{Retention: time.Second}})
	boot := newBoot(1, 1)
	c.register("p", boot)
	c.release(boot, "crashed")
	testkit.Eventually(t, "the engine is forgotten", func() bool { return c.get("engines/p").status == http.StatusNotFound })
	const day = 24 * time.Hour
	page := c.events("since=" + stamp(time.Now().Add(-6*day)))
	same(t, "six days", fmt.Sprint(story(page.Events), page.Gaps), "p started; p ended crashed[]")
	same(t, "eight days", c.events("since=" + stamp(time.Now().Add(-8*day))).Gaps[0].Cause, engine.GapAge)
	same(t, "the namespace", fmt.Sprint(decoded[engine.Namespaces](c.get("/v1/namespaces")).Vacant), "[default]")
}

func TestAnEnginesEventsHaveTheCordonsThatHeldForIt(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	cordon := func(host string) { c.do(http.MethodPut, "cordons/"+host, `{"reason": "`+host+`"}`).is(http.StatusOK) }
	c.register("p", bootOn("first"))
	cordon("first")
	cordon("never")
	cordon("second")
	c.register("p", bootOn("second"))
	c.do(http.MethodDelete, "cordons/first", nil).is(http.StatusNoContent)
	c.do(http.MethodDelete, "cordons/second", nil).is(http.StatusNoContent)
	same(t, "the events", story(c.events("engine=p").Events),
		"p started; cordoned first; cordoned second; p ended superseded; p started; uncordoned")
}
