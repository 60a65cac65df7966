package routers

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// probeServer starts n probes of a server with this handler.
func probeServer(t *testing.T, n int, o ProbeOptions, connector engine.Connector, handle http.HandlerFunc) (probes []*probe) {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	o.Interval = time.Millisecond
	p := newProber(o, func() {})
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(p.running.Wait)
	t.Cleanup(cancel)
	for range n {
		probes = append(probes, p.start(ctx, Target{URL: server.URL, Connector: connector}))
	}
	return probes
}

func TestWhatAProbeAsksFor(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		connector     engine.Connector
		flag, has     string
		wantRequested string
	}{
		"vLLM":            {engine.NIXL, "", "/health", "/health /health /health"},
		"SGLang":          {engine.SGLang, "", "/ready", "/ready /ready /ready"},
		"an older SGLang": {engine.SGLang, "", "/health", "/ready /health /health"},
		"the flag":        {engine.SGLang, "/live", "/health", "/live /live /live"},
		"a redirect":      {engine.NIXL, "/moved", "/health", "/moved /moved /moved"},
	} {
		requests := make(chan string, 3)
		p := probeServer(t, 1, ProbeOptions{Path: test.flag, APIKey: "key"}, test.connector, func(w http.ResponseWriter, r *http.Request) {
			select {
			case requests <- r.URL.Path:
			default:
			}
			switch {
			case r.Header.Get("Authorization") != "Bearer key":
				w.WriteHeader(http.StatusUnauthorized)
			case r.URL.Path == "/moved":
				http.Redirect(w, r, test.has, http.StatusFound)
			case r.URL.Path != test.has:
				w.WriteHeader(http.StatusNotFound)
			}
		})[0]
		if got := strings.Join([]string{<-requests, <-requests, <-requests}, " "); got != test.wantRequested {
			t.Errorf("%s: the probes asked for %s, want %s", name, got, test.wantRequested)
		}
		if got, want := p.latest().answering(), test.flag == ""; got != want {
			t.Errorf("%s: answering is %v, want %v", name, got, want)
		}
	}
}

func TestOnlyFailuresInARowCount(t *testing.T) {
	p := &probe{}
	for i, err := range []error{http.ErrHandlerTimeout, http.ErrHandlerTimeout, nil, http.ErrHandlerTimeout, http.ErrHandlerTimeout} {
		if p.record(err).failed() {
			t.Fatalf("failed after probe %d", i)
		}
	}
	if !p.record(http.ErrHandlerTimeout).failed() {
		t.Error("three failures in a row do not count")
	}
}

func TestProbesAreConcurrentAndBounded(t *testing.T) {
	t.Parallel()
	var open atomic.Int32
	full := make(chan struct{})
	// The pause gives any probe beyond the bound the time to arrive.
	release := sync.OnceFunc(func() { time.AfterFunc(100*time.Millisecond, func() { close(full) }) })
	probes := probeServer(t, 2*maxProbes, ProbeOptions{}, engine.NIXL, func(_ http.ResponseWriter, r *http.Request) {
		defer open.Add(-1)
		if n := open.Add(1); n == maxProbes {
			release()
		} else if n > maxProbes {
			t.Errorf("%d probes at once", n)
		}
		select {
		case <-full:
		case <-r.Context().Done():
		}
	})
	for _, p := range probes {
		testkit.Eventually(t, "every worker has answered", func() bool { return p.latest().answering() })
	}
}

func TestAHealthPathCannotNameAnotherHost(t *testing.T) {
	for path, valid := range map[string]bool{
		"": true, "/v1/models?x=1": true, "health": false, "@127.0.0.1/": false, ".example/": false,
		"//127.0.0.1/": false, "http://127.0.0.1/health": false, "/a\r\nb": false, "/%zz": false,
	} {
		if err := CheckHealthPath(path); (err == nil) != valid {
			t.Errorf("%q: %v", path, err)
		}
	}
}
