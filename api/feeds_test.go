package api_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/registry"
)

// feedCaller reports as one feed process.
type feedCaller struct {
	caller
	path string
}

func (c caller) newFeed() feedCaller { return feedCaller{c, "feed-leases/" + uuid.NewString()} }

// servingRouter is the report of a router that has both sides.
func servingRouter(engines ...engine.FeedEngine) engine.FeedReport {
	return engine.FeedReport{
		Kind: "smg", Router: "http://gateway:30000", Host: "node-1", TTLSeconds: engine.MaxTTL, Engines: engines,
		Models: []engine.RouterModel{{Model: "org/model", Prefill: 1, Decode: 1, Engines: []string{"d", "p"}}},
	}
}

func (f feedCaller) try(r any) answer { return f.do(http.MethodPut, f.path, r) }

func (f feedCaller) report(r engine.FeedReport) engine.Feed {
	f.t.Helper()
	return decoded[engine.Feed](f.try(r))
}

func (f feedCaller) renew() answer { return f.do(http.MethodPost, f.path+"/renew", nil) }

func (f feedCaller) release() { f.do(http.MethodDelete, f.path, nil).is(http.StatusNoContent) }

func (c caller) feeds() []engine.Feed { return decoded[engine.Feeds](c.get("feeds")).Feeds }

// routerFindings returns those that come from feeds.
func (c caller) routerFindings() []engine.Finding {
	return slices.DeleteFunc(decoded[engine.Findings](c.get("findings")).Findings, func(f engine.Finding) bool { return f.Router == "" })
}

func (c caller) saysOfRouters() string {
	var lines []string
	for _, f := range c.routerFindings() {
		lines = append(lines, fmt.Sprint(f.Severity, " ", f.Code, ": ", f.Detail))
	}
	return strings.Join(lines, "\n")
}

func (c caller) feedEvents(query string) string {
	var lines []string
	for _, e := range c.events(query).Events {
		if e.Router != "" {
			lines = append(lines, strings.TrimSpace(fmt.Sprint(e.Kind, " ", e.Engines, " ", e.Reason)))
		}
	}
	return strings.Join(lines, "\n")
}

