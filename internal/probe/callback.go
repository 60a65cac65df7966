package probe

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"net"
	"net/http"
	"net/url"
)

// callback takes the one post with which an ascend-layerwise decoder asks for its prefill leg.
type callback struct {
	host, url string
	posted    chan object
	server    http.Server
}

// listenForCallback listens on the address from which this machine reaches the engine, under a path that nobody can guess.
func listenForCallback(ctx context.Context, endpoint string) (*callback, error) {
	to, err := url.Parse(endpoint)
	if err != nil {
		return nil, err
	}
	// A UDP socket sends nothing by connecting.
	route, err := (&net.Dialer{}).DialContext(ctx, "udp", net.JoinHostPort(to.Hostname(), cmp.Or(to.Port(), "80")))
	if err != nil {
		return nil, err
	}
	defer route.Close()
	host, _, _ := net.SplitHostPort(route.LocalAddr().String())
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	path, mux := "/"+rand.Text(), http.NewServeMux()
	c := &callback{host: host, url: "http://" + listener.Addr().String() + path, posted: make(chan object, 1)}
	mux.HandleFunc("POST "+path, c.take)
	c.server.Handler, c.server.ReadTimeout = mux, greetTimeout
	go func() { _ = c.server.Serve(listener) }()
	return c, nil
}

func (c *callback) take(w http.ResponseWriter, r *http.Request) {
	var params object
	decoder := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReplyBytes))
	decoder.UseNumber()
	if err := decoder.Decode(&params); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	select {
	case c.posted <- params:
	default: // A repeat.
	}
}

func (c *callback) close() { _ = c.server.Close() }
