package api_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"go.uber.org/goleak"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// caller speaks plain HTTP to a real registry, as curl would.
type caller struct {
	*registrytest.Server
	t         *testing.T
	http      *http.Client
	namespace string
	header    http.Header
}

func newCaller(t *testing.T, opts registrytest.Options) caller {
	t.Helper()
	t.Parallel()
	return newLoneCaller(t, opts)
}

// newLoneCaller is for a test that keeps the process busy. Beside other tests, it would make their short leases lapse.
func newLoneCaller(t *testing.T, opts registrytest.Options) caller {
	t.Helper()
	c := caller{
		Server: registrytest.Start(t, opts), t: t, http: &http.Client{Transport: new(http.Transport)}, namespace: "default",
		header: http.Header{},
	}
	t.Cleanup(c.http.CloseIdleConnections)
	return c
}

func (c caller) with(name, value string) caller {
	c.header = c.header.Clone()
	c.header.Set(name, value)
	return c
}

func (c caller) in(namespace string) caller {
	c.namespace = namespace
	return c
}

// open takes a path inside the namespace, or from the root if it starts with a slash.
func (c caller) open(ctx context.Context, method, path string, body any) (*http.Response, error) {
	var content io.Reader
	switch body := body.(type) {
	case nil:
	case io.Reader:
		content = body
	case string:
		content = strings.NewReader(body)
	default:
		data, err := json.Marshal(body)
		if err != nil {
			return nil, err
		}
		content = bytes.NewReader(data)
	}
	if !strings.HasPrefix(path, "/") {
		path = "/v1/namespaces/" + c.namespace + "/" + path
	}
	req, err := http.NewRequestWithContext(ctx, method, c.URL+path, content)
	if err != nil {
		return nil, err
	}
	req.Header, req.Host = c.header.Clone(), c.header.Get("Host")
	return c.http.Do(req)
}

type answer struct {
	t      *testing.T
	status int
	header http.Header
	body   []byte
}

// do may be called from any goroutine.
func (c caller) do(method, path string, body any) answer {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), 3*testkit.WaitTimeout)
	defer cancel()
	resp, err := c.open(ctx, method, path, body)
	if err != nil {
		return answer{t: c.t, body: []byte(err.Error())}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		c.t.Errorf("%s %s: %v", method, path, err)
	}
	return answer{c.t, resp.StatusCode, resp.Header, data}
}

func (c caller) get(path string) answer { return c.do(http.MethodGet, path, nil) }

func (c caller) put(name string, r engine.Registration) answer {
	return c.do(http.MethodPut, "engines/"+name, r)
}

// insist is put for a burst, of which a slow machine turns some away. Those try again, as clients do.
func (c caller) insist(name string, r engine.Registration) answer {
	for deadline := time.Now().Add(10 * testkit.WaitTimeout); ; time.Sleep(100 * time.Millisecond) {
		a := c.put(name, r)
		busy := a.status == http.StatusTooManyRequests || a.status == http.StatusServiceUnavailable
		if !busy || time.Now().After(deadline) {
			return a
		}
	}
}

func (c caller) register(name string, r engine.Registration) engine.Summary {
	c.t.Helper()
	return decoded[engine.Registered](c.put(name, r)).Engine
}

func (c caller) renew(r engine.Registration) answer {
	return c.do(http.MethodPost, "leases/"+r.Lease+"/renew", nil)
}

func (c caller) release(r engine.Registration, reason string) {
	c.t.Helper()
	c.do(http.MethodDelete, "leases/"+r.Lease+"?reason="+reason, nil).is(http.StatusNoContent)
}

func (c caller) summary(name string) engine.Summary {
	c.t.Helper()
	return decoded[engine.Summary](c.get("engines/" + name))
}

func (c caller) lookup(name, query string) engine.Lookup {
	c.t.Helper()
	return decoded[engine.Lookup](c.get("engines/" + name + "/workers?" + query))
}

func (c caller) status() engine.Status {
	c.t.Helper()
	return decoded[engine.Status](c.get("/v1/status"))
}

// names lists engines, joined by spaces.
func (c caller) names(query string) string {
	c.t.Helper()
	var names []string
	for _, e := range decoded[engine.List](c.get("engines?" + query)).Engines {
		names = append(names, e.Name)
	}
	return strings.Join(names, " ")
}

func (a answer) is(status int) answer {
	a.t.Helper()
	if a.status != status {
		a.t.Fatalf("got %d, want %d: %.600s", a.status, status, a.body)
	}
	return a
}

// refused checks a problem document, and that its detail mentions each phrase.
func (a answer) refused(status int, code engine.Code, mentions ...string) engine.Error {
	a.t.Helper()
	var e engine.Error
	if err := json.Unmarshal(a.is(status).body, &e); err != nil || e.Code != code ||
		a.header.Get("Content-Type") != "application/problem+json" {
		a.t.Fatalf("want a problem with code %s, got %.600s", code, a.body)
	}
	for _, phrase := range mentions {
		if !strings.Contains(e.Detail, phrase) {
			a.t.Errorf("the detail lacks %q: %s", phrase, e.Detail)
		}
	}
	return e
}

func decoded[T any](a answer) (v T) {
	a.t.Helper()
	if err := json.Unmarshal(a.is(http.StatusOK).body, &v); err != nil {
		a.t.Fatalf("%v: %.600s", err, a.body)
	}
	return v
}

