//go:build deploy

package deploy

import (
	"encoding/json"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestPrometheusFillsEveryPanelAndDiscoversEngines(t *testing.T) {
	t.Parallel()
	dir, registry := t.TempDir(), strings.TrimPrefix(busyRegistry(t), "http://")
	config := "global: {scrape_interval: 500ms}\n" + localize(t, testkit.ReadFile(t, "prometheus/prometheus.yaml"), "127.0.0.1:7600", registry)
	testkit.WriteFile(t, dir, "alerts.yaml", testkit.ReadFile(t, "prometheus/alerts.yaml"))
	address := testkit.FreeAddress(t)
	testkit.Run(t, nil, "prometheus", "--config.file", testkit.WriteFile(t, dir, "prometheus.yaml", config),
		"--storage.tsdb.path", filepath.Join(dir, "data"), "--web.listen-address", address)

	// The one engine has given the registry's own address as its endpoint, so it can be scraped.
	discovered := query{owner: "service discovery", expr: `up{job="engines", engine="d0", role="decode", model="m"} == 1`}
	for _, q := range append(panelQueries(t), discovered) {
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