func TestWhatAFeedReportsBecomesFindings(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	for _, name := range []string{"p", "p2", "p3"} {
		c.register(name, newBoot(1, 1))
	}
	c.register("d", newDecoder(1))
	const router = "the router http://gateway:30000 "
	with := func(change func(*engine.FeedReport)) engine.FeedReport {
		r := servingRouter()
		change(&r)
		return r
	}
	held := func(name string, age time.Duration) engine.FeedEngine {
		return engine.FeedEngine{Name: name, Status: engine.FeedHeld, Against: "d", Reason: "kv.dtype differs", Since: time.Now().Add(-age)}
	}
	feed := c.newFeed()
	for name, tc := range map[string]struct {
		report engine.FeedReport
		want   string
	}{
		"both sides": {servingRouter(), ""},
		"no prefill": {
			with(func(r *engine.FeedReport) { r.Models[0].Prefill = 0 }),
			"critical router_cannot_serve: " + router + "has no prefill engine of org/model",
		},
		"no decode": {
			with(func(r *engine.FeedReport) { r.Models[0].Decode = 0 }),
			"critical router_cannot_serve: " + router + "has no decode engine of org/model",
		},
		"a prefill on its way": {with(func(r *engine.FeedReport) { r.Models[0].Prefill, r.Models[0].Adding = 0, 1 }), ""},
		"a prefill added by hand": {with(func(r *engine.FeedReport) {
			r.Models = []engine.RouterModel{{Prefill: 1}, {Model: "org/model", Decode: 1}}
		}), ""},
		"only regular workers": {with(func(r *engine.FeedReport) { r.Models[0] = engine.RouterModel{Model: "org/model", Both: 1} }), ""},
		"a mistyped filter": {
			with(func(r *engine.FeedReport) { r.Models, r.Selector.Model = nil, "org/model2" }),
			"critical router_cannot_serve: " + router + "has no engine of org/model2",
		},
		"out of reach": {
			with(func(r *engine.FeedReport) { r.Error, r.Models = "connection refused", nil }),
			"critical router_unreachable: the feed cannot read the router http://gateway:30000: connection refused",
		},
		"another model": {
			with(func(r *engine.FeedReport) { r.MixesModels, r.Selector.Model = true, "wanted" }),
			"critical wrong_model: " + router + "ignores the model of a request, and has engines of org/model, while its feed is for wanted",
		},
		"two models, mixed": {
			with(func(r *engine.FeedReport) {
				r.MixesModels, r.Models = true, append(r.Models, engine.RouterModel{Model: "other", Prefill: 1, Decode: 1})
			}),
			"critical wrong_model: " + router + "ignores the model of a request, and has engines of org/model, other",
		},
		"two models, apart": {with(func(r *engine.FeedReport) { r.Models = append(r.Models, engine.RouterModel{Model: "other", Both: 1}) }), ""},
		"a regular worker that gets no paired request": {with(func(r *engine.FeedReport) {
			r.MixesModels, r.Models = true, append(r.Models, engine.RouterModel{Model: "other", Both: 1})
		}), ""},
		"no watch": {
			with(func(r *engine.FeedReport) { r.NoWatch = true }),
			"warning feed_without_watch: the feed of " + router + "reports, but has no watch, so the router follows no restart or drain",
		},
		"stuck on an engine that has gone": {
			with(func(r *engine.FeedReport) {
				r.Engines, r.Problems = []engine.FeedEngine{{Name: "gone", Status: engine.FeedStuck, Reason: "it stays"}}, []string{"500"}
			}),
			"warning router_stuck: " + router + "is stuck on gone: it stays (500)",
		},
		"a refused change": {
			with(func(r *engine.FeedReport) { r.Problems = []string{"adding p2: 500"} }),
			"warning router_problem: the feed has trouble with the router http://gateway:30000: adding p2: 500",
		},
		"held in a rollout": {
			servingRouter(held("p2", time.Minute), held("p3", 0)),
			"info engine_held: the feed keeps p2, p3 out of the router http://gateway:30000: it cannot serve beside d: kv.dtype differs",
		},
		"held for long": {
			servingRouter(held("p2", time.Hour)),
			"warning engine_held: the feed keeps p2 out of the router http://gateway:30000: it cannot serve beside d: kv.dtype differs",
		},
		"refused": {
			servingRouter(engine.FeedEngine{Name: "p2", Status: engine.FeedRefused, Reason: "it has no endpoint"}),
			"warning engine_held: the feed keeps p2 out of the router http://gateway:30000: it has no endpoint",
		},
		"mismatched": {
			servingRouter(engine.FeedEngine{Name: "p2", Status: engine.FeedMismatched, Against: "d"}),
			"warning wrong_pairs: " + router + "has p2, although it cannot serve beside d",
		},
		"waiting":         {servingRouter(engine.FeedEngine{Name: "p2", Status: engine.FeedWaiting}), ""},
		"an earlier boot": {servingRouter(engine.FeedEngine{Name: "p2", BootID: uuid.NewString(), Status: engine.FeedFailed}), ""},
	} {
		feed.report(tc.report)
		if got := c.saysOfRouters(); got != tc.want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, tc.want)
		}
	}
}

func TestAFailedEngineIsNamedWithItsLegAndItsProbe(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("p", newBoot(1, 1))
	c.register("d", newDecoder(1))
	for name, against := range map[string]string{"p": "d", "d": "p"} {
		feed := c.newFeed()
		feed.report(servingRouter(engine.FeedEngine{Name: name, Status: engine.FeedFailed, Against: against, Leg: engine.Decode, Reason: "500"}))
		same(t, "the finding", c.saysOfRouters(), "warning probe_failed: the feed keeps "+name+
			" out of the router http://gateway:30000: the decode leg of a real request with "+against+" failed: 500")
		f := c.routerFindings()[0]
		same(t, "its engines and pair", fmt.Sprint(f.Engines, f.Producer, f.Consumer), "["+name+"]pd")
		same(t, "its advice has the command", strings.Contains(f.Advice, "`kvregistry probe p d -n default`"), true)
		feed.release()
	}
}

