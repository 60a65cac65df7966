//go:build interop

package interop

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

// eachRouter runs the test with each router, whose retries are off, and no feed yet.
func eachRouter(t *testing.T, cases []routerCase, test func(*testing.T, *realRouter)) {
	t.Parallel()
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { test(t, newSite(t, c).router(c, noRetries()...)) })
	}
}

func allRouters() []routerCase { return []routerCase{sglangRouter(), smg(), vllmRouter()} }

func expectNoRemoval(t *testing.T, feeds ...*enginetest.Process) {
	t.Helper()
	for _, feed := range feeds {
		if strings.Contains(feed.Output(), "removing a worker") || strings.Contains(feed.Output(), "switching pools") {
			t.Errorf("a feed removed a worker:\n%s", feed.Output())
		}
	}
}

func TestAPrefillOfAnotherRevisionIsHeld(t *testing.T) {
	eachRouter(t, allRouters(), func(_ *testing.T, r *realRouter) {
		r.start("pA1 dA1")
		feed := r.feed()
		r.await("pA1 dA1")
		r.start("pB1")
		feed.Await(`pB1.*model.revision is.*held back`)
		r.serves()
		r.await("pA1 dA1")
	})
}

func TestNoRequestReachesAnotherModel(t *testing.T) {
	eachRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		r.start("pA1 dA1")
		feed := r.feed()
		r.await("pA1 dA1")
		r.options.Model = "other"
		r.start("pA2 dA2")
		if r.kind != "sglang-router" {
			r.await("pA1 dA1 pA2 dA2")
			r.serves()
			return
		}
		feed.Await(`dA2.*would mix the models.*held back`)
		r.serves()

		feed.Terminate()
		r.feed("--pairing", "warn")
		r.await("pA1 dA1 pA2 dA2")
		for range 40 {
			_ = complete(r.url) // The stand-ins count.
		}
		if r.wrong() == 0 {
			t.Error("this router keeps models apart, so the feed holds engines back for nothing")
		}
	})
}

func TestAdditionsOfDeadEnginesHoldUpNoRemoval(t *testing.T) {
	eachRouter(t, []routerCase{sglangRouter()}, func(t *testing.T, r *realRouter) {
		r.start("pA1 pA2 dA1")
		feed := r.feed("--switch-after", "0s")
		r.await("pA1 pA2 dA1")
		for i := range 10 {
			o := enginetest.NewOptions(t, engine.Prefill, r.connector)
			o.Revision = "A"
			r.register(fmt.Sprint("closed", i), specOf(o))
		}
		feed.Await("the router is stuck on other engines")
		for i := range 10 {
			testkit.Check(t, r.fleet.Evict(t.Context(), fmt.Sprint("closed", i), ""))
		}
		r.stop("pA2", r)
		// Nor do they hold up an addition, or a switch of pools.
		r.start("pB1 pB2 dB1")
		r.await("pB1 pB2 dB1")
		r.serves()
	})
}

func TestVLLMRouterPairsEnginesThatHaveAnAPIKey(t *testing.T) {
	t.Parallel()
	const key = "open-sesame"
	c := vllmRouter()
	s := newSite(t, c)
	s.options.APIKey = key
	r := s.routerWith([]string{"OPENAI_API_KEY=" + key}, c)
	r.start("pA1 dA1")
	// Requests name the model as the engine serves it, which the registry need not.
	for name, e := range r.running {
		spec := specOf(e.Options)
		spec.Model.Name = "a-short-name"
		r.register(name, spec)
	}
	feed := r.feed()
	feed.Await("give --worker-api-key")
	if complete(r.url) == nil {
		t.Error("the router pairs them without knowing their model")
	}
	feed.Terminate()
	r.feed("--worker-api-key", key)
	r.until("a request succeeds", func() bool { return complete(r.url) == nil })
	r.serves()
}

func TestAServerOfManyDPEnginesIsOneWorker(t *testing.T) {
	eachRouter(t, []routerCase{smg()}, func(t *testing.T, r *realRouter) {
		r.options.Connector = engine.NIXL
		r.start("pA1 dA1")
		testkit.Check(t, r.fleet.Evict(t.Context(), "dA1", ""))
		registerRank := func(rank int) {
			spec := specOf(r.running["dA1"].Options)
			spec.Parallel.DPOffset = rank
			r.register(fmt.Sprint("decode-deepseek-0-dp", rank), spec)
		}
		for rank := range 64 {
			registerRank(rank)
		}
		feed := r.feed()
		r.await("pA1 dA1")
		r.serves()

		feed.Terminate()
		feed = r.feed()
		r.start("pA2")
		r.await("pA1 pA2 dA1")
		expectNoRemoval(t, feed)
		registerRank(63)
		feed.Await("removing a worker")
	})
}

