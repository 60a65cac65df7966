package client

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// The clock is fake, and the registry is a stand-in that accepts everything.
func TestRenewalsKeepTheirIntervalForAnHour(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, err := New(Options{})
		testkit.Check(t, err)
		last, longest, publications := time.Now(), time.Duration(0), 0
		c.http.Transport = roundTripFunc(func(r *http.Request) (*http.Response, error) {
			longest, last = max(longest, time.Since(last)), time.Now()
			if r.Method == http.MethodPut {
				publications++
			}
			reply := httptest.NewRecorder()
			reply.Header().Set("Content-Type", "application/json")
			_, _ = reply.WriteString(`{"ttl_seconds": 6, "seq": 1}`)
			return reply.Result(), nil
		})
		spec := engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "m"}, Workerless: true}
		reg, err := c.Register(t.Context(), "p", engine.Registration{TTLSeconds: 6, Spec: spec})
		testkit.Check(t, err)
		time.Sleep(time.Hour)
		reg.Abandon()
		longest = max(longest, time.Since(last))
		if longest > 2*time.Second || publications != 1 {
			t.Errorf("got a pause of %v and %d publications, want at most TTL/3 and 1", longest, publications)
		}
	})
}
