package api_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestWhatPeopleReallySendIsAccepted(t *testing.T) {
	c := newCaller(t, registrytest.Options{}).with("Content-Type", "application/x-www-form-urlencoded")
	c.do(http.MethodPut, "engines/P.0_a", "\ufeff{\r\n"+`"boot_id": "7B0C6A1E52F44C0B9D530F6F3D6F2A11",
		"lease": "C1D2A7F0-3E55-4A8E-8A0B-5B1F0C9E7D42",
		"role": "Prefill", "connector": "NIXL", "model": {"name": "Qwen/Qwen3-8B"}, "labels": {"note": "<b>a\nb</b>"},
		"workers": [{"host": "[::1]", "ports": {"rpc": "15001"},
		"kv_base_addrs": [18446744073709551615, "4096", "0XABC"]}]`+"\r\n}\r\n").is(http.StatusOK)
	body := string(c.get("engines/P.0_a/workers?boot_id=7B0C6A1E52F44C0B9D530F6F3D6F2A11").is(http.StatusOK).body)
	for _, want := range []string{
		`"boot_id":"7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11"`, `"role":"prefill","connector":"nixl"`, `"note":"<b>a\nb</b>"`,
		`"host":"::1","ports":{"rpc":15001},"kv_base_addrs":["0xffffffffffffffff","0x1000","0xabc"]`,
	} {
		same(t, body+" has "+want, strings.Contains(body, want), true)
	}
	same(t, "the default TTL", decoded[engine.Renewed](c.renew(engine.Registration{Lease: "c1d2a7f03e554a8e8a0b5b1f0c9e7d42"})).TTLSeconds,
		10)
}

func TestBadRequestsAreNamedAndChangeNothing(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot, wild := newBoot(1, 0xa000), newBoot(1, 0xbad)
	wild.Workers[0].Host = "0.0.0.0"
	c.register("p", boot)
	w := c.watch("")
	for _, bad := range []struct {
		request string
		body    any
		detail  string
	}{
		{"PUT engines/p", wild, `workers[0].host is "0.0.0.0"`},
		{"PUT engines/p", nil, "the body is empty"},
		{"PUT engines/p", "role: prefill", "not valid JSON"},
		{"PUT engines/p", "[]", "the body is an array"},
		{"PUT engines/-p", boot, `name is "-p"`},
		{"PUT engines/a%2Fb", boot, "name is"},
		{"GET /v1/namespaces/a%20b/engines", nil, `namespace is "a b"`},
		{"GET /v1/namespaces//engines", nil, `namespace is ""`},
		{"GET engines?rol=prefill", nil, `"rol" is not a parameter`},
		{"GET engines?role=encode", nil, `role is "encode"`},
		{"GET engines?role=prefill&role=decode", nil, "role is given 2 times"},
		{"GET engines?state=up", nil, `state is "up"`},
		{"GET engines?label=zone", nil, `label is "zone"`},
		{"GET engines?address=node", nil, `address is "node"`},
		{"GET engines?model=%zz", nil, "malformed"},
		{"GET engines?consistency=stale", nil, `consistency is "stale"`},
		{"GET events?since=2026-01-31T03:00:00+01:00", nil, "written as %2B"},
		{"GET watch?state=ready", nil, `"state" is not a parameter`},
		{"GET engines/p/workers?wait=61s", nil, `wait is "61s"`},
		{"GET engines/p/workers?tp=-1", nil, `tp is "-1"`},
		{"GET engines/p/workers?tp=1", nil, "tp is 1: want 0 to 0"},
		{"GET engines/p/workers?boot_id=7", nil, `boot_id is "7"`},
		{"GET plan?producer=p", nil, `consumer is ""`},
		{"GET handshake?producer=p&consumer=p&for=me", nil, `for is "me"`},
		{"POST transfers", `{"producer": "p", "consumer": "p", "dp": 1}`, "dp is not a known field"},
		{"POST leases/7/renew", nil, `lease is "7"`},
		{"DELETE leases/" + boot.Lease + "?reason=bored", nil, `reason is "bored"`},
		{"DELETE engines/p?bootid=" + wild.BootID, nil, `"bootid" is not a parameter`},
		{"GET engines?address=", nil, `address is ""`},
		{"GET targets?host=", nil, `host is ""`},
		{"GET engines?engine_id=", nil, `engine_id is ""`},
		{"DELETE engines/p?boot_id=", nil, `boot_id is ""`},
		{"PUT engines/p/drain", `{"boot_id": ""}`, `boot_id is ""`},
		{"PUT engines/p/drain", `{"sticky": "yes"}`, `sticky is "yes"`},
	} {
		method, path, _ := strings.Cut(bad.request, " ")
		c.do(method, path, bad.body).refused(http.StatusBadRequest, engine.CodeInvalid, bad.detail)
	}
	c.do(http.MethodPost, "engines/p", boot).refused(http.StatusMethodNotAllowed, engine.CodeInvalid, "PUT")
	c.get("/v1/engines").refused(http.StatusNotFound, engine.CodeNotFound)
	c.quiet(w)
}