func TestAnEmptyRouterIsNoFindingOnceItsFleetIsStopped(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot, empty := newBoot(1, 1), servingRouter()
	empty.Models = nil
	c.register("p", boot)
	c.newFeed().report(empty)
	same(t, "with a ready engine", c.saysOfRouters(), "critical router_cannot_serve: the router http://gateway:30000 has no engine")
	c.release(boot, "stopped")
	same(t, "without", c.saysOfRouters(), "")
}

func TestAKilledFeedIsAFindingUntilItIsReplacedOrForgotten(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	mortal := func(router, host string, role engine.Role) engine.FeedReport {
		return engine.FeedReport{Kind: "smg", Router: router, Host: host, Selector: engine.FeedSelector{Role: role}, TTLSeconds: engine.MinTTL}
	}
	lasting := func(r engine.FeedReport) engine.FeedReport {
		r.TTLSeconds = engine.MaxTTL
		return r
	}
	lost := func() string {
		var names []string
		for _, f := range c.routerFindings() {
			names = append(names, fmt.Sprint(f.Severity, " ", f.Code, " ", f.Router))
		}
		slices.Sort(names)
		return strings.Join(names, ", ")
	}
	stopped, frozen := c.newFeed(), c.newFeed()
	stopped.report(mortal("http://stopped", "a", ""))
	stopped.release()
	c.newFeed().report(lasting(mortal("http://twice-fed", "b", "")))
	c.newFeed().report(mortal("http://twice-fed", "a", ""))
	c.newFeed().report(lasting(mortal("http://by-role", "a", engine.Decode)))
	c.newFeed().report(mortal("http://by-role", "a", engine.Prefill))
	c.newFeed().report(mortal("http://127.0.0.1:30000", "pod-1", ""))
	frozen.report(mortal("http://frozen", "a", ""))
	gone := c.newFeed().report(mortal("http://gone", "a", ""))
	testkit.Eventually(t, "four feeds are lost, and one that has a twin is forgotten", func() bool {
		return len(c.feeds()) == 6 && lost() == "warning feed_lost http://127.0.0.1:30000 on pod-1, warning feed_lost http://by-role, "+
			"warning feed_lost http://frozen, warning feed_lost http://gone"
	})
	same(t, "the events", c.feedEvents(""), strings.TrimSpace(strings.Repeat("feed_lost []\n", 4)))
	testkit.Eventually(t, "a namespace with no engine has the metric", func() bool {
		return strings.Contains(string(c.get("/v1/metrics").body), `code="feed_lost",model="",namespace="default",severity="warning"} 4`)
	})

	frozen.renew().refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	same(t, "a feed that reports again", frozen.report(lasting(mortal("http://frozen", "a", ""))).State, engine.FeedLive)
	successor := c.newFeed()
	successor.report(lasting(mortal("http://by-role", "elsewhere", engine.Prefill)))
	successor.release()
	c.newFeed().report(lasting(mortal("http://127.0.0.1:30000", "pod-2", "")))
	c.do(http.MethodDelete, "feeds/"+gone.ID, nil).is(http.StatusNoContent)
	same(t, "what is left", lost(), "info feed_lost http://127.0.0.1:30000 on pod-1")
}

func TestAnUnsettledRegistryTakesNoFeedForLost(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{Settle: time.Hour}})
	r := servingRouter()
	r.TTLSeconds = engine.MinTTL
	c.newFeed().report(r)
	testkit.Eventually(t, "the lease lapses", func() bool { return c.feeds()[0].State == engine.FeedUnconfirmed })
	time.Sleep(4 * time.Second) // A settled one needs three rounds of a second.
	same(t, "the state", c.feeds()[0].State, engine.FeedUnconfirmed)
	same(t, "the findings", c.saysOfRouters(), "")
}

