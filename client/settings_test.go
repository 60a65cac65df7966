package client_test

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

func rewrite(t *testing.T, path, text string) {
	testkit.Check(t, os.WriteFile(path, []byte(text), 0o600))
}

// connectLogged also returns what the client has logged so far.
func connectLogged(t *testing.T, o client.Options) (c *client.Client, logged func() string) {
	file := must(os.Create(filepath.Join(t.TempDir(), "log")))(t)
	t.Cleanup(func() { _ = file.Close() })
	o.Logger = slog.New(slog.NewTextHandler(file, nil))
	return enginetest.Connect(t, o), func() string { return testkit.ReadFile(t, file.Name()) }
}

func TestATokenIsRotatedUnderAnOpenWatch(t *testing.T) {
	t.Parallel()
	dir, grant := t.TempDir(), api.Grant{Name: "w", Role: api.Worker, Namespaces: []string{"default"}}
	tokens, nextTokens := filepath.Join(dir, "tokens"), filepath.Join(dir, "next")
	old, next := must(token.Add(tokens, grant))(t), must(token.Add(nextTokens, grant))(t)
	registry := registrytest.Start(t, registrytest.Options{TokenFile: tokens})
	path := testkit.WriteFile(t, dir, "token", old)
	c, logged := connectLogged(t, client.Options{Servers: []string{registry.URL}, TokenFile: path})
	table := c.NewTable(client.TableOptions{})
	defer table.Close()
	testkit.Check(t, table.Wait(t.Context()))

	rewrite(t, path, next[:20])
	testkit.Eventually(t, "the half token is noticed", func() bool { return strings.Contains(logged(), "only the start of a token") })
	publish(t, c, "before", newBoot(engine.Prefill, 1, 0))

	rewrite(t, path, next+"\r\n")
	testkit.Check(t, os.Rename(nextTokens, tokens))
	testkit.Eventually(t, "the watch is back", func() bool { return strings.Contains(logged(), "the watch is connected") })
	publish(t, c, "after", newBoot(engine.Prefill, 1, 0))
	testkit.Eventually(t, "the table follows", func() bool {
		_, ok := table.Get("after")
		return ok
	})
	if strings.Count(logged(), "keeping the previous token") != 1 || strings.Contains(logged(), "kvr_") {
		t.Errorf("want one warning and no token in:\n%s", logged())
	}
}

func TestAWatchMovesOnlyWhenItsServerIsNoLongerListed(t *testing.T) {
	t.Parallel()
	first, second := testkit.NewHTTPProxy(t, sharedURL()), testkit.NewHTTPProxy(t, sharedURL())
	path := testkit.WriteFile(t, t.TempDir(), "servers", first.URL)
	c, logged := connectLogged(t, client.Options{ServerFile: path})
	table := c.NewTable(client.TableOptions{})
	defer table.Close()
	testkit.Check(t, table.Wait(t.Context()))

	rewrite(t, path, second.URL+"\n"+first.URL)
	testkit.Eventually(t, "the new server is noticed", func() bool { return strings.Contains(logged(), "reloaded the servers") })
	testkit.Check(t, os.Remove(path))
	testkit.Eventually(t, "the lost file is noticed", func() bool { return strings.Contains(logged(), "keeping the previous servers") })
	read(c.List(t.Context(), client.ListQuery{}))(t)
	equal(t, "requests to each server", []int{first.Count("/"), second.Count("/")}, []int{2, 0})

	rewrite(t, path, second.URL)
	testkit.Eventually(t, "the watch has moved", func() bool { return second.Count("/watch") == 1 && table.Status().Connected })
	read(c.List(t.Context(), client.ListQuery{}))(t)
	equal(t, "requests to the first server", first.Count("/"), 2)
}

func TestCertificatesAreReadForEachConnection(t *testing.T) {
	t.Parallel()
	right, wrong := registrytest.NewAuthority(t), registrytest.NewAuthority(t)
	cert, key := right.Issue("loopback")
	registry := registrytest.Start(t, registrytest.Options{TLSCert: cert, TLSKey: key, TLSClientCA: right.File})
	o := client.Options{Servers: []string{registry.URL}, CACert: wrong.File}
	o.ClientCert, o.ClientKey = wrong.Issue("client")
	c, logged := connectLogged(t, o)
	dial := func() error {
		c.Close()
		_, _, err := c.List(t.Context(), client.ListQuery{})
		return err
	}
	wantCode(t, dial(), engine.CodeUnavailable)
	both := testkit.ReadFile(t, wrong.File) + testkit.ReadFile(t, right.File)
	rewrite(t, o.CACert, both)
	wantCode(t, dial(), engine.CodeUnavailable)
	rewrite(t, o.ClientCert, testkit.ReadFile(t, cert))
	rewrite(t, o.ClientKey, testkit.ReadFile(t, key))
	testkit.Check(t, dial())

	rewrite(t, o.CACert, both[:len(both)-100])
	rewrite(t, o.ClientKey, "")
	testkit.Check(t, dial())
	testkit.Check(t, dial())
	equal(t, "warnings", strings.Count(logged(), "keeping the previous"), 2)
}
