package server

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/internal/reload"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// renewalNotice is how long before its end a certificate is warned of. cert-manager renews earlier by default.
const renewalNotice = 21 * 24 * time.Hour

// listenerTLS returns nil when the server speaks plain HTTP.
func (c *Config) listenerTLS(ctx context.Context, background *sync.WaitGroup) (*tls.Config, error) {
	if c.TLSCert == "" {
		return nil, nil
	}
	paths := []string{c.TLSCert, c.TLSKey}
	if c.TLSClientCA != "" {
		paths = append(paths, c.TLSClientCA)
	}
	current, err := keepReloaded(ctx, background, c.Log, reload.Source[*tls.Config]{What: "certificates", Paths: paths, Parse: parseTLS})
	if err != nil {
		return nil, err
	}
	background.Go(func() {
		for again := true; again; again = retry.Sleep(ctx, time.Hour) {
			if end := current.Get().Certificates[0].Leaf.NotAfter; time.Until(end) < renewalNotice {
				c.Log.Warn().Time("expires", end).Msg("renew --tls-cert, as with `kvregistry cert`: clients refuse it once it has expired")
			}
		}
	})
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return current.Get(), nil }}, nil
}

// parseTLS offers only HTTP/1.1. Under HTTP/2 a client's renewals would share
// one connection, and its flow control, with a large lookup or a stalled watch.
func parseTLS(files [][]byte) (*tls.Config, error) {
	certificate, err := tls.X509KeyPair(files[0], files[1])
	if err != nil {
		return nil, err
	}
	config := &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}}
	if len(files) > 2 {
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		if !config.ClientCAs.AppendCertsFromPEM(files[2]) {
			return nil, errors.New("--tls-client-ca holds no PEM certificate")
		}
	}
	return config, nil
}
