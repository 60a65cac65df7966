package client_test

import (
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestASlowReplicaKeepsItsConnectionAndGetsOneRenewalAtATime(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	reg := register(t, connect(t, proxy.URL), "p", withTTL(newBoot(engine.Prefill, 1, 0), 10))
	var (
		connections callLog[string]
		out         atomic.Int32
	)
	proxy.Set(func(_ http.ResponseWriter, req *http.Request) bool {
		if out.Add(1) > 1 {
			t.Error("two renewals are out")
		}
		defer out.Add(-1)
		connections.add(req.RemoteAddr)
		time.Sleep(3500 * time.Millisecond)
		return false
	})
	equal(t, "connections", len(slices.Compact(connections.await(t, 3))), 1)
	equal(t, "held", reg.Status().Held, true)
}

func TestARefusedRenewalIsRepeatedNoSoonerThanTheServerAsks(t *testing.T) {
	t.Parallel()
	for retryAfter, least := range map[string]time.Duration{"": 750 * time.Millisecond, "1.4": 1400 * time.Millisecond} {
		proxy := testkit.NewHTTPProxy(t, sharedURL())
		register(t, connect(t, proxy.URL), "p"+retryAfter, withTTL(newBoot(engine.Prefill, 1, 0), 3))
		var times callLog[time.Time]
		began := time.Now()
		proxy.Set(func(w http.ResponseWriter, _ *http.Request) bool {
			times.add(time.Now())
			w.Header().Set("Retry-After", retryAfter)
			w.WriteHeader(http.StatusServiceUnavailable)
			return true
		})
		if took := times.await(t, 4)[3].Sub(began); took < 3*least-least/2 {
			t.Errorf("with Retry-After %q, four renewals took only %v", retryAfter, took)
		}
	}
}

func TestANewConnectionResumesTheTLSSession(t *testing.T) {
	t.Parallel()
	authority := registrytest.NewAuthority(t)
	pair := must(tls.LoadX509KeyPair(authority.Issue("server")))(t)
	var resumed callLog[bool]
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		resumed.add(req.TLS.DidResume)
		w.Header().Set("Connection", "close")
		w.WriteHeader(http.StatusNoContent)
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{pair}}
	server.StartTLS()
	defer server.Close()
	c := must(client.New(client.Options{Servers: []string{server.URL}, CACert: authority.File}))(t)
	for range 3 {
		testkit.Check(t, c.Uncordon(t.Context(), "host"))
	}
	equal(t, "resumed", resumed.all(), []bool{false, true, true})
}
