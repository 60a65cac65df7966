package api_test

import (
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/registry"
)

func (c caller) events(query string) engine.FleetEvents {
	c.t.Helper()
	return decoded[engine.FleetEvents](c.get("events?" + query))
}

func story(events []engine.FleetEvent) string {
	var lines []string
	for _, e := range events {
		lines = append(lines, strings.Join(strings.Fields(fmt.Sprint(e.Engine, " ", e.Kind, " ", e.Reason)), " "))
	}
	return strings.Join(lines, "; ")
}

func TestEventsTellEveryStartEndAndActOnceAndSurviveARestart(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	wide := newBoot(2, 1)
	for range 2 {
		c.register("p", wide)
	}
	wide = newBoot(2, 1)
	first, second := process(wide, 0), process(wide, 1)
	for _, part := range []engine.Registration{first, second, second} {
		c.register("p", part)
	}
	for _, act := range [][3]string{
		{http.MethodPut, "engines/p/drain", `{"reason": "repair"}`}, {http.MethodDelete, "engines/p/drain", ""},
		{http.MethodPut, "cordons/node-1.example", `{"reason": "driver"}`}, {http.MethodDelete, "cordons/node-1.example", ""},
	} {
		for range 2 {
			c.do(act[0], act[1], act[2])
		}
	}
	c.release(first, "crashed&exit_code=137")
	c.register("d", newDecoder(1))
	for range 2 {
		c.do(http.MethodDelete, "engines/d?reason=hung", nil).is(http.StatusNoContent)
	}
	c.in("other").register("theirs", newBoot(1, 1))

	const want = "p started; p ended superseded; p started; p completed; p drained repair; p undrained; cordoned driver; uncordoned; " +
		"p ended crashed; d started; d evicted hung"
	all := c.events("").Events
	same(t, "the events", story(all), want)
	same(t, "the exit code", *all[8].ExitCode, 137)

	same(t, "one engine", story(c.events("engine=d").Events), "d started; d evicted hung")
	same(t, "a host and kinds", story(c.events("host=NODE-1.example&kind=completed,cordoned&kind=evicted").Events),
		"p completed; cordoned driver")
	cut := url.QueryEscape(all[9].At.In(time.FixedZone("", 5*3600)).Format(time.RFC3339Nano))
	same(t, "before and after a time", story(slices.Concat(c.events("until="+cut).Events, c.events("since="+cut).Events)), want)
	for _, order := range []string{"oldest", "newest"} {
		var paged []engine.FleetEvent
		for page := (engine.FleetEvents{More: true}); page.More; paged = append(paged, page.Events...) {
			page = c.events("limit=2&order=" + order + "&cursor=" + page.Cursor)
		}
		if order == "newest" {
			slices.Reverse(paged)
		}
		same(t, "pages, "+order+" first", story(paged), want)
	}
	for _, bad := range []string{"since=03:00", "kind=died", "limit=0", "cursor=12", "cursor=1-2x", "engine=", "host=", "order=up"} {
		name, _, _ := strings.Cut(bad, "=")
		c.get("events?"+bad).refused(http.StatusBadRequest, engine.CodeInvalid, name)
	}
	c.Restart()
	c.http.CloseIdleConnections()
	same(t, "that they are the same after a restart", reflect.DeepEqual(c.events("").Events[:len(all)], all), true)
}

func TestReplicasAgreeOnAnExpiryAReturnAndALateEviction(t *testing.T) {
	cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true})
	testkit.Check(t, err)
	t.Cleanup(cluster.Close)
	opts := registrytest.Options{EtcdEndpoints: []string{cluster.Members[0].Addr}}
	a := newCaller(t, opts)
	b := a
	b.Server = registrytest.Start(t, opts)
	boot := newBoot(1, 1)
	boot.TTLSeconds = 2
	for n := range 2 {
		testkit.Eventually(t, "the boot is registered", func() bool { return a.put("p", boot).status == http.StatusOK })
		testkit.Eventually(t, "its expiry is recorded", func() bool { return len(b.events("kind=ended").Events) > n })
	}
	expired := b.events("order=newest&limit=1").Events[0].At
	cursor := a.events("").Cursor
	b.do(http.MethodDelete, "engines/p", nil).is(http.StatusNoContent)
	same(t, "the events", story(a.events("").Events), "p started; p ended expired; p returned; p ended expired; p evicted")
	same(t, "the other replica", string(b.get("events").body), string(a.get("events").body))
	same(t, "a cursor from the other replica", story(b.events("cursor="+cursor).Events), "p evicted")

	last := decoded[engine.History](a.get("engines/p/history")).Boots[0]
	same(t, "when it died", last.EndedAt, expired)
	same(t, "that it was evicted later", last.Reason == engine.ReasonEvicted && last.EvictedAt.After(expired), true)
	a.put("p", boot).refused(http.StatusGone, engine.CodeDown)
}

func TestEventsAreBoundedByCountAndAge(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxEvents: 3, EventRetention: 5 * time.Second}})
	c.register("e0", newBoot(1, 1))
	cursor := c.events("").Cursor
	for i := range 300 {
		c.register(fmt.Sprint("e", i+1), newBoot(1, 1))
	}
	const newest = "e298 started; e299 started; e300 started"
	testkit.Eventually(t, "three are left", func() bool { return story(c.events("").Events) == newest })
	same(t, "after a cursor whose event is gone", story(c.events("cursor="+cursor).Events), newest)
	testkit.Eventually(t, "none is left", func() bool { return len(c.events("").Events) == 0 })
}
