package server

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"net/url"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/engine"
)

// servePprof has no tokens, so it is only for loopback, and for no web page.
func servePprof(ctx context.Context, address string, log zerolog.Logger, background *sync.WaitGroup) error {
	addr, err := net.ResolveTCPAddr("tcp", address)
	if err != nil || !addr.IP.IsLoopback() {
		return fmt.Errorf("--pprof is %q: want a loopback address, such as 127.0.0.1:6060", address)
	}
	listener, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return fmt.Errorf("--pprof: %w", err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	server := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !engine.IsLoopback((&url.URL{Host: r.Host}).Hostname()) {
			http.Error(w, "the profiler answers only to a loopback Host", http.StatusForbidden)
			return
		}
		mux.ServeHTTP(w, r)
	})}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	background.Go(func() { _ = server.Serve(listener) })
	log.Info().Str("pprof", "http://"+listener.Addr().String()+"/debug/pprof/").Msg("profiling")
	return nil
}
