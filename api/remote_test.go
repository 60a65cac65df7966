package api_test

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry"
)

// Tests talk only to loopback, so the other machine is a stand-in: the real
// handler is called with another client address.
func TestLoopbackHostsAreRefusedFromAnotherMachine(t *testing.T) {
	t.Parallel()
	r, err := registry.Open(t.Context(), registry.Options{DataDir: t.TempDir()})
	testkit.Check(t, err)
	defer r.Close()
	handler := api.New(r, api.Options{})
	put := func(client string, edit func(*engine.Registration)) answer {
		boot := newBoot(1, 1)
		edit(&boot)
		body, _ := json.Marshal(boot)
		req, w := httptest.NewRequest(http.MethodPut, "http://192.0.2.1/v1/namespaces/default/engines/p",
			bytes.NewReader(body)), httptest.NewRecorder()
		req.RemoteAddr = client
		req.Header.Set("X-Forwarded-For", "127.0.0.1")
		handler.ServeHTTP(w, req)
		return answer{t, w.Code, w.Header(), w.Body.Bytes()}
	}
	for detail, edit := range map[string]func(*engine.Registration){
		`workers[0].host is "LocalHost"`:        func(r *engine.Registration) { r.Workers[0].Host = "LocalHost" },
		`workers[0].host is "127.0.1.1"`:        func(r *engine.Registration) { r.Workers[0].Host = "127.0.1.1" },
		`workers[0].host is "::ffff:127.0.0.1"`: func(r *engine.Registration) { r.Workers[0].Host = "::ffff:127.0.0.1" },
		`endpoint is "http://[::1]:80"`:         func(r *engine.Registration) { r.Endpoint = "http://[::1]:80" },
		`bootstrap.host is "localhost"`: func(r *engine.Registration) {
			r.Bootstrap = &engine.HostPort{Host: "localhost", Port: 1}
		},
	} {
		put("192.0.2.7:4000", edit).refused(http.StatusBadRequest, engine.CodeInvalid, detail)
		put("[::1]:4000", edit).is(http.StatusOK)
	}
	got := decoded[engine.Registered](put("192.0.2.7:4000", func(r *engine.Registration) { r.Workers[0].Host = "[2001:db8::7]" }))
	same(t, "an IPv6 host", got.Engine.Replicas[0].Host, "2001:db8::7")
}
