//go:build stress

package stress

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
)

func TestEveryRouteStaysWithinTheMemoryLimit(t *testing.T) {
	// Even the replies that stream, and so hold least, fill the share with this many clients.
	const limit, clients = 192 * mib, 700
	// GOMEMLIMIT bounds the garbage, which Go would otherwise let grow as large as the live heap.
	const goLimit = limit + 128*mib
	s := serveUnder(t, fmt.Sprintf(`GOMEMLIMIT=%d exec "$@"`, goLimit), "--max-in-flight-bytes", fmt.Sprint(limit))
	s.put(noisy+"/engines/wide-p", noise.Boot{Spec: noise.WideProducer})
	s.put(noisy+"/engines/wide-d", noise.Boot{Spec: noise.WideConsumer})
	if plan := s.succeed(http.MethodGet, noisy+"/plan?producer=wide-p&consumer=wide-d", nil); len(plan) < 5*mib {
		t.Fatalf("the plan is too small for this test: %.300s", plan)
	}
	each(5000, 32, func(i int) {
		s.put(fmt.Sprint(noisy, "/engines/e-", i), noise.Boot{Spec: fmt.Sprintf(
			`"role":%q,"model":{"name":"m"},"endpoint":"http://node-%d.example:8000","labels":{"owner":%q}`, []string{"prefill", "decode"}[i%2], i, strings.Repeat("x", 500))})
	})
	idle := s.memory("VmHWM")
	defer s.neighbour()()
	for operation, path := range map[string]string{
		"plan": noisy + "/plan?producer=wide-p&consumer=wide-d", "targets": noisy + "/targets", "pools": noisy + "/pools", "list": noisy + "/engines",
		"watch": noisy + "/watch", "ranks": noisy + "/engines/wide-d/ranks", "export": "/v1/export",
	} {
		ended := func() (n int) {
			for _, code := range []string{"ok", "rate_limited", "unavailable"} {
				n += s.metric(fmt.Sprintf(`requests_total{code=%q,operation=%q}`, code, operation))
			}
			return n
		}
		before := ended()
		hangUp := s.askAndLeave(clients, path)
		held := -1
		testkit.Eventually(t, operation+" has taken what it can", func() bool {
			s.send(s.ctx, http.MethodGet, noisy+"/pools", nil) // It waits its turn behind the large replies.
			was := held
			held = s.metric("in_flight_bytes")
			return held <= was || ended() > before
		})
		hangUp()
		testkit.Eventually(t, "every "+operation+" has ended", func() bool { return ended() >= before+clients })
		t.Logf("%s held %d MiB", operation, held/mib)
	}
	atMost(t, "the growth of the peak RSS", s.memory("VmHWM")-idle, goLimit)
	if s.metric(`limit_refusals_total{limit="max-in-flight-bytes"}`) == 0 {
		t.Error("the limit was never reached")
	}
}

func TestSlowReadersOfOneWorkerCountOnce(t *testing.T) {
	s := serve(t)
	s.put(noisy+"/engines/large", noise.Boot{Payload: payload(5 * mib)})
	s.succeed(http.MethodGet, noisy+"/engines/large/workers", nil)
	hits := s.metric("cache_hits_total")
	s.askAndLeave(170, noisy+"/engines/large/workers")
	testkit.Eventually(t, "all are being answered", func() bool { return s.metric("cache_hits_total") == hits+170 && s.metric("in_flight_bytes") > 0 })
	atMost(t, "the memory in flight", s.metric("in_flight_bytes"), 8*mib)
	s.neighbour()()
	s.succeed(http.MethodGet, noisy+"/engines/large/workers", nil)
}

func TestTheViewsMemoryFollowsWhatWasSent(t *testing.T) {
	const engines = 1500
	s := serve(t, "--pprof", "127.0.0.1:0")
	register := func(spec string) (heap int) {
		before := s.liveHeap()
		each(engines, 32, func(i int) { s.put(fmt.Sprint(noisy, "/engines/", len(spec), "-", i), noise.Boot{Spec: spec}) })
		return s.liveHeap() - before
	}
	wide := register(`"role":"prefill","model":{"name":"m"},"parallel":{"dp":512,"tp":8}`)
	atMost(t, "the heap of engines that declare 4,096 ranks", wide, s.metric("view_bytes"))
	atMost(t, "its estimate", s.metric("view_bytes"), 24*mib)
	if one := s.succeed(http.MethodGet, noisy+"/engines/66-0", nil); strings.Count(one, `"pcp":0`) != 4095 {
		t.Errorf("the summary does not list every missing rank: %.300s", one)
	}
	estimate := s.metric("view_bytes")
	labelled := register(fmt.Sprintf(`"role":"prefill","model":{"name":"m"},"extra":{"a":%q}`, strings.Repeat("x", 15000)))
	atMost(t, "the heap of engines with large specs", labelled, s.metric("view_bytes")-estimate)
}

// liveHeap collects twice, through the profiler's own route, as pools keep their contents for one collection.
func (s *server) liveHeap() int {
	url := s.Await(`(http://[^"]+/debug/pprof/)`)
	var heap int
	for range 2 {
		profile, err := testkit.Get(s.ctx, url+"heap?gc=1&debug=1")
		testkit.Check(s.T, err)
		_, stats, _ := strings.Cut(profile, "# HeapAlloc = ")
		_, err = fmt.Sscan(stats, &heap)
		testkit.Check(s.T, err)
	}
	return heap
}
