package testkit

import (
	"bytes"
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

// HTTPProxy is a Proxy that also reads the requests, so that it can count them,
// answer them itself, or hold back their replies.
type HTTPProxy struct {
	*Proxy
	URL string
	// Upstream passes a request to the target.
	Upstream http.Handler

	t     testing.TB
	fault atomic.Pointer[Fault]
	// watchGate holds back the bytes of watches while it is locked.
	watchGate sync.RWMutex
	requests  []string // Guarded by Proxy.mu.
}

// Fault handles a request in the target's place, or returns false to let it pass.
type Fault func(http.ResponseWriter, *http.Request) bool

// NewHTTPProxy forwards to the target's URL until the test ends.
func NewHTTPProxy(t testing.TB, target string) *HTTPProxy {
	t.Helper()
	parsed, err := url.Parse(target)
	Check(t, err)
	upstream, transport := httputil.NewSingleHostReverseProxy(parsed), &http.Transport{}
	p := &HTTPProxy{Upstream: upstream, t: t}
	upstream.Transport, upstream.ErrorLog = transport, log.New(io.Discard, "", 0)
	upstream.ModifyResponse = func(resp *http.Response) error {
		if strings.HasSuffix(resp.Request.URL.Path, "/watch") {
			resp.Body = gatedBody{resp.Body, &p.watchGate}
		}
		return nil
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(p.handle))
	p.Proxy, err = NewProxy(server.Listener.Addr().String())
	Check(t, err)
	p.URL = "http://" + p.Addr
	server.Start()
	t.Cleanup(func() {
		p.Close()
		server.Close()
		transport.CloseIdleConnections()
	})
	return p
}

func (p *HTTPProxy) handle(w http.ResponseWriter, req *http.Request) {
	p.change(func() { p.requests = append(p.requests, req.Method+" "+req.URL.Path) })
	if strings.HasSuffix(req.URL.Path, "/watch") {
		// net/http closes a body at the reply's first byte, which would break a stream whose body the proxy is still reading.
		body, _ := io.ReadAll(req.Body)
		req.Body = io.NopCloser(bytes.NewReader(body))
	}
	if fault := p.fault.Load(); fault == nil || !(*fault)(w, req) {
		p.Upstream.ServeHTTP(w, req)
	}
}

// Set gives each request to the fault first, until Heal.
func (p *HTTPProxy) Set(fault Fault) { p.fault.Store(&fault) }

// Heal ends the fault of Set, and those of the connections.
func (p *HTTPProxy) Heal() {
	p.fault.Store(nil)
	p.Proxy.Heal()
}

// Cut breaks every connection, and answers as a load balancer with no backend does, until Heal.
func (p *HTTPProxy) Cut() {
	p.Set(func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, "no healthy upstream", http.StatusBadGateway)
		return true
	})
	p.CloseClientConnections()
}

// Count counts the requests whose "METHOD path" contains part.
func (p *HTTPProxy) Count(part string) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, request := range p.requests {
		if strings.Contains(request, part) {
			n++
		}
	}
	return n
}

// HoldWatches makes watches lag until resume is called.
func (p *HTTPProxy) HoldWatches() (resume func()) {
	p.watchGate.Lock()
	resume = sync.OnceFunc(p.watchGate.Unlock)
	p.t.Cleanup(resume)
	return resume
}

// HoldFirstReply has the target answer the first request whose path ends in
// suffix, and keeps that answer from the client until deliver is called.
func (p *HTTPProxy) HoldFirstReply(suffix string) (answered <-chan struct{}, deliver func()) {
	got, release := make(chan struct{}), make(chan struct{})
	var taken atomic.Bool
	p.Set(func(w http.ResponseWriter, req *http.Request) bool {
		if !strings.HasSuffix(req.URL.Path, suffix) || taken.Swap(true) {
			return false
		}
		reply := httptest.NewRecorder()
		p.Upstream.ServeHTTP(reply, req)
		close(got)
		<-release
		w.Header().Set("Content-Type", reply.Header().Get("Content-Type"))
		w.WriteHeader(reply.Code)
		_, _ = w.Write(reply.Body.Bytes())
		return true
	})
	deliver = sync.OnceFunc(func() { close(release) })
	p.t.Cleanup(deliver)
	return got, deliver
}

// Hang is the Fault that never answers.
func Hang(_ http.ResponseWriter, req *http.Request) bool {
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
