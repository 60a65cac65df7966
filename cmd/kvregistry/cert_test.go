package main

import (
	"path/filepath"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// Python's checks are strict by default from 3.13.
const strictPython = `
import socket, ssl, sys, urllib.parse
url, context = urllib.parse.urlsplit(sys.argv[1]), ssl.create_default_context(cafile=sys.argv[2])
context.verify_flags |= ssl.VERIFY_X509_STRICT
context.wrap_socket(socket.create_connection((url.hostname, url.port)), server_hostname="registry.example").close()
`

func TestACertificateFromTheCommandServesAndIsRenewedInPlace(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	ca, operator := filepath.Join(dir, "ca.crt"), &shell{T: t}
	operator.run(0, "cert", "--dir", dir, "192.0.2.10", "--expires", "1d").prints(`for localhost, .*192\.0\.2\.10`, ca)
	registry := registrytest.Serve(t, "--tls-cert", filepath.Join(dir, "tls.crt"), "--tls-key", filepath.Join(dir, "tls.key"))
	registry.Await("renew --tls-cert")
	operator.run(1, "ls", "--server", registry.URL).remarks("--ca-cert")
	operator.run(0, "ls", "--server", registry.URL, "--ca-cert", ca)

	connect := func() int { return testkit.Run(t, nil, "python3", "-c", strictPython, registry.URL, ca).Wait() }
	if connect() == 0 {
		t.Error("the certificate is good for a name that was not given")
	}
	operator.run(0, "cert", "--dir", dir, "registry.example")
	registry.Await("reloaded the certificates")
	if connect() != 0 {
		t.Error("Python refuses the renewed certificate")
	}
}
