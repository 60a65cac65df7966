// Package stocktest has what the tests of the kinds of engine share.
package stocktest

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/sglang"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/vllm"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Kinds are all that the agent knows.
var Kinds = stock.Kinds{sglang.Kind{}, vllm.Kind{}}

// NoVariables is an empty environment.
func NoVariables(string) string { return "" }

// Read reads a command line whose words have no spaces.
func Read(t *testing.T, line string) *stock.Engine {
	t.Helper()
	e, err := Kinds.Read(strings.Fields(line), NoVariables)
	testkit.Check(t, err)
	return e
}

// Expect checks facts that are written as field=value, with no value for one that must be unknown.
func Expect(t *testing.T, e *stock.Engine, what, facts string) {
	t.Helper()
	got := e.Describe(&engine.Spec{Endpoint: "http://127.0.0.1:8000"}).Facts
	for _, fact := range strings.Fields(facts) {
		if field, want, _ := strings.Cut(fact, "="); got.Text(field) != want {
			t.Errorf("%s: %s is %q, want %q", what, field, got.Text(field), want)
		}
	}
}

// WithConfig returns a model's folder that has only a config.json.
func WithConfig(t *testing.T, text string) string {
	folder := t.TempDir()
	testkit.WriteFile(t, folder, "config.json", text)
	return folder
}

// Serve runs a stand-in until the test ends.
func Serve(t *testing.T, h http.HandlerFunc) probe.Server {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return probe.Server{Base: s.URL}
}

// Always gives one answer to every request.
func Always(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// Worker is a rank as a bootstrap server gives it.
func Worker(dp, tp int, host string, port int) engine.Worker {
	return engine.Worker{Rank: engine.Rank{DP: dp, TP: tp}, Host: host, Ports: map[string]int{stock.RankPort: port}}
}
