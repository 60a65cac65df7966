// Package registrytest starts real registries, on real etcd, for tests.
package registrytest

import (
	"bytes"
	"cmp"
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/internal/server"
)

// Options are the server's own. The zero value is an embedded etcd in a
// temporary directory, on a free port, and settled from the start.
type Options = server.Config

// Server is a registry inside the test's process. It stops when the test ends.
type Server struct {
	URL string

	t      testing.TB
	config Options
	log    logBuffer
	stop   func()
}

// Start returns once the server listens.
func Start(t testing.TB, opts Options) *Server {
	t.Helper()
	s := &Server{t: t, config: opts, stop: func() {}}
	s.config.Listen = cmp.Or(opts.Listen, "127.0.0.1:0")
	if opts.Registry.DataDir == "" {
		s.config.Registry.DataDir = t.TempDir()
	}
	s.config.Log = zerolog.New(&s.log).With().Timestamp().Logger()
	t.Cleanup(func() {
		s.Stop()
		s.log.showOnFailure(t)
	})
	s.Restart()
	return s
}

// Stop shuts the server down as SIGTERM does. Stopping twice does nothing.
func (s *Server) Stop() { s.stop() }

// Restart stops the server if it runs, and starts it on the same address and data.
func (s *Server) Restart() {
	s.t.Helper()
	s.Stop()
	ctx, cancel := context.WithCancel(context.Background())
	listening, ended := make(chan string, 1), make(chan error, 1)
	go func(config Options) { ended <- server.Run(ctx, config, func(url string) { listening <- url }) }(s.config)
	select {
	case url := <-listening:
		if s.URL == "" {
			s.URL = url
			_, s.config.Listen, _ = strings.Cut(url, "://")
		}
	case err := <-ended:
		cancel()
		s.t.Fatalf("starting the registry: %v", err)
	}
	s.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			s.t.Errorf("the registry ended with: %v", err)
		}
	})
}

// Log returns all that the server has logged, at debug level.
func (s *Server) Log() string { return s.log.String() }

type logBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.buf.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.buf.String()
}

func (l *logBuffer) showOnFailure(t testing.TB) {
	if !t.Failed() {
		return
	}
	var lines []string
	for line := range strings.Lines(l.String()) {
		if !strings.Contains(line, `"level":"debug"`) {
			lines = append(lines, line)
		}
	}
	t.Log("the end of the registry's log:\n" + strings.Join(lines[max(len(lines)-30, 0):], ""))
}
