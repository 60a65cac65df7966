package stock_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
	"github.com/kvregistry/kvregistry/internal/agent/stock/stocktest"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// standIn answers with the bodies that it is given, and with 404 for other paths.
type standIn struct {
	*httptest.Server
	mu     sync.Mutex
	routes map[string]reply
	asked  map[string]int
}

type reply struct {
	status int
	body   string
}

func (s *standIn) set(path string, status int, body string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.routes[path] = reply{status, body}
}

func (s *standIn) count(path string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.asked[path]
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asked[r.URL.Path]++
	answer, ok := s.routes[r.URL.Path]
	if !ok {
		answer.status = http.StatusNotFound
	}
	w.WriteHeader(answer.status)
	_, _ = w.Write([]byte(answer.body))
}

// watch starts a stand-in and its monitor. healthPath is the operator's choice, or /health.
func watch(t *testing.T, healthPath string, routes map[string]reply) (*standIn, *stock.Monitor) {
	s := &standIn{routes: routes, asked: map[string]int{}}
	s.Server = httptest.NewServer(s)
	t.Cleanup(s.Close)
	s.set(healthPath, http.StatusOK, "")
	m := &stock.Monitor{Kinds: stocktest.Kinds, Server: probe.Server{Base: s.URL}, HealthURL: s.URL + healthPath}
	t.Cleanup(m.Wait)
	if h := m.Check(t.Context()); !h.Ready {
		t.Fatalf("the first check: %+v", h)
	}
	return s, m
}

func recorded(t *testing.T, name string) string {
	kind, _, _ := strings.Cut(name, "-")
	return testkit.ReadFile(t, filepath.Join("..", kind, "testdata", name))
}

func watchVLLM(t *testing.T, healthPath string) (*standIn, *stock.Monitor) {
	return watch(t, healthPath, map[string]reply{"/load": {200, `{"server_load":0}`}, "/metrics": {200, recorded(t, "vllm-idle.txt")}})
}

func awaitReason(t *testing.T, m *stock.Monitor, reason string) {
	t.Helper()
	testkit.Eventually(t, "the reason is "+reason, func() bool {
		h := m.Check(t.Context())
		return h.Reason == reason && h.Ready == (reason == "")
	})
}

func TestAVLLMThatCannotServeIsUnreadyThoughItsHealthIsFine(t *testing.T) {
	for _, c := range []struct {
		reason, path string
		bad, good    reply
	}{
		{"asleep", "/metrics", reply{200, recorded(t, "vllm-asleep.txt")}, reply{200, recorded(t, "vllm-idle.txt")}},
		{"paused", "/is_paused", reply{200, `{"is_paused":true}`}, reply{200, `{"is_paused":false}`}},
		// These two follow the source of vLLM 0.35, and are not recordings.
		{"asleep", "/health_generate", reply{503, `{"status":"not_ready","reason":"sleeping"}`}, reply{200, ""}},
		{"not responding", "/health_generate", reply{503, `{"status":"not_ready","reason":"probe_timeout"}`}, reply{200, ""}},
	} {
		s, m := watchVLLM(t, "/health")
		s.set(c.path, c.bad.status, c.bad.body)
		awaitReason(t, m, c.reason)
		s.set(c.path, c.good.status, c.good.body)
		awaitReason(t, m, "")
	}
}

func TestAVLLMAtWorkIsNotAskedForMore(t *testing.T) {
	s, m := watchVLLM(t, "/health")
	m.Wait()
	asked := s.count("/health_generate")
	for _, file := range []string{"vllm-fetched.txt", "vllm-streaming.txt"} {
		s.set("/metrics", 200, recorded(t, file))
		m.Check(t.Context())
		m.Wait()
	}
	if asked != 1 || s.count("/health_generate") != asked {
		t.Errorf("its core was asked %d times when idle, and %d in all", asked, s.count("/health_generate"))
	}
}

func TestHowManyFailuresMakeAnEngineUnready(t *testing.T) {
	plain, plainMonitor := watch(t, "/health", map[string]reply{})
	vllm, vllmMonitor := watchVLLM(t, "/health")
	own, ownMonitor := watchVLLM(t, "/own")
	for name, c := range map[string]struct {
		*standIn
		monitor *stock.Monitor
		path    string
		want    int
	}{"any engine": {plain, plainMonitor, "/health", 3}, "vLLM": {vllm, vllmMonitor, "/health", 1}, "the operator's URL": {own, ownMonitor, "/own", 3}} {
		c.set(c.path, 503, "")
		failures := 1
		for failures < 10 && c.monitor.Check(t.Context()).Ready {
			failures++
		}
		if failures != c.want {
			t.Errorf("%s: %d, want %d", name, failures, c.want)
		}
	}
	if own.count("/health")+own.count("/metrics") > 0 {
		t.Error("the operator's URL did not decide alone")
	}
}

