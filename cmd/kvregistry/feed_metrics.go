package main

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"
)

// serveFeedMetrics serves the handler until stop is called. With no address it serves nothing.
func serveFeedMetrics(address string, handler http.Handler, log *slog.Logger) (stop func(), err error) {
	if address == "" {
		return func() {}, nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics-listen is %q: %w", address, err)
	}
	server := &http.Server{Handler: handler, ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute}
	log.Info("serving /metrics and /healthz", "address", listener.Addr().String())
	go func() { _ = server.Serve(listener) }() // It retries what can be retried, and ends with Close.
	return func() { _ = server.Close() }, nil
}
