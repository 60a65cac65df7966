package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

func TestCommandsUseTokensAndMutualTLS(t *testing.T) {
	t.Parallel()
	authority, tokens := registrytest.NewAuthority(t), filepath.Join(t.TempDir(), "tokens")
	cert, key := authority.Issue("loopback")
	secret, err := token.Add(tokens, api.Grant{Name: "engines", Role: api.Worker, Namespaces: []string{"team"}})
	testkit.Check(t, err)
	sh := shellOn(t, registrytest.Start(t, registrytest.Options{TokenFile: tokens, TLSCert: cert, TLSKey: key, TLSClientCA: authority.File}))
	file := rankFile(1, 0, 60, "192.0.2.1")

	sh.run(1, "ls").remarks("--ca-cert")
	sh.run(1, "ls", "--server", strings.Replace(sh.registry.URL, "https", "http", 1)).remarks("http:// or https://")
	sh = sh.with("KVREGISTRY_CA_CERT="+authority.File, "KVREGISTRY_CLIENT_CERT="+cert, "KVREGISTRY_CLIENT_KEY="+key)
	sh.run(1, "watch").remarks("unauthenticated", "KVREGISTRY_TOKEN")
	sh.start(file, "register", "p", "-f", "-").wait().exited(1).remarks("unauthenticated")
	sh = sh.with("KVREGISTRY_TOKEN=" + secret + "\n")
	sh.run(1, "ls").remarks("forbidden", "-n")
	sh.start(file, "register", "p", "-f", "-", "-n", "team").await("is ready")
	sh.run(0, "describe", "p", "-n", "team").prints(`^State: +ready$`)
	sh.run(1, "evict", "p", "-n", "team").remarks("forbidden")
}

func TestAdviceFollowsTheCause(t *testing.T) {
	t.Parallel()
	// A stand-in for a replica without etcd. No word of its refusal decides the advice.
	replica := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/problem+json")
		w.WriteHeader(http.StatusServiceUnavailable)
		_, _ = io.WriteString(w, `{"code": "unavailable", "detail": "tls: bad certificate"}`)
	}))
	defer replica.Close()
	sh, closed := shellOn(t, registrytest.Start(t, registrytest.Options{})), testkit.Address(testkit.FreePort(t))
	sh.run(1, "ls", "--server", closed).remarks("Point --server")
	sh.run(1, "ls", "--server", closed+","+replica.URL).remarks("kvregistry status")
	sh.run(1, "ls", "--server", strings.Replace(sh.registry.URL, "http", "https", 1)).remarks("http:// or https://")
}