func same[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// newBoot is a prefill engine whose one lease holds all its TP ranks. Rank n has the address base+n.
func newBoot(tp int, base engine.Address) engine.Registration {
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: engine.MaxTTL, Spec: engine.Spec{
		Role: engine.Prefill, Connector: engine.NIXL, Model: engine.Model{Name: "org/model", Layers: 36, KVHeads: 8},
		Parallel: engine.Parallel{TP: tp},
	}}
	for n := range tp {
		r.Workers = append(r.Workers, engine.Worker{
			Rank: engine.Rank{TP: n}, Host: fmt.Sprintf("node-%d.example", n), Ports: map[string]int{"side_channel": 5600 + n},
			EngineID: "id-" + r.BootID, KVBaseAddrs: []engine.Address{base + engine.Address(n)},
		})
	}
	return r
}

func newDecoder(tp int) engine.Registration {
	r := newBoot(tp, 0xd000)
	r.Role = engine.Decode
	return r
}

// process is the share of a boot that one process registers under its own lease.
func process(boot engine.Registration, ranks ...int) engine.Registration {
	all := boot.Workers
	boot.Lease, boot.Workers = uuid.NewString(), nil
	for _, n := range ranks {
		boot.Workers = append(boot.Workers, all[n])
	}
	return boot
}

// watched is an open watch.
type watched struct {
	t        *testing.T
	snapshot engine.List
	events   chan [2]string
	// err is set when events is closed.
	err error
}

func (c caller) watch(query string) *watched {
	c.t.Helper()
	return c.stream(http.MethodGet, query, nil)
}

func (c caller) follow(query string, subscription engine.Subscription) *watched {
	c.t.Helper()
	return c.stream(http.MethodPost, query, subscription)
}

func (c caller) stream(method, query string, body any) *watched {
	c.t.Helper()
	resp, err := c.open(c.t.Context(), method, "watch?"+query, body)
	if err != nil || resp.StatusCode != http.StatusOK {
		c.t.Fatalf("watching: %v %v", resp, err)
	}
	w := &watched{t: c.t, events: make(chan [2]string, 10000)}
	go func() {
		defer resp.Body.Close()
		defer close(w.events)
		lines, name := bufio.NewScanner(resp.Body), ""
		lines.Buffer(nil, 64<<20)
		for lines.Scan() {
			if field, value, _ := strings.Cut(lines.Text(), ": "); field == "event" {
				name = value
			} else if field == "data" {
				w.events <- [2]string{name, value}
			}
		}
		w.err = lines.Err()
	}()
	same(c.t, "the first event", w.next(&w.snapshot, true), engine.EventSnapshot)
	return w
}

func (w *watched) next(into any, bookmarks bool) string {
	w.t.Helper()
	for timeout := time.After(testkit.WaitTimeout); ; {
		select {
		case event, ok := <-w.events:
			if !ok {
				w.t.Fatalf("the watch ended: %v", w.err)
			}
			if event[0] == engine.EventBookmark && !bookmarks {
				continue
			}
			if err := json.Unmarshal([]byte(event[1]), into); err != nil {
				w.t.Fatal(err)
			}
			return event[0]
		case <-timeout:
			w.t.Fatal("no event came")
		}
	}
}

// expect checks that the next change is the given boot in the given state, such as "down/expired".
func (w *watched) expect(boot engine.Registration, state string) (s engine.Summary) {
	w.t.Helper()
	name := w.next(&s, false)
	same(w.t, "the event", s.BootID+" "+strings.TrimSuffix(string(s.State)+"/"+s.Reason, "/"), boot.BootID+" "+state)
	same(w.t, "whether the event is named down", name == engine.EventDown, s.State == engine.Down)
	return s
}

// quiet proves that no change is pending, by making one and seeing it come first.
func (c caller) quiet(w *watched) {
	c.t.Helper()
	marker := newBoot(1, 1)
	c.register("marker-"+marker.BootID, marker)
	w.expect(marker, "ready")
}

// end waits for the stream to end, and returns how.
func (w *watched) end() error {
	w.t.Helper()
	for timeout := time.After(testkit.WaitTimeout); ; {
		select {
		case _, ok := <-w.events:
			if !ok {
				return w.err
			}
		case <-timeout:
			w.t.Fatal("the watch did not end")
		}
	}
}

// beat renews the leases until the returned function is called, or the test ends.
func (c caller) beat(leases ...engine.Registration) (stop func()) {
	ctx, cancel := context.WithCancel(c.t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for ctx.Err() == nil {
			for _, r := range leases {
				c.renew(r)
			}
			time.Sleep(200 * time.Millisecond)
		}
	}()
	stop = func() { cancel(); <-done }
	c.t.Cleanup(stop)
	return stop
}

// metric returns a series's value, or "" if there is none.
func (c caller) metric(series string) string {
	c.t.Helper()
	for line := range strings.Lines(string(c.get("/metrics").is(http.StatusOK).body)) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// later makes a request in the background, and returns once the server has it waiting.
func (c caller) later(path string) <-chan answer {
	c.t.Helper()
	before, result := c.metric("kvregistry_waiting_lookups"), make(chan answer, 1)
	go func() { result <- c.get(path) }()
	testkit.Eventually(c.t, "the lookup waits", func() bool { return c.metric("kvregistry_waiting_lookups") != before })
	return result
}
