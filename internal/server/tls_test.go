package server_test

import (
	"crypto/tls"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// greet returns the name on the server's certificate, or "" if the server refuses.
func greet(t *testing.T, url string, trusted, issuer *registrytest.Authority) string {
	t.Helper()
	config := &tls.Config{RootCAs: trusted.Pool}
	if issuer != nil {
		certificate, err := tls.LoadX509KeyPair(issuer.Issue("client"))
		check(t, err)
		config.Certificates = []tls.Certificate{certificate}
	}
	resp, err := (&http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}).Get(url + "/v1/status")
	if err != nil {
		return ""
	}
	defer resp.Body.Close()
	return resp.TLS.PeerCertificates[0].Subject.CommonName
}

func TestCertificatesAreReloaded(t *testing.T) {
	t.Parallel()
	ca := registrytest.NewAuthority(t)
	cert, key := ca.Issue("first")
	s := registrytest.Start(t, registrytest.Options{TLSCert: cert, TLSKey: key})
	nextCert, nextKey := ca.Issue("second")
	check(t, os.Rename(nextCert, cert))
	testkit.Eventually(t, "the half-renewed pair is noticed", func() bool {
		return strings.Contains(s.Log(), "keeping the previous certificates")
	})
	if name := greet(t, s.URL, ca, nil); name != "first" {
		t.Errorf("with half a new pair the server is %q", name)
	}
	check(t, os.Rename(nextKey, key))
	testkit.Eventually(t, "the new certificate is served", func() bool { return greet(t, s.URL, ca, nil) == "second" })
}

func TestMutualTLSAdmitsOnlyTheAuthoritysClients(t *testing.T) {
	t.Parallel()
	ca, clients, strangers := registrytest.NewAuthority(t), registrytest.NewAuthority(t), registrytest.NewAuthority(t)
	cert, key := ca.Issue("server")
	s := registrytest.Start(t, registrytest.Options{TLSCert: cert, TLSKey: key, TLSClientCA: clients.File})
	for issuer, want := range map[*registrytest.Authority]string{clients: "server", strangers: "", nil: ""} {
		if got := greet(t, s.URL, ca, issuer); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	check(t, os.Rename(strangers.File, clients.File))
	testkit.Eventually(t, "the other authority is trusted", func() bool { return greet(t, s.URL, ca, strangers) != "" })
	if greet(t, s.URL, ca, clients) != "" {
		t.Error("the replaced authority is still trusted")
	}
}
