//go:build interop

package interop

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

// eachDefaultRouter runs the test with each router, with its default retries and circuit breakers, and no feed yet.
func eachDefaultRouter(t *testing.T, cases []routerCase, test func(*testing.T, *realRouter)) {
	t.Parallel()
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { test(t, newSite(t, c).router(c)) })
	}
}

// undisturbed keeps a load on the router during the action, and for longer than a feed with --switch-after 1s needs to switch.
func (r *realRouter) undisturbed(serving string, action func(), feeds ...*enginetest.Process) {
	r.t.Helper()
	l := underLoad(r.url, func(*load) {
		action()
		time.Sleep(4 * time.Second)
	})
	r.await(serving)
	expectNoRemoval(r.t, feeds...)
	if l.failed.Load() > 0 || r.wrong() > 0 {
		r.t.Errorf("%d requests reached a wrong engine, and %d of %d failed: %v",
			r.wrong(), l.failed.Load(), l.sent.Load(), l.example.Load())
	}
}

func (r *realRouter) serving(names string) *enginetest.Process {
	r.start(names)
	feed := r.feed("--switch-after", "1s")
	r.await(names)
	return feed
}

func TestARouterKeepsItsModelWhenALargerOneStarts(t *testing.T) {
	eachDefaultRouter(t, []routerCase{sglangRouter()}, func(t *testing.T, r *realRouter) {
		const chat = "pA1 pA2 dA1 dA2"
		feed := r.serving(chat)
		r.undisturbed(chat, func() {
			r.options.Model = "small"
			r.start("pA3 pA4 pA5 dA3 dA4")
			feed.Await("dA4.*would mix the models.*held back")
		}, feed)
		for name := range strings.FieldsSeq(chat) {
			r.stop(name, r)
		}
		if complete(r.url) == nil || len(r.routed()) > 0 {
			t.Errorf("without its own engines, the router has %v", r.routed())
		}
	})
}

func TestALargerPoolThatNobodyReachesTakesNothingAway(t *testing.T) {
	eachDefaultRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		const serving = "pA1 pA2 dA1 dA2"
		feed := r.serving(serving)
		r.undisturbed(serving, func() {
			for i, role := range []engine.Role{engine.Prefill, engine.Prefill, engine.Prefill, engine.Decode, engine.Decode} {
				o := enginetest.NewOptions(t, role, r.connector)
				o.Revision = "B"
				r.register(fmt.Sprint("closed", i), specOf(o))
			}
			feed.Await("closed4.*held back")
		}, feed)
	})
}

func TestACanaryPairTakesNothingFromAFleetWithRevisionsOnOneSide(t *testing.T) {
	eachDefaultRouter(t, []routerCase{sglangRouter()}, func(_ *testing.T, r *realRouter) {
		var fleet string
		for i := range 8 {
			fleet += fmt.Sprintf(" pA%d dA%d", i, i)
		}
		r.start(fleet)
		for name, e := range r.running {
			if spec := specOf(e.Options); spec.Role == engine.Decode {
				spec.Model.Revision = ""
				r.register(name, spec)
			}
		}
		feed := r.feed("--switch-after", "1s")
		r.await(fleet)
		r.undisturbed(fleet, func() {
			r.start("pB1 dB1")
			feed.Await("dB1.*held back")
		}, feed)
	})
}

func TestAPoolWhosePrefillFlapsTakesNothingAway(t *testing.T) {
	eachDefaultRouter(t, []routerCase{sglangRouter()}, func(t *testing.T, r *realRouter) {
		r.start("pA1 dA1")
		feed := r.feed()
		r.await("pA1 dA1")
		r.undisturbed("pA1 dA1", func() {
			r.start("dB1 dB2 dB3 dB4 pB1")
			for range 6 {
				time.Sleep(time.Second)
				testkit.Check(t, r.fleet.Evict(t.Context(), "pB1", ""))
				r.register("pB1", specOf(r.running["pB1"].Options))
			}
		}, feed)
	})
}

func TestTheOnlyPrefillReturnsWhileTheRegistryIsAway(t *testing.T) {
	eachDefaultRouter(t, allRouters(), func(_ *testing.T, r *realRouter) {
		r.serving("pA1 dA1")
		r.registry.Stop()
		// A worker that has never answered the feed may only be hidden from it.
		time.Sleep(2 * time.Second)
		r.running["pA1"].Unhealthy.Store(true)
		r.await("dA1")
		r.running["pA1"].Unhealthy.Store(false)
		r.await("pA1 dA1")
		r.serves()
	})
}

// The requests that fail on the dead decoder count against its prefill too. An open circuit breaker lasts 60 s.
func TestServingResumesWithTheSuccessorOfTheOnlyDecoder(t *testing.T) {
	eachDefaultRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		r.serving("pA1 dA1")
		r.serves()
		r.running["dA1"].Stop()
		for range 20 {
			_ = complete(r.url)
		}
		testkit.Check(t, r.fleet.Release(t.Context(), r.leases["dA1"], engine.ReasonCrashed))
		r.await("pA1")
		started := time.Now()
		r.start("dA1")
		r.until("a request succeeds", func() bool { return complete(r.url) == nil })
		t.Logf("serving was back %v after the successor was ready", time.Since(started).Round(10*time.Millisecond))
		r.serves()
	})
}

func TestEnginesWhoseLegsARouterDoesNotSendAreLeftOut(t *testing.T) {
	lacking := map[string][]engine.Connector{
		"vllm-router":   {engine.FlagCX, engine.Mooncake, engine.MooncakePull, engine.AscendLayerwise, engine.SGLang},
		"sglang-router": {engine.NIXL, engine.Mooncake},
		"smg":           {engine.FlagCX},
	}
	eachDefaultRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		feed := r.feed()
		for i, connector := range lacking[r.kind] {
			for _, name := range []string{fmt.Sprint("pA", i), fmt.Sprint("dA", i)} {
				o := enginetest.NewOptions(t, map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode}[name[0]], connector)
				r.register(name, specOf(enginetest.Start(t, o).Options))
				feed.Await(name + " at .* is left out: .* does not send the legs of the connector " + string(connector))
			}
		}
		r.start("pA8 dA8")
		r.await("pA8 dA8")
		r.serves()
	})
}

// The feed is stopped when it has asked for the new pair, and has not yet removed the old one.
func TestAFeedThatDiesInAHandOverLeavesNoWrongPair(t *testing.T) {
	eachDefaultRouter(t, []routerCase{sglangRouter()}, func(t *testing.T, r *realRouter) {
		r.options.HealthTime = 2 * time.Second
		feed := r.serving("pA1 dA1")
		r.start("pB1 pB2 dB1")
		placeholders := func() int {
			_, list := testkit.Send(t.Context(), http.MethodGet, r.url+"/workers", nil)
			return strings.Count(list, `"worker_type":"regular"`)
		}
		r.until("the router has the placeholders", func() bool { return placeholders() == 2 })
		time.Sleep(500 * time.Millisecond)
		feed.Kill()
		r.undisturbed("pA1 dA1", func() {})
		r.feed("--switch-after", "1s")
		r.await("pB1 pB2 dB1")
		r.serves()
		if placeholders() > 0 {
			t.Errorf("the router has %v, and %d placeholders", r.routed(), placeholders())
		}
	})
}