func TestTheRoleBothInAPDRouterIsExplained(t *testing.T) {
	eachRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		r.start("rA1")
		feed := r.feed()
		r.await("rA1")
		if r.kind != "vllm-router" {
			feed.Await("has the role both.*a router with --pd-disaggregation uses none")
		} else if status, reply := sendCompletion(r.url); status != http.StatusOK {
			t.Errorf("the regular worker does not serve: %d %s", status, reply)
		}
		r.start("pA1 dA1")
		feed.Await("has the role both.*will not pair it")
		r.await("rA1 pA1 dA1")
		r.serves()
	})
}

func TestFeedsOfTwoRolesShareARouter(t *testing.T) {
	eachRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		r.start("pA1 dA1")
		r.addUnpooled("pA1")
		r.addUnpooled("dA1")
		r.await("pA1 dA1")
		prefill, decode := r.feed("--role", "prefill", "--switch-after", "0s"), r.feed("--role", "decode", "--switch-after", "1h")
		r.start("pA2 dA2")
		r.await("pA1 dA1 pA2 dA2")
		r.start("pB1 dB1 pB2 dB2")
		prefill.Await("pB2.*held back")
		decode.Await("dB2.*held back")
		r.serves()
		expectNoRemoval(t, prefill, decode)

		underLoad(r.url, func(*load) {
			r.stop("pA1", r)
			r.await("pB1 dB1 pB2 dB2")
		})
		r.serves()
	})
}

func TestSMGsWorkersAreLabelledInPlace(t *testing.T) {
	eachRouter(t, []routerCase{smg(), smg("--dp-aware")}, func(t *testing.T, r *realRouter) {
		r.start("pA1 dA1 pB1 dB1")
		r.addUnpooled("pA1")
		r.addUnpooled("dA1")
		r.await("pA1 dA1")
		var feed *enginetest.Process
		l := underLoad(r.url, func(l *load) {
			feed = r.feed("--pairing", "label")
			r.await("pA1 dA1 pB1 dB1")
			// A pool of one side gets no requests, and fails none.
			r.start("pC1 dD1")
			r.await("pA1 dA1 pB1 dB1 pC1 dD1")
			l.more(40)
		})
		r.serves()
		expectNoRemoval(t, feed)
		for name, e := range r.running {
			if served := enginetest.Served(e.URL()); (served == 0) != (name == "pC1" || name == "dD1") {
				t.Errorf("%s has had %d requests", name, served)
			}
		}
		if l.failed.Load() > 0 {
			t.Errorf("a request failed with %v", l.example.Load())
		}
	})
}

func TestSMGIsRefilledWithAPoolThatIsKeptOnProbes(t *testing.T) {
	eachRouter(t, []routerCase{smg()}, func(_ *testing.T, r *realRouter) {
		feed := r.feed("--pairing", "label")
		r.start("pA1 dA1")
		r.await("pA1 dA1")
		r.ttl = 5
		r.start("pB1 dB1")
		for _, name := range []string{"pB1", "dB1"} {
			feed.Await("the leases behind " + r.running[name].URL() + " have lapsed")
		}
		r.restart()
		r.await("pA1 dA1 pB1 dB1")
		r.serves()
	})
}

func TestRoutersThatIgnoreLabelsGetOnePool(t *testing.T) {
	eachRouter(t, []routerCase{sglangRouter(), vllmRouter()}, func(_ *testing.T, r *realRouter) {
		r.start("pA1 pA2 dA1 pB1 dB1")
		r.kind = strings.Replace(r.kind, "sglang-router", "smg", 1)
		r.feed("--pairing", "label").Await("the router ignores pool labels")
		r.await("pA1 pA2 dA1")
		r.serves()
	})
}

func TestOddEnginesDoNotStopTheFeed(t *testing.T) {
	eachRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		r.start("pA1 dA1")
		// It takes connections, and never answers.
		hanging, err := net.Listen("tcp", testkit.FreeAddress(t))
		testkit.Check(t, err)
		defer hanging.Close()
		good := specOf(r.running["pA1"].Options)
		for i, endpoint := range []string{
			"http://" + hanging.Addr().String(), good.Endpoint + "/a@0", good.Endpoint + "/b?c#d", "ftp://" + testkit.FreeAddress(t),
		} {
			odd := good
			odd.Endpoint = endpoint
			r.register(fmt.Sprint("odd", i), odd)
		}
		feed := r.feed()
		feed.Await(`odd3 at ftp.* is left out`)

		r.start("dA2")
		labelled := specOf(r.running["dA2"].Options)
		labelled.Labels = map[string]string{"kvregistry_owner": "other", "pairing_protocol": "x", "model_id": "y"}
		labelled.Labels["\"}{"] = strings.Repeat("\\", 1024)
		r.register("dA2", labelled)
		r.until("the router has dA2", func() bool { return slices.Contains(r.routed(), "dA2") })
		r.stop("dA2", r)
		testkit.Check(t, r.fleet.Evict(t.Context(), "odd0", ""))
		r.await("pA1 dA1")
		r.serves()
	})
}