func TestAReportIsWrittenOnlyWhenItChangesAndIsNotExported(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	testkit.Eventually(t, "the replica is in the roster", func() bool { return strings.Contains(c.Log(), "joined the roster") })
	feed := c.newFeed()
	first, before := feed.report(servingRouter()), c.status().Etcd.Revision
	for range 20 {
		feed.renew().is(http.StatusNoContent)
		same(t, "the time of the last change", feed.report(servingRouter()).ChangedAt, first.ChangedAt)
	}
	if writes := c.status().Etcd.Revision - before; writes > 2 { // The roster has its own, now and then.
		t.Errorf("an unchanged feed made %d writes", writes)
	}
	same(t, "the export has the router", strings.Contains(string(c.get("/v1/export").is(http.StatusOK).body), "gateway"), false)
	c.Restart()
	c.http.CloseIdleConnections()
	feed.renew().is(http.StatusNoContent)
	same(t, "the feed after a restart", fmt.Sprint(c.feeds()), fmt.Sprint([]engine.Feed{first}))
	feed.release()
	feed.release()
	same(t, "the view's bytes afterwards", c.metric("kvregistry_view_bytes"), "0")
}

func TestARouterTokenWritesOnlyItsOwnReport(t *testing.T) {
	g := newGuarded(t)
	boot, theirs := newBoot(1, 1), g.admin.newFeed()
	g.worker.register("p", boot)
	stored := theirs.report(servingRouter())
	same(t, "who reported", g.router.newFeed().report(servingRouter()).By, "gateway")
	same(t, "the list has a lease", strings.Contains(string(g.router.get("feeds").body), strings.TrimPrefix(theirs.path, "feed-leases/")), false)
	g.router.do(http.MethodPut, "feed-leases/"+stored.ID, servingRouter()).refused(http.StatusBadRequest, engine.CodeInvalid, "lease")
	g.router.do(http.MethodDelete, "feeds/"+stored.ID, nil).refused(http.StatusForbidden, engine.CodeForbidden)
	g.tenant.newFeed().try(servingRouter()).refused(http.StatusForbidden, engine.CodeForbidden)
	same(t, "the other's feed", fmt.Sprint(g.router.feeds()[0]), fmt.Sprint(stored))

	// An engine's lease is another, even with the same secret.
	twin := feedCaller{g.router, "feed-leases/" + boot.Lease}
	twin.renew().refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	twin.release()
	g.worker.renew(boot).is(http.StatusOK)
}

func TestAReportKeepsNoSecretOfAURL(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	const url = "https://user:hunter2@Gateway:30000/pd/?key=hunter2#hunter2"
	c.register("p", newBoot(1, 1))
	r := servingRouter(engine.FeedEngine{Name: "p", Status: engine.FeedRefused, Against: url, Reason: "GET " + url + " failed"})
	r.Router, r.Error, r.Problems = url, `Get "`+url+`": EOF`, []string{url}
	same(t, "the router", c.newFeed().report(r).Name, "https://gateway:30000/pd")
	var said []byte
	for _, malformed := range []string{"http://user:1/hunter2@gateway", "http://user:hunter2?@gateway"} {
		r.Router = malformed
		refusal := c.newFeed().try(r)
		refusal.refused(http.StatusBadRequest, engine.CodeInvalid, "router is a malformed URL")
		said = append(said, refusal.body...)
	}
	said = slices.Concat(said, c.get("feeds").body, c.get("findings").body, c.get("events").body, []byte(c.Log()))
	same(t, "a reply or the log has the secret", strings.Contains(string(said), "hunter2"), false)
}

