package api_test

import (
	"encoding/base64"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

// guarded is a registry with a token of each role, and one of another tenant.
type guarded struct {
	nobody, router, worker, admin, tenant caller
	file                                  string
}

func newGuarded(t *testing.T) guarded {
	t.Helper()
	g := guarded{file: filepath.Join(t.TempDir(), "tokens.yaml")}
	add := func(name string, role api.Role, namespace string) string {
		secret, err := token.Add(g.file, api.Grant{Name: name, Role: role, Namespaces: []string{namespace}})
		if err != nil {
			t.Fatal(err)
		}
		return "Bearer " + secret
	}
	router, worker := add("gateway", api.Router, "default"), add("nodes", api.Worker, "default")
	admin, tenant := add("ops", api.Admin, "*"), add("tenant", api.Admin, "other")
	c := newCaller(t, registrytest.Options{TokenFile: g.file})
	g.nobody, g.router, g.worker = c, c.with("Authorization", router), c.with("Authorization", worker)
	g.admin, g.tenant = c.with("Authorization", admin), c.with("Authorization", tenant)
	return g
}

func TestEachRouteNeedsItsRole(t *testing.T) {
	g := newGuarded(t)
	boot := newBoot(1, 0xa000)
	boot.Workers[0].Payload = []byte("a payload that grants memory access")
	g.worker.register("p", boot)
	g.worker.register("d", newDecoder(1))
	ladder := []caller{g.router, g.worker, g.admin}
	for _, r := range []struct {
		request string
		body    any
		least   int
	}{
		{"GET engines", nil, 0}, {"GET engines/p", nil, 0}, {"GET engines/p/ranks", nil, 0}, {"GET engines/p/history", nil, 0},
		{"GET targets", nil, 0},
		{"GET plan?producer=p&consumer=d", nil, 0}, {"POST transfers", `{"producer": "p", "consumer": "d"}`, 0},
		{"GET engines/p/workers", nil, 1}, {"GET handshake?producer=p&consumer=d", nil, 1},
		{"POST lookups", `{"lookups": [{"name": "p"}]}`, 1},
		{"PUT engines/p", boot, 1}, {"POST leases/" + boot.Lease + "/renew", nil, 1},
		{"GET pools", nil, 0}, {"GET cordons", nil, 0}, {"PUT cordons/node", nil, 2}, {"DELETE cordons/node", nil, 2},
		{"PUT engines/p/drain", nil, 2}, {"DELETE engines/p/drain", nil, 2},
		{"DELETE leases/" + boot.Lease, nil, 1}, {"DELETE engines/d", nil, 2},
	} {
		method, path, _ := strings.Cut(r.request, " ")
		g.nobody.do(method, path, r.body).refused(http.StatusUnauthorized, engine.CodeUnauthenticated)
		g.nobody.with("Authorization", "Bearer kvr_guessed").do(method, path, r.body).
			refused(http.StatusUnauthorized, engine.CodeUnauthenticated)
		g.tenant.do(method, path, r.body).refused(http.StatusForbidden, engine.CodeForbidden)
		for _, c := range ladder[:r.least] {
			c.do(method, path, r.body).refused(http.StatusForbidden, engine.CodeForbidden)
		}
		if a := ladder[r.least].do(method, path, r.body); a.status/100 != 2 {
			t.Errorf("%s: got %d %s", r.request, a.status, a.body)
		}
	}
	g.tenant.get("watch").refused(http.StatusForbidden, engine.CodeForbidden)
	g.nobody.get("/v1/status").refused(http.StatusUnauthorized, engine.CodeUnauthenticated)
	g.nobody.get("/readyz").is(http.StatusOK)
	same(t, "namespaces that another tenant sees", len(decoded[engine.Namespaces](g.tenant.get("/v1/namespaces")).Namespaces), 0)
	same(t, "namespaces that the router sees", len(decoded[engine.Namespaces](g.router.get("/v1/namespaces")).Namespaces), 1)

	log := g.nobody.Log()
	logged := func(phrases ...string) bool {
		for line := range strings.Lines(log) {
			if !slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(line, p) }) {
				return true
			}
		}
		return false
	}
	same(t, "no token is logged", logged(`"refused"`, `"register"`, `"unauthenticated"`), true)
	same(t, "a reader's write is logged", logged(`"refused"`, `"register"`, `"token":"gateway"`), true)
	same(t, "a tenant's write is logged", logged(`"refused"`, `"register"`, `"token":"tenant"`), true)
	same(t, "the eviction is logged", logged(`"message":"evict"`, `"engine":"d"`, `"token":"ops"`, `"outcome":"ok"`), true)
	for _, secret := range []string{"kvr_", boot.Lease, base64.StdEncoding.EncodeToString(boot.Workers[0].Payload), "0xa000"} {
		same(t, "the log has "+secret, logged(secret), false)
	}
}

