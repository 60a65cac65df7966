//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// startPrometheus returns a function that waits until a query has a result.
func startPrometheus(t *testing.T, config, registryURL string) (await func(query)) {
	dir, address := t.TempDir(), testkit.FreeAddress(t)
	config = "global: {scrape_interval: 500ms}\n" + localize(t, config, "127.0.0.1:7600", strings.TrimPrefix(registryURL, "http://"))
	testkit.WriteFile(t, dir, "alerts.yaml", testkit.ReadFile(t, "prometheus/alerts.yaml"))
	testkit.Run(t, nil, "prometheus", "--config.file", testkit.WriteFile(t, dir, "prometheus.yaml", config),
		"--storage.tsdb.path", filepath.Join(dir, "data"), "--web.listen-address", address)
	return func(q query) {
		testkit.Eventually(t, q.owner+" has data for "+q.expr, func() bool {
			var reply struct{ Data struct{ Result []any } }
			status, body := testkit.Send(t.Context(), http.MethodGet, "http://"+address+"/api/v1/query?query="+url.QueryEscape(q.expr), nil)
			if status == http.StatusBadRequest {
				t.Fatalf("%s: %s", q.owner, body)
			}
			return json.Unmarshal([]byte(body), &reply) == nil && len(reply.Data.Result) > 0
		})
	}
}

func TestPrometheusFillsEveryPanelAndDiscoversEngines(t *testing.T) {
	t.Parallel()
	await := startPrometheus(t, testkit.ReadFile(t, "prometheus/prometheus.yaml"), busyRegistry(t))
	// The one engine has given the registry's own address as its endpoint, so it can be scraped.
	await(query{owner: "service discovery", expr: `up{job="engines", engine_name="d0", role="decode", model="m"} == 1`})
	await(query{owner: "findings", expr: `kvregistry_namespace_findings{namespace="default", model="m", code="model_cannot_serve"} == 1`})
	for _, q := range panelQueries(t) {
		await(q)
	}
}

func TestPrometheusRecipesKeepVLLMsOwnLabels(t *testing.T) {
	t.Parallel()
	documented := regexp.MustCompile("(?s)### Prometheus.*?```yaml\n(.*?)```").FindStringSubmatch(testkit.ReadFile(t, "../docs/operations.md"))
	for name, config := range map[string]string{"the file": testkit.ReadFile(t, "prometheus/prometheus.yaml"), "the docs": documented[1]} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			standIn := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				fmt.Fprintln(w, `vllm:num_requests_running{engine="0",model_name="served"} 3`)
				fmt.Fprintln(w, `vllm:num_requests_running{engine="1",model_name="served"} 5`)
			}))
			t.Cleanup(standIn.Close)
			registry := registrytest.Start(t, registrytest.Options{}).URL
			_, err := enginetest.NewFleet(t, registry).Publish(t.Context(), "d0", &engine.Registration{
				BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300,
				Spec: engine.Spec{Role: engine.Decode, Model: engine.Model{Name: "m"}, Workerless: true, Endpoint: standIn.URL},
			})
			testkit.Check(t, err)
			await := startPrometheus(t, config, registry)
			await(query{owner: name, expr: `vllm:num_requests_running{engine="1", model_name="served", engine_name="d0", role="decode", exported_engine=""} == 5`})
		})
	}
}
