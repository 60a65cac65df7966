// Package deploy has the tests of the files in this directory. Those that need
// other programs are behind the build tag deploy, and run in `make test-deploy`.
package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// query is PromQL, with the text that is filled in from its labels.
type query struct{ owner, expr, caption string }

func alertQueries(t *testing.T) (all []query) {
	var file struct {
		Groups []struct {
			Rules []struct {
				Alert, Expr string
				Annotations struct{ Summary string }
			}
		}
	}
	if err := yaml.Unmarshal([]byte(testkit.ReadFile(t, "prometheus/alerts.yaml")), &file); err != nil || len(file.Groups) == 0 {
		t.Fatalf("alerts.yaml has no rules: %v", err)
	}
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			all = append(all, query{rule.Alert, rule.Expr, rule.Annotations.Summary})
		}
	}
	return all
}

func panelQueries(t *testing.T) (all []query) {
	var file struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	if err := json.Unmarshal([]byte(testkit.ReadFile(t, "grafana/kvregistry.json")), &file); err != nil || len(file.Panels) == 0 {
		t.Fatalf("kvregistry.json has no panels: %v", err)
	}
	variables := strings.NewReplacer("$job", "kvregistry", "$__rate_interval", "1m")
	for _, panel := range file.Panels {
		for _, target := range panel.Targets {
			all = append(all, query{panel.Title, variables.Replace(target.Expr), target.LegendFormat})
		}
	}
	return all
}

// busyRegistry has answered and refused a request, so that its series exist.
func busyRegistry(t *testing.T) string {
	url := registrytest.Start(t, registrytest.Options{}).URL
	body := `{"boot_id": "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11", "lease": "c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42", "ttl_seconds": 300,
		"role": "decode", "model": {"name": "m"}, "workerless": true, "endpoint": "` + url + `"}`
	if status, reply := testkit.Send(t.Context(), http.MethodPut, url+"/v1/namespaces/default/engines/d0", json.RawMessage(body)); status != http.StatusOK {
		t.Fatalf("registering: %d %s", status, reply)
	}
	testkit.Send(t.Context(), http.MethodGet, url+"/v1/namespaces/default/engines/nobody", nil)
	return url
}

// exposition has the values of each label of each metric.
type exposition map[string]map[string][]string

var (
	selector = regexp.MustCompile(`\b((?:kvregistry|process|go)_\w+|up)\b(?:\{([^}]*)\})?`)
	matcher  = regexp.MustCompile(`(\w+)(?:=~|!~|!=|=)"([^"]*)"`)
	grouping = regexp.MustCompile(`\bby \(([^)]*)\)|\{\{ ?(?:\$labels\.)?(\w+) ?\}\}`)
)

// feedMetrics returns what a real feed serves. Its registry has no engine, so it dials none.
func feedMetrics(t *testing.T) (text string) {
	address := testkit.FreeAddress(t)
	fleet := enginetest.NewFleet(t, registrytest.Start(t, registrytest.Options{}).URL)
	fleet.Run("feed", "llm-d", filepath.Join(t.TempDir(), "endpoints.yaml"), "--metrics-listen", address)
	testkit.Eventually(t, "the feed serves its metrics", func() bool {
		var err error
		text, err = testkit.Get(t.Context(), "http://"+address+"/metrics")
		return err == nil
	})
	return text
}

// scrape returns the metrics of a server and of a feed.
func scrape(t *testing.T) exposition {
	url := busyRegistry(t)
	_, text := testkit.Send(t.Context(), http.MethodGet, url+"/metrics", nil)
	_, findings := testkit.Send(t.Context(), http.MethodGet, url+"/v1/metrics", nil)
	text += "\n" + findings + "\n" + feedMetrics(t)
	// A series for an error starts with the first such error, so the codes come from the API's document.
	var doc struct {
		Components struct {
			Schemas struct {
				Problem struct {
					Properties struct{ Code struct{ Enum []string } }
				}
			}
		}
	}
	if _, body := testkit.Send(t.Context(), http.MethodGet, url+"/openapi.json", nil); json.Unmarshal([]byte(body), &doc) != nil {
		t.Fatal("the server has no OpenAPI document")
	}
	e := exposition{}
	for line := range strings.Lines("up 1\n" + text) {
		if m := selector.FindStringSubmatch(line); m != nil && strings.HasPrefix(line, m[0]) {
			if e[m[1]] == nil {
				e[m[1]] = map[string][]string{"job": {"kvregistry", "kvregistry-feeds"}, "instance": {"any"}}
			}
			for _, label := range matcher.FindAllStringSubmatch(m[2], -1) {
				e[m[1]][label[1]] = append(e[m[1]][label[1]], label[2])
			}
		}
	}
	requests := e["kvregistry_requests_total"]
	requests["code"] = append(requests["code"], doc.Components.Schemas.Problem.Properties.Code.Enum...)
	// So does one for a finding.
	e["kvregistry_namespace_findings"]["severity"] = e["kvregistry_findings"]["severity"]
	return e
}

// lacks returns the first metric, label or value in q that the server does not have, or "".
func (e exposition) lacks(q query) string {
	selectors := selector.FindAllStringSubmatch(q.expr, -1)
	if len(selectors) == 0 {
		return "any metric"
	}
	for _, s := range selectors {
		labels := e[s[1]]
		if labels == nil {
			return s[1]
		}
		for _, m := range matcher.FindAllStringSubmatch(s[2], -1) {
			for value := range strings.SplitSeq(m[2], "|") {
				if !slices.Contains(labels[m[1]], value) {
					return fmt.Sprintf("%s=%s", m[1], value)
				}
			}
		}
	}
	for _, g := range grouping.FindAllStringSubmatch(q.expr+strings.ReplaceAll(q.caption, "{{ end }}", ""), -1) {
		for label := range strings.SplitSeq(g[1]+g[2], ", ") {
			if !slices.ContainsFunc(selectors, func(s []string) bool { return e[s[1]][label] != nil }) {
				return label
			}
		}
	}
	return ""
}

func TestMetricsThatAreUsedExist(t *testing.T) {
	t.Parallel()
	e := scrape(t)
	for _, q := range slices.Concat(alertQueries(t), panelQueries(t)) {
		if missing := e.lacks(q); missing != "" {
			t.Errorf("%s: the server lacks %s", q.owner, missing)
		}
	}

	t.Run("a misspelling is caught", func(t *testing.T) {
		for want, q := range map[string]query{
			"kvregistry_engine": {expr: `kvregistry_engine > 0`},
			"any metric":        {expr: `kvregistery_engines > 0`},
			"state=partial":     {expr: `kvregistry_engines{state=~"ready|partial"}`},
			"status=ready":      {expr: `kvregistry_engines{status="ready"}`},
			"model":             {expr: `sum by (job, model) (kvregistry_engines)`},
			"code":              {expr: `kvregistry_engines`, caption: "{{ $labels.code }}"},
		} {
			if got := e.lacks(q); got != want {
				t.Errorf("%+v: got %q, want %q", q, got, want)
			}
		}
	})

	t.Run("the manual names no others", func(t *testing.T) {
		manual := testkit.ReadFile(t, "../docs/operations.md")
		for _, m := range regexp.MustCompile("`(kvregistry_\\w+)`").FindAllStringSubmatch(manual, -1) {
			if e[m[1]] == nil && e[m[1]+"_bucket"] == nil {
				t.Errorf("the server lacks %s", m[1])
			}
		}
	})
}