func TestAWorkerDrainsOnlyItsOwnBoot(t *testing.T) {
	g := newGuarded(t)
	own, foreign := newBoot(1, 1), newBoot(1, 2)
	g.worker.register("own", own)
	g.admin.register("foreign", foreign)
	request := engine.DrainRequest{BootID: own.BootID}
	g.worker.do(http.MethodPut, "engines/foreign/drain", engine.DrainRequest{BootID: foreign.BootID}).
		refused(http.StatusForbidden, engine.CodeForbidden)
	g.worker.do(http.MethodPut, "engines/own/drain", engine.DrainRequest{BootID: own.BootID, Sticky: true}).
		refused(http.StatusForbidden, engine.CodeForbidden)
	same(t, "who drained", decoded[engine.Summary](g.worker.do(http.MethodPut, "engines/own/drain", request)).Drain.By, "nodes")
	same(t, "after its own undrain", decoded[engine.Summary](g.worker.do(http.MethodDelete, "engines/own/drain", request)).State,
		engine.Ready)

	g.admin.do(http.MethodPut, "engines/own/drain", nil).is(http.StatusOK)
	g.worker.do(http.MethodPut, "engines/own/drain", request).is(http.StatusOK)
	g.worker.do(http.MethodDelete, "engines/own/drain", request).refused(http.StatusForbidden, engine.CodeForbidden, "operator")
}

func TestTokensChangeWithoutARestart(t *testing.T) {
	g := newGuarded(t)
	w := g.router.watch("")
	if err := os.WriteFile(g.file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	testkit.Eventually(t, "the emptied file is noticed", func() bool {
		return strings.Contains(g.nobody.Log(), "keeping the previous tokens")
	})
	g.router.get("engines").is(http.StatusOK)

	secret, err := token.Add(g.file, api.Grant{Name: "new", Role: api.Router, Namespaces: []string{"default"}})
	if err != nil {
		t.Fatal(err)
	}
	testkit.Eventually(t, "the new token works", func() bool {
		return g.nobody.with("Authorization", "bearer "+secret).get("engines").status == http.StatusOK
	})
	g.router.get("engines").refused(http.StatusUnauthorized, engine.CodeUnauthenticated)
	same(t, "how the withdrawn token's watch ended", w.end(), nil)
}

func TestATokenExpiresUnderAnOpenWatch(t *testing.T) {
	g := newGuarded(t)
	secret, err := token.Add(g.file, api.Grant{
		Name: "guest", Role: api.Router, Namespaces: []string{"default"}, Expires: time.Date(2999, 1, 31, 0, 0, 0, 0, time.UTC),
	})
	testkit.Check(t, err)
	guest := g.nobody.with("Authorization", "Bearer "+secret)
	testkit.Eventually(t, "the token works", func() bool { return guest.get("engines").status == http.StatusOK })
	w := guest.watch("")

	testkit.Check(t, os.WriteFile(g.file, []byte(strings.Replace(testkit.ReadFile(t, g.file), "2999-", "2001-", 1)), 0o600))
	same(t, "how the expired token's watch ended", w.end(), nil)
	guest.get("engines").refused(http.StatusUnauthorized, engine.CodeUnauthenticated, "guest expired at 2001-01-31T00:00:00Z")
	g.router.get("engines").is(http.StatusOK)
}

func TestWithoutTokensForeignPagesAreRefused(t *testing.T) {
	c := newCaller(t, registrytest.Options{API: api.Options{Hosts: []string{"*.corp.example"}}})
	for _, page := range []caller{
		c.with("Origin", "https://evil.example"),
		c.with("Origin", "http://127.0.0.1:1"),
		c.with("Origin", "null"),
		c.with("Sec-Fetch-Site", "cross-site"),
		c.with("Host", "rebound.example:7600"),
		c.with("Host", "rebound.example").with("Origin", "http://rebound.example"),
	} {
		page.put("p", newBoot(1, 1)).refused(http.StatusForbidden, engine.CodeForbidden)
		for _, path := range []string{"engines", "watch", "/v1/status", "/metrics"} {
			page.get(path).refused(http.StatusForbidden, engine.CodeForbidden)
		}
	}
	for _, own := range []caller{c.with("Origin", c.URL).with("Sec-Fetch-Site", "same-origin"), c.with("Host", "localhost:9"),
		c.with("Host", "KV.corp.example")} {
		same(t, "engines", own.names("state=all"), "")
	}
}
