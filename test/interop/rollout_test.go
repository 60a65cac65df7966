//go:build interop

package interop

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// requestEvery is also how closely a gap is measured.
const requestEvery = 5 * time.Millisecond

// traffic is the outcome of requests that were sent at a steady rate, whatever became of the earlier ones.
type traffic struct {
	requests []*request
}

type request struct {
	sent time.Time
	err  error
}

func underTraffic(router func() string, action func()) *traffic {
	tr := &traffic{}
	var (
		done    atomic.Bool
		running sync.WaitGroup
	)
	defer running.Wait()
	defer done.Store(true)
	running.Go(func() {
		ticker := time.NewTicker(requestEvery)
		defer ticker.Stop()
		for ; !done.Load(); <-ticker.C {
			r, url := &request{sent: time.Now()}, router()
			tr.requests = append(tr.requests, r)
			running.Go(func() { r.err = complete(url) })
		}
	})
	action()
	return tr
}

func (tr *traffic) failures() []*request {
	return slices.DeleteFunc(slices.Clone(tr.requests), func(r *request) bool { return r.err == nil })
}

// gaps returns, for each run of failures, the time from the last request that succeeded to the next.
func (tr *traffic) gaps() (gaps []time.Duration) {
	for i, last := 1, tr.requests[0]; i < len(tr.requests); i++ {
		if r := tr.requests[i]; r.err == nil {
			if tr.requests[i-1].err != nil {
				gaps = append(gaps, r.sent.Sub(last.sent).Round(time.Millisecond))
			}
			last = r
		}
	}
	return gaps
}

// report prints the figures, and checks what holds for every rollout.
func (tr *traffic) report(t *testing.T, s *site, mayFail bool) {
	t.Helper()
	failures := tr.failures()
	t.Logf("%d wrong pairs; %d of %d requests failed; gaps %v", s.wrong(), len(failures), len(tr.requests), tr.gaps())
	if s.wrong() > 0 {
		t.Error("requests reached a wrong pair")
	}
	if len(failures) > 0 && !mayFail {
		t.Errorf("a request failed with %v", failures[0].err)
	}
}

// eachEngine goes through four prefills and four decodes, by turns.
func eachEngine(do func(name func(revision string) string)) {
	for i := range 8 {
		do(func(revision string) string { return fmt.Sprint("pd"[i%2:i%2+1], revision, i/2) })
	}
}

func fleetOf(revision string) (names string) {
	eachEngine(func(name func(string) string) { names += " " + name(revision) })
	return names
}

// rollOutAndBack replaces revision A by B, one engine at a time, and then B by A.
func (r *realRouter) rollOutAndBack(flags ...string) *traffic {
	r.start(fleetOf("A"))
	r.feed(flags...)
	r.await(fleetOf("A"))
	return underTraffic(func() string { return r.url }, func() {
		for _, revisions := range [][2]string{{"A", "B"}, {"B", "A"}} {
			eachEngine(func(name func(string) string) {
				r.stop(name(revisions[0]), r)
				r.start(name(revisions[1]))
			})
			r.await(fleetOf(revisions[1]))
		}
	})
}

// The rollouts run alone, as other tests would stretch the gaps that they measure. With the default --switch-after,
// each switch comes when the old pool's last prefill is drained. With 0s, it comes when the new pool is larger.
func TestARolloutAndItsWayBack(t *testing.T) {
	// SGLang's /health generates a token, which takes a second, and both of its routers wait for that.
	const sglangsHealth = time.Second
	whenLarger, label := []string{"--switch-after", "0s"}, []string{"--pairing", "label"}
	for _, test := range []struct {
		name                   string
		router                 routerCase
		routerFlags, feedFlags []string
		healthTime             time.Duration
		mayFail                bool
	}{
		{name: "sglang-router", router: sglangRouter()},
		{name: "sglang-router, slow health", router: sglangRouter(), healthTime: sglangsHealth},
		{name: "sglang-router, slow health, when larger", router: sglangRouter(), healthTime: sglangsHealth, feedFlags: whenLarger},
		// This measures the gap that the retries hide.
		{name: "sglang-router, no retries", router: sglangRouter(), healthTime: sglangsHealth, routerFlags: noRetries(), mayFail: true},
		{name: "smg", router: smg()},
		{name: "smg, slow health", router: smg(), healthTime: sglangsHealth},
		{name: "smg, slow health, when larger", router: smg(), healthTime: sglangsHealth, feedFlags: whenLarger},
		{name: "smg, label, no retries", router: smg(), routerFlags: noRetries(), feedFlags: label},
		// It cannot keep two pools apart, and does not retry.
		{name: "vllm-router", router: vllmRouter(), mayFail: true},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := newSite(t, test.router)
			s.options.HealthTime = test.healthTime
			s.router(test.router, test.routerFlags...).rollOutAndBack(test.feedFlags...).report(t, s, test.mayFail)
		})
	}
}

// This is the control: it shows that the stand-ins see a wrong pair.
func TestARolloutWithoutPairingMakesWrongPairs(t *testing.T) {
	eachRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		tr := r.rollOutAndBack("--pairing", "warn")
		t.Logf("%d wrong pairs; %d of %d requests failed", r.wrong(), len(tr.failures()), len(tr.requests))
		if r.wrong() == 0 {
			t.Error("no wrong pair was counted")
		}
	})
}

// Each revision has a router and a feed, and the clients' address moves halfway, as a load balancer would move it.
func TestARolloutOverTwoRoutersFailsNoRequest(t *testing.T) {
	eachRouter(t, []routerCase{sglangRouter(), vllmRouter()}, func(t *testing.T, a *realRouter) {
		routers := map[string]*realRouter{"A": a, "B": a.router(a.routerCase, noRetries()...)}
		for revision, r := range routers {
			r.feed("--revision", revision)
		}
		a.start(fleetOf("A"))
		a.await(fleetOf("A"))
		var front atomic.Pointer[realRouter]
		front.Store(a)
		underTraffic(func() string { return front.Load().url }, func() {
			for _, revisions := range [][2]string{{"A", "B"}, {"B", "A"}} {
				from, to, started := routers[revisions[0]], routers[revisions[1]], []string{}
				eachEngine(func(name func(string) string) {
					a.stop(name(revisions[0]), from)
					a.start(name(revisions[1]))
					started = append(started, name(revisions[1]))
					to.await(strings.Join(started, " "))
					if len(started) == 4 {
						front.Store(to)
					}
				})
			}
		}).report(t, a.site, false)
	})
}
