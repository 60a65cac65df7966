//go:build stress

// Package stress puts real servers under the loads that could take them down for
// every tenant. The tests run one at a time, each under a cap on memory and time.
package stress

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const (
	mib       = 1 << 20
	memoryCap = 2048 * mib
	// timeCap ends a test that hangs. It allows for a slow machine, and asserts no speed.
	timeCap = 6 * time.Minute

	noisy = "/v1/namespaces/noisy"
	quiet = "/v1/namespaces/quiet"
)

// server is `kvregistry serve`, which is killed if it passes a cap.
type server struct {
	*testing.T
	*testkit.Child
	url, dir, token string
	ctx             context.Context
	http            *http.Client
	// stopped is set by a test that ends the server itself.
	stopped bool
}

func serve(t *testing.T, flags ...string) *server { return serveUnder(t, `exec "$@"`, flags...) }

// serveUnder has a shell script start the server.
func serveUnder(t *testing.T, script string, flags ...string) *server {
	s := &server{T: t, dir: t.TempDir(), http: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}}
	address := testkit.FreeAddress(t)
	s.url = "http://" + address
	s.Child = testkit.Run(t, nil, append([]string{"sh", "-c", script, "sh", registrytest.Binary(t), "serve", "--listen", address, "--data-dir", s.dir, "--settle", "0s"}, flags...)...)
	ctx, cancel := context.WithTimeout(context.Background(), timeCap)
	s.ctx = ctx
	var capping sync.WaitGroup
	capping.Go(func() {
		for within := true; within; {
			within = retry.Sleep(ctx, 50*time.Millisecond) && s.memory("VmRSS") < memoryCap
		}
		if !errors.Is(ctx.Err(), context.Canceled) {
			t.Errorf("the server passed a cap, with %d MiB", s.memory("VmRSS")/mib)
			s.Kill()
		}
	})
	t.Cleanup(func() {
		cancel()
		capping.Wait()
		s.http.CloseIdleConnections()
		if err := s.Crashed(); err != nil && !s.stopped {
			t.Error(err)
		}
	})
	testkit.Check(t, s.Until(ctx, func(ctx context.Context) error { _, err := testkit.Get(ctx, s.url+"/readyz"); return err }))
	return s
}

// memory returns a field of the process's status, in bytes.
func (s *server) memory(field string) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.PID()))
	match := regexp.MustCompile(field + `:\s+(\d+) kB`).FindSubmatch(status)
	if match == nil {
		return 0
	}
	kib, _ := strconv.Atoi(string(match[1]))
	return kib << 10
}

type reply struct {
	status int
	body   string
}

// limit is the flag that a refusal names.
func (r reply) limit() string {
	var e engine.Error
	_ = json.Unmarshal([]byte(r.body), &e)
	return string(e.Limit)
}

func (s *server) send(ctx context.Context, method, path string, body io.Reader) reply {
	req, _ := http.NewRequestWithContext(ctx, method, s.url+path, body)
	req.Header.Set("Authorization", "Bearer "+s.token)
	req.Header["Idempotency-Key"] = nil // As the clients do, for a connection that was closed while idle.
	resp, err := s.http.Do(req)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, string(text)}
}

// succeed may be called from any goroutine.
func (s *server) succeed(method, path string, body io.Reader) string {
	s.Helper()
	r := s.send(s.ctx, method, path, body)
	if r.status/100 != 2 {
		s.Errorf("%s %s: %d %.400s", method, path, r.status, r.body)
	}
	return r.body
}

func (s *server) put(path string, b noise.Boot) string {
	s.Helper()
	return s.succeed(http.MethodPut, path, b.Body())
}

// putWithRetries tries again while it is told to, as the clients do.
func (s *server) putWithRetries(path string, b noise.Boot) reply {
	b.Lease = uuid.NewString()
	for {
		r := s.send(s.ctx, http.MethodPut, path, b.Body())
		if r.status == http.StatusOK {
			return r
		}
		if r.status != http.StatusTooManyRequests && r.status != http.StatusInsufficientStorage || !retry.Sleep(s.ctx, 100*time.Millisecond) {
			s.Errorf("PUT %s: %d %.400s", path, r.status, r.body)
			return r
		}
	}
}

func (s *server) metric(series string) int {
	s.Helper()
	for line := range strings.Lines(s.succeed(http.MethodGet, "/metrics", nil)) {
		if value, ok := strings.CutPrefix(line, "kvregistry_"+series+" "); ok {
			n, _ := strconv.ParseFloat(strings.TrimSpace(value), 64)
			return int(n)
		}
	}
	return 0
}

// neighbour has the quiet namespace restart, look up, drain and crash an engine of 1 MiB, over
// and over, until stop is called. Any refusal fails the test.
func (s *server) neighbour() (stop func()) {
	ctx, cancel := context.WithCancel(s.ctx)
	var running sync.WaitGroup
	data := payload(mib)
	running.Go(func() {
		for more := true; more && !s.Failed(); more = retry.Sleep(ctx, 100*time.Millisecond) {
			b := noise.Boot{Lease: uuid.NewString(), Payload: data}
			s.put(quiet+"/engines/p", noise.Boot{})
			s.put(quiet+"/engines/p", b)
			s.succeed(http.MethodPost, quiet+"/leases/"+b.Lease+"/renew", nil)
			s.succeed(http.MethodGet, quiet+"/engines/p/workers", nil)
			s.succeed(http.MethodPut, quiet+"/engines/p/drain", nil)
			s.succeed(http.MethodDelete, quiet+"/leases/"+b.Lease+"?reason=crashed", nil)
		}
	})
	stop = func() { cancel(); running.Wait() }
	s.Cleanup(stop)
	return stop
}

// ethernet dials with a network's segment size. With loopback's, the kernel would take
// megabytes of each unread reply off the server's hands.
var ethernet = &net.Dialer{Control: func(_, _ string, conn syscall.RawConn) error {
	var err error
	controlErr := conn.Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, 1460) })
	return errors.Join(controlErr, err)
}}

// askAndLeave opens connections that ask for a path, and never read the reply.
func (s *server) askAndLeave(connections int, path string) (hangUp func()) {
	var closers []io.Closer
	for range connections {
		conn, err := noise.Ask(ethernet, s.url, s.token, path)
		testkit.Check(s.T, err)
		closers = append(closers, conn)
	}
	hangUp = func() {
		for _, conn := range closers {
			_ = conn.Close()
		}
	}
	s.Cleanup(hangUp)
	return hangUp
}

// onDisk is the size of the data directory.
func (s *server) onDisk() (bytes int) {
	_ = filepath.WalkDir(s.dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			if info, err := entry.Info(); err == nil {
				bytes += int(info.Size())
			}
		}
		return nil
	})
	return bytes
}

func payload(bytes int) string { return base64.StdEncoding.EncodeToString(make([]byte, bytes)) }

func each(times, atOnce int, do func(i int)) {
	var running errgroup.Group
	running.SetLimit(atOnce)
	for i := range times {
		running.Go(func() error { do(i); return nil })
	}
	_ = running.Wait()
}

func atMost(t *testing.T, what string, got, most int) {
	t.Helper()
	t.Logf("%s: %.1f MiB, of at most %d", what, float64(got)/mib, most/mib)
	if got > most {
		t.Errorf("%s is too much", what)
	}
}
