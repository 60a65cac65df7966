package server_test

import (
	"encoding/json"
	"encoding/pem"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
	"github.com/kvregistry/kvregistry/internal/token/serviceaccount/issuertest"
)

// kubernetes is a stand-in for an API server, and the files of a registry's pod.
type kubernetes struct {
	*issuertest.Issuer
	*httptest.Server
	t        *testing.T
	dir      string
	lostEtcd atomic.Bool
}

func startKubernetes(t *testing.T) *kubernetes {
	k := &kubernetes{Issuer: issuertest.New(t), t: t, dir: t.TempDir()}
	k.Server = httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer the-registry's":
			w.WriteHeader(http.StatusForbidden)
		case r.URL.Path == "/openid/v1/jwks":
			_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{k.Key.Public()}})
		case k.lostEtcd.Load():
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	t.Cleanup(k.Close)
	testkit.WriteFile(t, k.dir, "ca.crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: k.Certificate().Raw})))
	testkit.WriteFile(t, k.dir, "token", "the-registry's\n")
	testkit.WriteFile(t, k.dir, "accounts.yaml", "service_accounts: [{name: '*/engine', role: worker}]")
	return k
}

func (k *kubernetes) command(flags ...string) []string {
	return append([]string{
		registrytest.Binary(k.t), "serve", "--listen", "127.0.0.1:0", "--data-dir", filepath.Join(k.dir, "data"), "--settle", "0s",
		"--service-accounts", filepath.Join(k.dir, "accounts.yaml"), "--kubernetes-credentials", k.dir,
	}, flags...)
}

func (k *kubernetes) serve(flags ...string) *registrytest.Process {
	host, port, _ := net.SplitHostPort(k.Listener.Addr().String())
	child := testkit.Run(k.t, []string{"KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port}, k.command(flags...)...)
	return &registrytest.Process{Child: child, URL: child.Await(`"url":"([^"]+)".*"listening"`)}
}

func TestServiceAccountsCountBesideTokensAndTheirRulesAreReloaded(t *testing.T) {
	t.Parallel()
	k := startKubernetes(t)
	tokens := filepath.Join(k.dir, "tokens.yaml")
	admin, err := token.Add(tokens, api.Grant{Name: "ops", Role: api.Admin, Namespaces: []string{"*"}})
	check(t, err)
	url, worker := k.serve("--tokens", tokens).URL+namespace+"/engines/p", k.Token("default/engine", time.Hour)
	expect(t, ask(http.MethodPut, url, registration, k.Token("team/engine", time.Hour)), `^403.*team/engine is for the namespaces \[team\]`)
	expect(t, ask(http.MethodPut, url, registration, k.Token("default/web", time.Hour)), "^403.*default/web is not in")
	expect(t, ask(http.MethodPut, url, registration, worker), "^200")
	expect(t, ask(http.MethodDelete, url, "", worker), "^403.*needs the role admin")
	expect(t, ask(http.MethodGet, url, "", admin), "^200")

	testkit.WriteFile(t, k.dir, "accounts.yaml", "service_accounts: []")
	testkit.Eventually(t, "the account is refused", func() bool { return strings.HasPrefix(ask(http.MethodGet, url, "", worker), "403") })
}

func TestAnOutageOfKubernetesStopsNoRenewalEvenAcrossARestart(t *testing.T) {
	t.Parallel()
	k := startKubernetes(t)
	p := k.serve()
	expect(t, ask(http.MethodPut, p.URL+namespace+"/engines/p", registration, k.Token("default/engine", time.Hour)), "^200")
	short := k.Token("default/engine", 2*time.Second)
	renew := func(secret string) string {
		return ask(http.MethodPost, p.URL+namespace+"/leases/"+lease+"/renew", "", secret)
	}
	testkit.Eventually(t, "the token expires", func() bool { return strings.Contains(renew(short), "default/engine expired") })

	for _, fault := range []func(){func() { k.lostEtcd.Store(true) }, k.Close} {
		p.Kill()
		fault()
		p = k.serve()
		expect(t, renew(short), "^200")
		expect(t, renew(k.Token("default/engine", -time.Hour)), "^401.*expired")
		p.Await("keys that Kubernetes last gave")
	}
}

func TestWhatKeepsARegistryFromKubernetesIsNamed(t *testing.T) {
	t.Parallel()
	k := startKubernetes(t)
	outside := testkit.Run(t, nil, k.command()...)
	if outside.Wait() == 0 {
		t.Error("the server ran outside a pod")
	}
	expect(t, outside.Output(), "KUBERNETES_SERVICE_HOST")

	testkit.WriteFile(t, k.dir, "token", "another's")
	p := k.serve()
	p.Await("403 Forbidden.*system:service-account-issuer-discovery")
	expect(t, ask(http.MethodGet, p.URL+"/v1/status", "", k.Token("default/engine", time.Hour)), "^503.*no keys")
}

// project replaces a token as a kubelet does: it writes a new directory, and turns the link ..data to it.
func project(t *testing.T, dir, secret string) (path string) {
	next, link, path := t.TempDir(), filepath.Join(dir, "..data_tmp"), filepath.Join(dir, "token")
	testkit.WriteFile(t, next, "token", secret)
	check(t, os.Symlink(next, link))
	check(t, os.Rename(link, filepath.Join(dir, "..data")))
	_ = os.Symlink("..data/token", path) // It is there after the first time.
	return path
}

const pythonClient = `
import time, kvregistry
client = kvregistry.Client()
for _ in range(600):
    try:
        client.engines()
        print("admitted", flush=True)
    except kvregistry.Unauthenticated as error:
        print(error, flush=True)
    time.sleep(0.1)
`

func TestBothClientsFollowAProjectedToken(t *testing.T) {
	t.Parallel()
	k, volume := startKubernetes(t), t.TempDir()
	url, path := k.serve().URL, project(t, volume, k.Token("default/engine", -time.Hour))
	env := []string{"PYTHONPATH=../../python/src", "KVREGISTRY_SERVER=" + url, "KVREGISTRY_TOKEN_FILE=" + path}
	python := testkit.Run(t, env, "python3", "-B", "-c", pythonClient)
	c, err := client.New(client.Options{Servers: []string{url}, Namespace: "default", TokenFile: path})
	check(t, err)
	defer c.Close()
	python.Await("default/engine expired")
	if _, err := c.Status(t.Context()); engine.CodeOf(err) != engine.CodeUnauthenticated {
		t.Errorf("with the expired token: %v", err)
	}

	project(t, volume, k.Token("default/engine", time.Hour))
	python.Await("admitted")
	testkit.Eventually(t, "the Go client is admitted", func() bool {
		_, err := c.Status(t.Context())
		return err == nil
	})
}
