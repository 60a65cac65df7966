package agent

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"
)

// health is what --health-listen answers from. It has only what the agent has seen
// itself, so that an outage of the registry neither restarts an engine nor stops a rollout.
type health struct {
	mu        sync.Mutex
	ready     bool
	reason    string
	hungSince time.Time
}

// update takes the worst of the engine's servers.
func (h *health) update(servers []*server) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.reason, h.hungSince = "", time.Time{}
	for _, s := range servers {
		switch {
		case s.agent.isStopping(): // A restart would cut the requests that the drain waits for.
			h.reason = shuttingDown
			continue
		case !s.health.Ready:
			h.reason = cmp.Or(s.health.Reason, "its health check does not pass")
		case s.downLink != "":
			h.reason = "the fabric interface " + s.downLink + " is down"
		}
		if !s.hungSince.IsZero() && (h.hungSince.IsZero() || s.hungSince.Before(h.hungSince)) {
			h.hungSince = s.hungSince
		}
	}
	h.ready = h.reason == ""
}

// serve answers /healthz and /readyz until stop.
func (h *health) serve(address string, hungAfter time.Duration) (stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--health-listen: %w", err)
	}
	mux := http.NewServeMux()
	route := func(path string, failure func() string) {
		mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) {
			h.mu.Lock()
			why := failure()
			h.mu.Unlock()
			if why != "" {
				http.Error(w, why, http.StatusServiceUnavailable)
				return
			}
			fmt.Fprintln(w, "ok")
		})
	}
	route("/healthz", func() string {
		if hung := time.Since(h.hungSince); !h.hungSince.IsZero() && hung >= hungAfter {
			return fmt.Sprintf("the engine has hung for %v", hung.Round(time.Second))
		}
		return ""
	})
	route("/readyz", func() string {
		if !h.ready {
			return "the engine is not ready: " + cmp.Or(h.reason, "it has not started")
		}
		return ""
	})
	server := &http.Server{Handler: mux, ReadTimeout: readTimeout}
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Close() }, nil
}
