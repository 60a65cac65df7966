// Package server puts a store, a registry and its API together as one process's service.
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	stdlog "log"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/token"
	"github.com/kvregistry/kvregistry/registry"
)

const (
	// loadPatience is how long a replica waits for etcd before it listens anyway, unready.
	loadPatience = 2 * time.Second
	shutdownTime = 10 * time.Second
)

// Run serves until ctx ends, then finishes the requests in flight. It calls
// listening, if that is not nil, with the server's URL. It revokes no worker's lease.
func Run(ctx context.Context, config Config, listening func(url string)) error {
	if err := config.check(); err != nil {
		return err
	}
	log := config.Log
	config.API.Log, config.Registry.Log = log, log
	ctx, cancel := context.WithCancel(ctx)
	var background sync.WaitGroup
	defer background.Wait()
	defer cancel()

	if config.TokenFile != "" {
		tokens, err := newReloader("tokens", log, func(files [][]byte) (token.Set, error) { return token.Parse(files[0]) }, config.TokenFile)
		if err != nil {
			return err
		}
		background.Go(func() { tokens.run(ctx) })
		config.API.Authenticate = func(secret string) *api.Grant { return tokens.get().Find(secret) }
	}
	listener, scheme, err := config.listen(ctx, &background)
	if err != nil {
		return err
	}
	defer listener.Close()
	config.API.Hosts = config.hosts()
	if config.Pprof != "" {
		if err := servePprof(ctx, config.Pprof, log, &background); err != nil {
			return err
		}
	}

	conn, err := config.openStore(ctx)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	defer conn.Close()
	reg := registry.Open(conn, config.Registry)
	defer reg.Close()
	var impatient <-chan time.Time
	if !conn.Embedded {
		impatient = time.After(loadPatience)
	}
	select {
	case <-reg.Loaded():
	case <-impatient:
	case err := <-reg.Failed():
		return err
	case <-ctx.Done():
		return nil
	}

	server := api.New(reg, config.API).HTTPServer()
	server.ErrorLog = stdlog.New(httpLog{log.Sample(&zerolog.BurstSampler{Burst: 10, Period: time.Second})}, "", 0)
	served := make(chan error, 1)
	background.Go(func() { served <- server.Serve(listener) })
	url := scheme + "://" + listener.Addr().String()
	if log.Info().Str("url", url).Bool("embedded_etcd", conn.Embedded).Bool("tokens", config.TokenFile != "").Msg("listening"); listening != nil {
		listening(url)
	}
	select {
	case err = <-served:
	case err = <-reg.Failed():
	case <-ctx.Done():
	}
	log.Info().Msg("shutting down")
	return errors.Join(err, shutDown(server))
}

func shutDown(server *http.Server) error {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTime)
	defer cancel()
	if server.Shutdown(ctx) != nil {
		return server.Close()
	}
	return nil
}

func (c *Config) listen(ctx context.Context, background *sync.WaitGroup) (l net.Listener, scheme string, err error) {
	// The address is resolved first, so that nothing is bound that may not be served.
	addr, err := net.ResolveTCPAddr("tcp", c.Listen)
	if err != nil {
		return nil, "", fmt.Errorf("--listen is %q: want HOST:PORT, such as 127.0.0.1:7600 (%w)", c.Listen, err)
	}
	if !addr.IP.IsLoopback() && c.TokenFile == "" && !c.Insecure {
		return nil, "", fmt.Errorf("--listen is %s, which other machines can reach, and the registry hands out memory addresses: give --tokens FILE (see `kvregistry token`), or --insecure on a network that you trust", c.Listen)
	}
	secure, err := c.listenerTLS(ctx, background)
	if err != nil {
		return nil, "", err
	}
	tcp, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return nil, "", fmt.Errorf("%w: give another --listen", err)
	}
	if secure == nil {
		return api.JoinWrites(tcp), "http", nil
	}
	return tls.NewListener(tcp, secure), "https", nil
}

// httpLog takes net/http's own complaints, such as failed TLS handshakes.
type httpLog struct{ log zerolog.Logger }

func (h httpLog) Write(line []byte) (int, error) {
	h.log.Warn().Msg(strings.TrimSpace(string(line)))
	return len(line), nil
}
