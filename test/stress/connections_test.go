//go:build stress

package stress

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
	"github.com/kvregistry/kvregistry/internal/token"
)

func TestIdleStrangersLeaveTheServerItsFiles(t *testing.T) {
	tokens := filepath.Join(t.TempDir(), "tokens.yaml")
	secret, err := token.Add(tokens, api.Grant{Name: "ops", Role: api.Admin, Namespaces: []string{api.AllNamespaces}})
	testkit.Check(t, err)
	s := serveUnder(t, `ulimit -n 4096 && exec "$@"`, "--tokens", tokens, "--client-timeout", "5m")
	s.token = secret
	s.askAndLeave(10, quiet+"/watch")
	testkit.Eventually(t, "the watches are open", func() bool { return s.metric("watchers") == 10 })
	stop := s.neighbour()
	for range 4200 {
		conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
		testkit.Check(t, err)
		defer conn.Close()
	}
	testkit.Eventually(t, "the excess is shed", func() bool { return s.metric("connections_shed_total") > 200 })
	// This is enough for etcd to open a snapshot and a new log file. It comes on new connections.
	s.http.CloseIdleConnections()
	each(300, 8, func(i int) { s.put(fmt.Sprint(quiet, "/engines/p-", i%8), noise.Boot{Payload: payload(200 << 10)}) })
	stop()
	if watchers := s.metric("watchers"); watchers != 10 || strings.Contains(s.Output(), "too many open files") {
		t.Errorf("%d watches are left, and the log has:\n%s", watchers, s.LogTail(5))
	}
}

func TestOneNamespaceCannotHoldEveryConnection(t *testing.T) {
	s := serve(t, "--max-connections", "256")
	own := noise.Boot{Lease: uuid.NewString()}
	s.put(noisy+"/engines/p", own)
	s.askAndLeave(400, noisy+"/watch")
	testkit.Eventually(t, "the namespace is at its share", func() bool {
		return s.send(s.ctx, http.MethodGet, noisy+"/engines", nil).limit() == "max-connections"
	})
	s.askAndLeave(10, quiet+"/watch")
	s.neighbour()()
	s.succeed(http.MethodPost, noisy+"/leases/"+own.Lease+"/renew", nil)
	s.succeed(http.MethodPut, noisy+"/engines/p/drain", strings.NewReader(`{"reason":"it floods"}`))
	s.succeed(http.MethodDelete, noisy+"/engines/p", nil)
	if refused := s.metric(`limit_refusals_total{limit="max-connections"}`); refused == 0 || s.metric("connections") > 256 {
		t.Errorf("%d refusals, and %d connections", refused, s.metric("connections"))
	}
}

func TestALogThatNobodyReadsStopsNothing(t *testing.T) {
	for _, reader := range []string{"stalled", "gone"} {
		t.Run(reader, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "pipe")
			testkit.Check(t, syscall.Mkfifo(path, 0o600))
			pipe, err := os.OpenFile(path, os.O_RDWR, 0)
			testkit.Check(t, err)
			defer pipe.Close()
			s := serveUnder(t, fmt.Sprintf(`exec "$@" 2>%q`, path), "--log-level", "debug")
			if reader == "gone" {
				testkit.Check(t, pipe.Close())
			}
			long := noisy + "/engines/" + strings.Repeat("x", 128)
			for s.metric("log_lines_lost_total") == 0 && !t.Failed() {
				each(2000, 8, func(int) { s.send(s.ctx, http.MethodGet, long, nil) })
			}
			s.neighbour()()
			if code := s.Terminate(); code != 0 {
				t.Errorf("it exited with %d", code)
			}
			s.stopped = true
		})
	}
}
