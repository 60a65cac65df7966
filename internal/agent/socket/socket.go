// Package socket is the agent's side of its engine's plug-ins. On a Unix socket that only the
// agent's user can open, they report their facts and ranks, learn their boot, and ask for peers.
//
//	POST /report  a stream of Report values, each replacing the last. They count until the connection closes
//	GET  /boot    waits until the agent has announced the caller's boot
//	     /v1/...  the registry's own watch and lookups, answered from one watch and one cache for the node
package socket

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// Variable names the socket in the engine's environment.
const Variable = "KVREGISTRY_AGENT"

// Server serves one engine. It is safe for concurrent use.
type Server struct {
	*reports
	*announcements
	peers   *peers
	changed signal
	path    string
	http    *http.Server
	// requests is locked for reading by each request, so that Close can wait for them.
	requests sync.RWMutex
	closing  sync.Once
}

// New returns a Server without a socket, for an agent whose engine has no plug-ins.
func New(c *client.Client) *Server { return newServer(c, time.Hour) }

func newServer(c *client.Client, dialInterval time.Duration) *Server {
	changed := make(signal, 1)
	return &Server{reports: newReports(changed), announcements: newAnnouncements(), peers: newPeers(c, changed, dialInterval),
		changed: changed}
}

// Listen opens the socket and serves it. The registry is not dialled until a plug-in asks for peers, or Follow is called.
// The peers that ranks are given are dialled at each dialInterval.
func Listen(c *client.Client, log *slog.Logger, dialInterval time.Duration) (*Server, error) {
	listener, err := listenPrivately(os.TempDir(), "/tmp", "/dev/shm")
	if err != nil {
		return nil, fmt.Errorf("no socket for the plug-ins: set TMPDIR to a writable folder with a short path: %w", err)
	}
	s := newServer(c, dialInterval)
	s.path = listener.Addr().String()
	const ns = "/v1/namespaces/{namespace}" // The agent's own namespace counts, whichever the caller names.
	mux := http.NewServeMux()
	for pattern, handle := range map[string]func(http.ResponseWriter, *http.Request) error{
		"POST /report":                          s.receive,
		"GET /boot":                             s.tell,
		"POST " + ns + "/watch":                 s.peers.watch,
		"POST " + ns + "/subscriptions/{id}":    s.peers.subscribe,
		"GET " + ns + "/engines":                s.peers.list,
		"GET " + ns + "/engines/{name}/workers": s.peers.lookup,
		"GET " + ns + "/handshake":              s.peers.handshake,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if !s.requests.TryRLock() {
				panic(http.ErrAbortHandler)
			}
			defer s.requests.RUnlock()
			if err := handle(w, r); err != nil {
				refuse(w, err)
			}
		})
	}
	// No timeout is set: a rank may keep the GIL for any time, in the middle of a request.
	s.http = &http.Server{Handler: mux, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn)}
	go func() { _ = s.http.Serve(listener) }()
	return s, nil
}

// Path is the value of Variable.
func (s *Server) Path() string { return s.path }

// Changed receives when Reported, Followed or Unreachable may have changed.
func (s *Server) Changed() <-chan struct{} { return s.changed }

// Close ends all requests and the watch, and removes the socket.
func (s *Server) Close() {
	s.closing.Do(func() {
		if s.path != "" {
			_ = s.http.Close()
			_ = os.RemoveAll(filepath.Dir(s.path))
		}
		s.requests.Lock() // For good, so that no late request opens a watch.
		s.peers.close()
	})
}

// signal wakes one receiver, however often it was fired.
type signal chan struct{}

func (s signal) fire() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// listenPrivately listens in a new folder of mode 0700, under the first parent that
// is writable and leaves the path short enough for a socket's address.
func listenPrivately(parents ...string) (net.Listener, error) {
	var failures error
	for _, parent := range parents {
		parent, _ = filepath.Abs(parent) // The engine may change its directory.
		folder, err := os.MkdirTemp(parent, "kvregistry-")
		if err == nil {
			var listener net.Listener
			listener, err = net.Listen("unix", filepath.Join(folder, "agent.sock"))
			if err == nil {
				return listener, nil
			}
			_ = os.Remove(folder)
		}
		failures = errors.Join(failures, err)
	}
	return nil, failures
}

func reply(w http.ResponseWriter, v any) error {
	w.Header().Set("Content-Type", "application/json")
	_ = json.MarshalWrite(w, v) // A caller that has left needs no error.
	return nil
}

// refuse writes a problem document. A client goes by its code, and not by the status.
func refuse(w http.ResponseWriter, err error) {
	problem, ok := errors.AsType[*engine.Error](err)
	if !ok {
		problem = engine.Errorf(engine.CodeUnavailable, "%v", err)
	}
	status := http.StatusConflict
	if problem.Code == engine.CodeUnavailable {
		status = http.StatusServiceUnavailable
	}
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(status)
	_ = json.MarshalWrite(w, problem)
}
