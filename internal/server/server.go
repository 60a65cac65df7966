// Package server puts a store, a registry and its API together as one process's service.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/registry"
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

	authenticate, err := config.authenticator(ctx, &background)
	if err != nil {
		return err
	}
	config.API.Authenticate = authenticate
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

	config.Registry.Etcd, err = config.etcd()
	if err != nil {
		return err
	}
	config.Registry.Settle = cmp.Or(config.Registry.Settle, registry.NoSettle) // The flag's 0s is no default.
	hostname, _ := os.Hostname()                                               // Without one, the address alone names the replica.
	config.Registry.Name = strings.TrimSpace(hostname + " " + listener.Addr().String())
	// Open may migrate the stored data, so all that can fail comes before it.
	reg, err := registry.Open(ctx, config.Registry)
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return withFlagAdvice(err)
	}
	defer reg.Close()
	url := scheme + "://" + listener.Addr().String()
	log.Info().Str("url", url).Bool("embedded_etcd", len(config.EtcdEndpoints) == 0).Bool("tokens", config.hasTokens()).
		Msg("listening")
	if listening != nil {
		listening(url)
	}
	served := make(chan error, 1)
	go func() { served <- api.New(reg, config.API).Serve(ctx, listener) }()
	select {
	case err := <-served:
		return err
	case err := <-reg.Failed():
		cancel()
		return errors.Join(withFlagAdvice(err), <-served)
	}
}

// withFlagAdvice names the flag that cures an error of the registry, which knows no flags.
func withFlagAdvice(err error) error {
	switch {
	case errors.Is(err, registry.ErrDataDirInUse):
		return fmt.Errorf("%w: stop it, or give another --data-dir", err)
	case errors.Is(err, registry.ErrForeignData):
		return fmt.Errorf("%w: give another --etcd-prefix", err)
	}
	return err
}

func (c *Config) listen(ctx context.Context, background *sync.WaitGroup) (l net.Listener, scheme string, err error) {
	// The address is resolved first, so that nothing is bound that may not be served.
	addr, err := net.ResolveTCPAddr("tcp", c.Listen)
	if err != nil {
		return nil, "", fmt.Errorf("--listen is %q: want HOST:PORT, such as 127.0.0.1:7600 (%w)", c.Listen, err)
	}
	if err := c.checkExposure(addr.IP); err != nil {
		return nil, "", err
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
		return tcp, "http", nil
	}
	return tls.NewListener(tcp, secure), "https", nil
}
