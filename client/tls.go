package client

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"

	"github.com/kvregistry/kvregistry/internal/reload"
)

// tlsSetting returns a function that gives the configuration for one new connection, from the files as they are then.
func tlsSetting(o Options, log *slog.Logger) (func() *tls.Config, error) {
	roots := func() *x509.CertPool { return nil }
	if path := cmp.Or(o.CACert, os.Getenv("KVREGISTRY_CA_CERT")); path != "" {
		file, err := openPEM("CA certificate", parseRoots, log, path)
		if err != nil {
			return nil, err
		}
		roots = file.poll
	}
	identity := func() *tls.Certificate { return new(tls.Certificate) }
	cert := cmp.Or(o.ClientCert, os.Getenv("KVREGISTRY_CLIENT_CERT"))
	key := cmp.Or(o.ClientKey, os.Getenv("KVREGISTRY_CLIENT_KEY"))
	if (cert == "") != (key == "") {
		return nil, errors.New("mutual TLS needs both a client certificate and its key")
	}
	if cert != "" {
		file, err := openPEM("client certificate", parseKeyPair, log, cert, key)
		if err != nil {
			return nil, err
		}
		identity = func() *tls.Certificate { return new(file.poll()) }
	}
	var sessions atomic.Pointer[sessionCache]
	return func() *tls.Config {
		trusted, own, cache := roots(), identity(), sessions.Load()
		if cache == nil || cache.roots != trusted || !slices.EqualFunc(cache.chain, own.Certificate, bytes.Equal) {
			cache = &sessionCache{tls.NewLRUClientSessionCache(0), trusted, own.Certificate}
			sessions.Store(cache)
		}
		return &tls.Config{
			MinVersion: tls.VersionTLS12, RootCAs: trusted, ClientSessionCache: cache,
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own, nil },
		}
	}, nil
}

// sessionCache spares a server most of each handshake. A resumed session keeps its
// first certificates, so the cache holds only for the files that it was made with.
type sessionCache struct {
	tls.ClientSessionCache
	roots *x509.CertPool
	chain [][]byte
}

// openPEM refuses a change that ends inside a block. Go would skip that block, and use those before it.
func openPEM[T any](what string, parse func([][]byte) (T, error), log *slog.Logger, paths ...string) (loggedFile[T], error) {
	opened := false
	defer func() { opened = true }()
	return openFile(reload.Source[T]{What: what, Paths: paths, Parse: func(files [][]byte) (none T, err error) {
		if opened && slices.ContainsFunc(files, endsInsideABlock) {
			return none, errors.New("a PEM block has no end")
		}
		return parse(files)
	}}, log)
}

func endsInsideABlock(pem []byte) bool {
	return bytes.LastIndex(pem, []byte("-----BEGIN")) > bytes.LastIndex(pem, []byte("-----END"))
}

func parseRoots(files [][]byte) (*x509.CertPool, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(files[0]) {
		return nil, errors.New("the file holds no PEM certificate")
	}
	return roots, nil
}

func parseKeyPair(files [][]byte) (tls.Certificate, error) {
	return tls.X509KeyPair(files[0], files[1])
}