func expectWork(t *testing.T, s *standIn, m *stock.Monitor, path string, want map[string]bool) {
	t.Helper()
	for file, busy := range want {
		s.set(path, 200, recorded(t, file))
		if got, err := m.Load(t.Context()); got.Busy != busy || err != nil {
			t.Errorf("%s: busy is %v, with %v", file, got, err)
		}
	}
}

func TestVLLMsWork(t *testing.T) {
	s, m := watchVLLM(t, "/health")
	expectWork(t, s, m, "/metrics", map[string]bool{"vllm-idle.txt": false, "vllm-streaming.txt": true, "vllm-unfetched.txt": true,
		"vllm-fetched.txt": false})

	s.set("/metrics", 200, recorded(t, "vllm-idle.txt"))
	otherRank, _ := watchVLLM(t, "/health")
	otherRank.set("/metrics", 200, recorded(t, "vllm-streaming.txt"))
	if load, err := m.Load(t.Context(), otherRank.URL); !load.Busy || err != nil {
		t.Errorf("with another DP rank at work: %v, %v", load, err)
	}
	s.set("/metrics", 200, "python_info 1\n")
	if _, err := m.Load(t.Context()); !errors.Is(err, stock.ErrLoadUnknown) {
		t.Errorf("without statistics: %v", err)
	}
	s.Close()
	if load, err := m.Load(t.Context()); load.Busy || err != nil {
		t.Errorf("with its port closed: %v, %v", load, err)
	}
}

func TestABusyVLLMIsBusyHoweverItsMetricsAreWritten(t *testing.T) {
	s, m := watchVLLM(t, "/health")
	clean := recorded(t, "vllm-streaming.txt")
	for how, text := range map[string]string{
		"without TYPE lines":     regexp.MustCompile(`(?m)^#.*\n`).ReplaceAllString(clean, ""),
		"with other types":       strings.ReplaceAll(clean, " gauge", " counter"),
		"with CRLF":              strings.ReplaceAll(clean, "\n", "\r\n"),
		"with timestamps":        strings.ReplaceAll(clean, ".0\n", ".0 1798194939000\n"),
		"twice, after rubbish":   "<html>{\n" + clean + clean,
		"with a NaN, and no end": "vllm:kv_cache_usage_perc NaN\nvllm:num_requests_running 2",
	} {
		s.set("/metrics", 200, text)
		if load, err := m.Load(t.Context()); !load.Busy || err != nil {
			t.Errorf("%s: got %+v and %v", how, load, err)
		}
	}
}

func TestProgressChangesBetweenAnIdleEngineAndOneThatStreams(t *testing.T) {
	vllm, vllmMonitor := watchVLLM(t, "/health")
	sglang, sglangMonitor := watchSGLang(t)
	progress := func() (all [2]float64) {
		for i, m := range []*stock.Monitor{vllmMonitor, sglangMonitor} {
			load, err := m.Load(t.Context())
			testkit.Check(t, err)
			all[i] = load.Progress
		}
		return all
	}
	idle := progress()
	vllm.set("/metrics", 200, recorded(t, "vllm-streaming.txt"))
	sglang.set("/v1/loads", 200, recorded(t, "sglang-streaming.json"))
	if streaming := progress(); streaming[0] == idle[0] || streaming[1] == idle[1] || streaming != progress() {
		t.Errorf("got %v, and then %v", idle, streaming)
	}
}

func TestAnUnknownEngineIsLeftAlone(t *testing.T) {
	s, m := watch(t, "/health", map[string]reply{})
	for range 10 {
		m.Check(t.Context())
	}
	if _, err := m.Load(t.Context()); !errors.Is(err, stock.ErrLoadUnknown) || m.Check(t.Context()).HidesCrashes || s.count("/load") != 3 {
		t.Errorf("got %v, after %d questions", err, s.count("/load"))
	}
}

func watchSGLang(t *testing.T) (*standIn, *stock.Monitor) {
	return watch(t, "/health", map[string]reply{"/ready": {200, ""}, "/v1/loads": {200, recorded(t, "sglang-idle.json")}})
}

func TestSGLangGeneratesNoTokenForAProbeAfterTheFirst(t *testing.T) {
	s, m := watchSGLang(t)
	good := m.Check(t.Context())
	s.set("/ready", 503, "")
	if paused := m.Check(t.Context()); !good.Ready || paused.Ready || s.count("/health") != 1 {
		t.Errorf("got %+v and %+v, with %d requests for /health", good, paused, s.count("/health"))
	}
	s.set("/ready", 404, "")
	if older := m.Check(t.Context()); !older.Ready {
		t.Errorf("without /ready: %+v", older)
	}
}

func TestSGLangsWork(t *testing.T) {
	s, m := watchSGLang(t)
	expectWork(t, s, m, "/v1/loads", map[string]bool{
		"sglang-idle.json": false, "sglang-streaming.json": true, "sglang-unfetched.json": true, "sglang-fetched.json": false,
	})
	s.set("/v1/loads", 401, "")
	if _, err := m.Load(t.Context()); !errors.Is(err, stock.ErrLoadUnknown) {
		t.Errorf("without its key: %v", err)
	}
}
