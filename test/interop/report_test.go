//go:build interop

package interop

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// awaitReport waits for the engines in the feed's report, and for the codes of the findings that follow from it.
func (r *realRouter) awaitReport(want string) {
	r.t.Helper()
	var got string
	for deadline := time.Now().Add(testkit.WaitTimeout + 2*feed.StuckAfter); got != want; time.Sleep(100 * time.Millisecond) {
		feeds, _, err := r.fleet.Feeds(r.t.Context())
		testkit.Check(r.t, err)
		found, _, err := r.fleet.Findings(r.t.Context())
		testkit.Check(r.t, err)
		if time.Now().After(deadline) {
			r.t.Fatalf("the registry says %q, want %q: %+v", got, want, feeds)
		}
		var words []string
		for _, f := range feeds.Feeds {
			for _, m := range f.Report.Models {
				words = append(words, m.Engines...)
			}
			for _, e := range f.Report.Engines {
				words = append(words, e.Name+":"+string(e.Status))
			}
		}
		for _, f := range found.Findings {
			if f.Router != "" && f.Severity != engine.SeverityInfo {
				words = append(words, f.Code)
			}
		}
		got = strings.Join(words, " ")
	}
}

func TestTheReportFollowsARealRouter(t *testing.T) {
	t.Parallel()
	for _, c := range []routerCase{sglangRouter(), smg(), vllmRouter()} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			r := newSite(t, c).router(c)
			r.start("pA1 dA1")
			process := r.feed("--switch-after", "0s")
			r.awaitReport("dA1 pA1")
			r.start("pB1 dB1")
			r.awaitReport("dA1 pA1 dB1:held pB1:held")
			r.start("pB2 dB2")
			r.awaitReport("dB1 dB2 pB1 pB2 dA1:held pA1:held")
			switches, _, err := r.fleet.FleetEvents(t.Context(), client.FleetEventQuery{Kinds: []engine.FleetEventKind{engine.KindSwitched}})
			if err != nil || len(switches.Events) != 1 || !strings.HasPrefix(switches.Events[0].Reason, "from dA1, pA1 to dB1") {
				t.Errorf("the switches are %+v: %v", switches, err)
			}
			for _, name := range []string{"pA1", "dA1", "pB2", "dB2"} {
				r.stop(name, r)
			}
			r.awaitReport("dB1 pB1")
			// The registry has the prefill as ready, and the router cannot reach it.
			r.running["pB1"].Stop()
			r.restart()
			if c.kind == "vllm-router" { // It adds an engine that does not answer, without its model.
				r.awaitReport("dB1 pB1 router_problem")
			} else {
				r.awaitReport("dB1 pB1:stuck router_cannot_serve router_stuck")
			}
			if code := process.Terminate(); code != 0 {
				t.Errorf("the feed exited with %d", code)
			}
			r.awaitReport("")
		})
	}
}

func TestAnotherModelThatIsAddedByHandIsAFinding(t *testing.T) {
	t.Parallel()
	r := newSite(t, sglangRouter()).router(sglangRouter())
	r.start("pA1 dA1")
	r.feed()
	r.awaitReport("dA1 pA1")
	r.options.Model = "other"
	r.start("pA2 dA2")
	r.awaitReport("dA1 pA1 dA2:held pA2:held")
	for _, name := range []string{"pA2", "dA2"} {
		o := r.running[name].Options
		status, reply := testkit.Send(t.Context(), http.MethodPost, r.url+"/workers", object{"url": o.URL(), "worker_type": o.Role})
		if status/100 != 2 {
			t.Fatal(status, reply)
		}
	}
	// The feed cannot remove them, and keeps its own, or the router would have only the wrong model.
	r.awaitReport("dA2 pA2 dA1 pA1 dA1:mismatched pA1:mismatched wrong_model wrong_pairs")
}
