package agent

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
)

const (
	rendezvousRetry = 500 * time.Millisecond
	maxNodes        = 4096
)

func rendezvousPath(namespace, name string) string { return "/boot/" + namespace + "/" + name }

// serveBootID tells the other nodes of an engine their boot id, for schedulers that
// cannot give all nodes one fresh UUID at each start. The registry is not involved,
// so its outage cannot hold up the engine.
func serveBootID(c *Config, namespace, bootID string) (stop func(), err error) {
	host, port, _ := net.SplitHostPort(c.Rendezvous)
	if _, err := netip.ParseAddr(host); err != nil && !engine.IsLoopback(host) {
		host = "" // A pod's own name may not resolve yet.
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, fmt.Errorf("--rendezvous: node 0 must be able to listen there: %w", err)
	}
	var askers sync.Map // The first agent to ask, by node rank. A second one has restarted, and needs a new boot.
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+rendezvousPath(namespace, c.Name), func(w http.ResponseWriter, r *http.Request) {
		node, _ := strconv.Atoi(r.FormValue("node"))
		asker, err := uuid.Parse(r.FormValue("asker"))
		if err != nil || node < 1 || node >= maxNodes {
			http.Error(w, "want a node and an asker", http.StatusBadRequest)
		} else if first, _ := askers.LoadOrStore(node, asker); first != asker {
			http.Error(w, "this boot has already had that node, so node 0 must restart too", http.StatusConflict)
		} else {
			_, _ = io.WriteString(w, bootID)
		}
	})
	server := &http.Server{Handler: mux, ReadTimeout: readTimeout}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) })
	return func() {
		_ = server.Close()
		serving.Wait()
	}, nil
}

// awaitBootID asks node 0 until it answers, or a signal says to stop.
func awaitBootID(c *Config, namespace string, signals <-chan os.Signal) (bootID string, by syscall.Signal) {
	query := url.Values{"node": {strconv.Itoa(c.NodeRank)}, "asker": {uuid.NewString()}}
	u := url.URL{Scheme: "http", Host: c.Rendezvous, Path: rendezvousPath(namespace, c.Name), RawQuery: query.Encode()}
	for logged := (time.Time{}); ; {
		bootID, err := askBootID(u.String())
		if err == nil {
			return bootID, 0
		}
		if time.Since(logged) > 30*time.Second {
			logged = time.Now()
			c.Log.Info("waiting for the boot id from node 0", "error", err)
		}
		select {
		case sig := <-signals:
			if sig != syscall.SIGWINCH && sig != syscall.SIGCONT {
				return "", sig.(syscall.Signal)
			}
		case <-time.After(rendezvousRetry):
		}
	}
}

func askBootID(url string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), readTimeout)
	defer cancel()
	status, body, err := probe.Server{Base: url}.Request(ctx, "")
	if err != nil {
		return "", err
	}
	if status != http.StatusOK {
		return "", fmt.Errorf("node 0 answered %d %.100q", status, body)
	}
	return engine.ParseUUID("node 0's answer", string(body))
}
