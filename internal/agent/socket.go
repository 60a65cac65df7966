package agent

import (
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"github.com/kvregistry/kvregistry/internal/agent/learn"
)

const socketVariable = "KVREGISTRY_AGENT"

// loadedWeights is model.weights for the life of one engine process, whose files may change after it has loaded them.
type loadedWeights struct {
	once sync.Once
	fact learn.Fact
	err  error
}

// of reads the checkpoint at the first call, which must come after the engine has loaded it.
func (w *loadedWeights) of(e *learn.Engine) (learn.Fact, error) {
	w.once.Do(func() { w.fact, w.err = e.Weights() })
	return w.fact, w.err
}

// serveEngine answers the engine's plug-ins on a private socket, until stop. Without a socket, path is empty.
func serveEngine(c *Config) (path string, stop func()) {
	listener, err := listenPrivately(os.TempDir(), "/tmp", "/dev/shm")
	if err != nil {
		c.Log.Warn("plug-ins cannot learn model.weights: set TMPDIR to a writable folder with a short path", "error", err)
		return "", func() {}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /weights", func(w http.ResponseWriter, r *http.Request) {
		fact, _ := c.weights.of(c.engine.Loading(r.URL.Query().Get)) // The describer reports the error.
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(map[string]string{"weights": fact.String()})
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: readTimeout}
	go func() { _ = server.Serve(listener) }()
	path = listener.Addr().String()
	return path, func() {
		_ = server.Close()
		_ = os.RemoveAll(filepath.Dir(path))
	}
}

// listenPrivately takes the first parent that is writable, and short enough for a socket's address.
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
