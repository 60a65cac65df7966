package feed

import (
	"context"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// probeServer starts n probes of a server with this handler.
func probeServer(t *testing.T, n int, o ProbeOptions, connector engine.Connector, handle http.HandlerFunc) *prober {
	server := httptest.NewServer(http.StripPrefix("/0", handle))
	t.Cleanup(server.Close)
	o.Interval = time.Millisecond
	p := newProber(o, func() {})
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(p.running.Wait)
	t.Cleanup(cancel)
	var workers []Worker
	for i := range n {
		workers = append(workers, Worker{URL: server.URL + "/0" + strings.Repeat("/x", i), Connector: connector})
	}
	p.follow(ctx, workers)
	return p
}

func (p *prober) allAnswer() bool {
	return !slices.ContainsFunc(slices.Collect(maps.Values(p.results())), func(result Probe) bool { return !result.Answering() })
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
				http.Redirect(w, r, "/0"+test.has, http.StatusFound)
			case r.URL.Path != test.has:
				w.WriteHeader(http.StatusNotFound)
			}
		})
		if got := strings.Join([]string{<-requests, <-requests, <-requests}, " "); got != test.wantRequested {
			t.Errorf("%s: the probes asked for %s, want %s", name, got, test.wantRequested)
		}
		if got, want := p.allAnswer(), test.flag == ""; got != want {
			t.Errorf("%s: answering is %v, want %v", name, got, want)
		}
	}
}

func TestOnlyFailuresInARowCount(t *testing.T) {
	var p Probe
	for i, err := range []error{http.ErrHandlerTimeout, http.ErrHandlerTimeout, nil, http.ErrHandlerTimeout, http.ErrHandlerTimeout} {
		p = p.With(err)
		if p.Failed() {
			t.Fatalf("failed after probe %d", i)
		}
	}
	if !p.With(http.ErrHandlerTimeout).Failed() {
		t.Error("three failures in a row do not count")
	}
}

func TestProbesAreConcurrentAndBounded(t *testing.T) {
	t.Parallel()
	var open atomic.Int32
	full := make(chan struct{})
	// The pause gives any probe beyond the bound the time to arrive.
	release := sync.OnceFunc(func() { time.AfterFunc(100*time.Millisecond, func() { close(full) }) })
	p := probeServer(t, 2*maxProbes, ProbeOptions{}, engine.NIXL, func(_ http.ResponseWriter, r *http.Request) {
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
	testkit.Eventually(t, "every worker has answered", p.allAnswer)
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
