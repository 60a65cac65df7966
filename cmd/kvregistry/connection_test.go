package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

// loopbackIdentity writes one file with a key and a certificate that is its own authority.
func loopbackIdentity(t *testing.T) string {
	public, private, err := ed25519.GenerateKey(nil)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true,
	}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	path := filepath.Join(t.TempDir(), "identity.pem")
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := errors.Join(err, certErr, keyErr, os.WriteFile(path, both, 0o600)); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestCommandsUseTokensAndMutualTLS(t *testing.T) {
	t.Parallel()
	identity, tokens := loopbackIdentity(t), filepath.Join(t.TempDir(), "tokens")
	secret, err := token.Add(tokens, api.Grant{Name: "engines", Role: api.Worker, Namespaces: []string{"team"}})
	if err != nil {
		t.Fatal(err)
	}
	sh := shellOn(t, registrytest.Start(t, registrytest.Options{TokenFile: tokens, TLSCert: identity, TLSKey: identity, TLSClientCA: identity}))
	file := rankFile(1, 0, 60, "192.0.2.1")

	sh.run(1, "ls").remarks("--ca-cert")
	sh.run(1, "ls", "--server", strings.Replace(sh.registry.URL, "https", "http", 1)).remarks("https://")
	sh = sh.with("KVREGISTRY_CA_CERT="+identity, "KVREGISTRY_CLIENT_CERT="+identity, "KVREGISTRY_CLIENT_KEY="+identity)
	sh.run(1, "watch").remarks("unauthenticated", "KVREGISTRY_TOKEN")
	sh.start(file, "register", "p", "-f", "-").wait().exited(1).remarks("unauthenticated")
	sh = sh.with("KVREGISTRY_TOKEN=" + secret + "\n")
	sh.run(1, "ls").remarks("forbidden", "-n")
	sh.start(file, "register", "p", "-f", "-", "-n", "team").await("is ready")
	sh.run(0, "describe", "p", "-n", "team").prints(`^State: +ready$`)
	sh.run(1, "evict", "p", "-n", "team").remarks("forbidden")
}
