package feed_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func scrape(m *feed.Metrics, path string) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	m.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
	return reply
}

func (r *rig) awaitMetrics(samples ...string) {
	r.t.Helper()
	for _, sample := range samples {
		testkit.Eventually(r.t, "the metrics have "+sample, func() bool {
			return strings.Contains(scrape(r.metrics, "/metrics").Body.String(), "\nkvregistry_feed_"+sample+"\n")
		})
	}
}

func TestMetricsFollowTheFeed(t *testing.T) {
	r := newProbingRig(t)
	r.metrics = feed.NewMetrics()
	e, _ := r.keepOne()
	r.awaitMetrics("workers_fed 1", "workers_kept 1", "problems 1", "registry_connected 1", "registry_settled 1")
	e.Close()
	r.expectEngines()
	r.awaitMetrics("workers_fed 0", "workers_kept 0", "problems 0", `router_calls_failed_total{method="GET"} 0`)
	r.registry.Stop()
	r.awaitMetrics("registry_connected 0", "registry_settled 0")
	if reply := scrape(r.metrics, "/healthz"); reply.Code != http.StatusOK {
		t.Errorf("without a registry /healthz is %d", reply.Code)
	}
}

func TestTheCommandCountsFailedCalls(t *testing.T) {
	r := newRig(t)
	address := testkit.FreeAddress(t)
	r.fleet.Run("feed", "smg", "http://"+testkit.FreeAddress(t), "--metrics-listen", address)
	testkit.Eventually(t, "a failed call is counted", func() bool {
		text, err := testkit.Get(t.Context(), "http://"+address+"/metrics")
		const series = `kvregistry_feed_router_calls_failed_total{method="GET"} `
		return err == nil && strings.Contains(text, series) && !strings.Contains(text, series+"0\n")
	})
}
