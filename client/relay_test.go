package client_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// relay stands for the network between a client and a real registry. It can
// count, delay and lose what passes.
type relay struct {
	*httptest.Server
	proxy    *httputil.ReverseProxy
	requests journal[string]
	fault    atomic.Pointer[fault]
	// watchGate holds back the bytes of watches while it is locked.
	watchGate sync.RWMutex
}

// fault handles a request in the relay's place, or returns false to let it pass.
type fault func(http.ResponseWriter, *http.Request) bool

func newRelay(t testing.TB, target string) *relay {
	r := &relay{proxy: httputil.NewSingleHostReverseProxy(must(url.Parse(target))(t))}
	transport := &http.Transport{}
	r.proxy.Transport, r.proxy.ErrorLog = transport, log.New(io.Discard, "", 0)
	r.proxy.ModifyResponse = func(resp *http.Response) error {
		if strings.HasSuffix(resp.Request.URL.Path, "/watch") {
			resp.Body = gatedBody{resp.Body, &r.watchGate}
		}
		return nil
	}
	r.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.requests.add(req.Method + " " + req.URL.Path)
		if f := r.fault.Load(); f == nil || !(*f)(w, req) {
			r.proxy.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(func() {
		r.CloseClientConnections()
		r.Close()
		transport.CloseIdleConnections()
	})
	return r
}

func (r *relay) set(f fault) { r.fault.Store(&f) }
func (r *relay) heal()       { r.fault.Store(nil) }

// cut breaks every connection, and answers as a load balancer with no backend does.
func (r *relay) cut() {
	r.set(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, "no healthy upstream", http.StatusBadGateway)
		return true
	})
	r.CloseClientConnections()
}

// holdWatches makes watches lag until the result is called.
func (r *relay) holdWatches(t testing.TB) (resume func()) {
	r.watchGate.Lock()
	resume = sync.OnceFunc(r.watchGate.Unlock)
	t.Cleanup(resume)
	return resume
}

// count counts the requests whose "METHOD path" contains part.
func (r *relay) count(part string) (n int) {
	for _, request := range r.requests.all() {
		if strings.Contains(request, part) {
			n++
		}
	}
	return n
}

// holdFirstReply has the registry answer the first request whose path ends in
// suffix, and keeps that answer from the client until deliver is called.
func (r *relay) holdFirstReply(t testing.TB, suffix string) (answered <-chan struct{}, deliver func()) {
	got, release := make(chan struct{}), make(chan struct{})
	var taken atomic.Bool
	r.set(func(w http.ResponseWriter, req *http.Request) bool {
		if !strings.HasSuffix(req.URL.Path, suffix) || taken.Swap(true) {
			return false
		}
		reply := httptest.NewRecorder()
		r.proxy.ServeHTTP(reply, req)
		close(got)
		<-release
		w.Header().Set("Content-Type", reply.Header().Get("Content-Type"))
		w.WriteHeader(reply.Code)
		_, _ = w.Write(reply.Body.Bytes())
		return true
	})
	deliver = sync.OnceFunc(func() { close(release) })
	t.Cleanup(deliver)
	return got, deliver
}

func hang(_ http.ResponseWriter, req *http.Request) bool {
	_, _ = io.Copy(io.Discard, req.Body) // Or net/http would not notice the client leave.
	<-req.Context().Done()
	return true
}

type gatedBody struct {
	io.ReadCloser
	gate *sync.RWMutex
}

func (g gatedBody) Read(p []byte) (int, error) {
	n, err := g.ReadCloser.Read(p)
	g.gate.RLock()
	defer g.gate.RUnlock()
	return n, err
}