func TestReportsAreBoundedInSizeAndNumber(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxNamespaces: 2}})
	for mention, change := range map[string]func(*engine.FeedReport){
		"router is":              func(r *engine.FeedReport) { r.Router = " " },
		"kind is":                func(r *engine.FeedReport) { r.Kind = "" },
		"ttl_seconds is 1":       func(r *engine.FeedReport) { r.TTLSeconds = 1 },
		"engines has 65 entries": func(r *engine.FeedReport) { r.Engines = make([]engine.FeedEngine, 65) },
		"in engines[0], status":  func(r *engine.FeedReport) { r.Engines = []engine.FeedEngine{{Name: "p", Status: "sad"}} },
		"513 bytes":              func(r *engine.FeedReport) { r.Error = strings.Repeat("x", 513) },
		"a count of workers":     func(r *engine.FeedReport) { r.Models[0].Decode = -1 },
		"names 257 engines": func(r *engine.FeedReport) {
			r.Models = append(r.Models, engine.RouterModel{Engines: slices.Repeat([]string{"e"}, 255)})
		},
	} {
		r := servingRouter()
		change(&r)
		c.newFeed().try(r).refused(http.StatusBadRequest, engine.CodeInvalid, mention)
	}
	c.newFeed().try(strings.Repeat(" ", engine.MaxFeedReportBytes+1)).refused(http.StatusRequestEntityTooLarge, engine.CodeTooLarge)

	numbered := func(n int) engine.FeedReport {
		r := servingRouter()
		r.Router = fmt.Sprint("http://gateway-", n)
		return r
	}
	var last feedCaller
	for n := range registry.MaxFeeds {
		last = c.newFeed()
		last.report(numbered(n))
	}
	c.newFeed().try(numbered(-1)).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "256 feeds")
	last.report(numbered(-2))
	last.release()
	mortal := numbered(-3)
	mortal.TTLSeconds = engine.MinTTL
	c.newFeed().report(mortal)
	testkit.Eventually(t, "a lost feed makes room", func() bool { return c.newFeed().try(numbered(-1)).status == http.StatusOK })
	same(t, "the feeds", len(c.feeds()), registry.MaxFeeds)

	c.in("second").newFeed().report(servingRouter())
	c.in("third").newFeed().try(servingRouter()).refused(http.StatusTooManyRequests, engine.CodeRateLimited, "--max-namespaces")
}

func TestHoldsAndSwitchesAreEvents(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	leaving := newBoot(1, 1)
	c.register("leaving", leaving)
	for _, name := range []string{"old", "new"} {
		c.register(name, newBoot(1, 1))
	}
	held := func(name, reason string) engine.FeedEngine {
		return engine.FeedEngine{Name: name, Status: engine.FeedHeld, Reason: reason}
	}
	c.newFeed().report(servingRouter(held("leaving", "a dtype"), held("new", "a revision")))
	restarted := c.newFeed()
	restarted.report(servingRouter(held("leaving", "a revision"), held("new", "other words")))
	c.release(leaving, "stopped")
	switched := servingRouter(held("old", "a revision"))
	switched.Switch = &engine.PoolSwitch{Number: 1, Old: []string{"old"}, New: []string{"new"}}
	restarted.report(switched)
	switched.Models[0].Prefill++
	restarted.report(switched)
	same(t, "the events", c.feedEvents(""),
		"held [leaving new] leaving: a dtype; new: a revision\nswitched [new old] from old to new\nheld [old] a revision\nreleased [new]")
	same(t, "one engine's", c.feedEvents("engine=old"), "switched [new old] from old to new\nheld [old] a revision")
}

func TestAFeedThatFlapsPushesOutOnlyItsOwnEvents(t *testing.T) {
	c := newCaller(t, registrytest.Options{Registry: registry.Options{MaxEvents: 20}})
	c.register("p", newBoot(1, 1))
	c.do(http.MethodPut, "cordons/elsewhere", nil).is(http.StatusOK)
	feed := c.newFeed()
	for range 30 {
		feed.report(servingRouter(engine.FeedEngine{Name: "p", Status: engine.FeedRefused}))
		feed.report(servingRouter())
	}
	testkit.Eventually(t, "the events are cut", func() bool { return len(c.events("").Events) <= 20 })
	page := c.events("")
	same(t, "the oldest", fmt.Sprint(page.Events[0].Kind, " ", page.Events[1].Kind, " ", len(page.Gaps)), "started cordoned 1")
}
