package engine_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

const sample = `{
  "boot_id": "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11",
  "lease": "c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42",
  "ttl_seconds": 10,
  "role": "prefill",
  "connector": "nixl",
  "endpoint": "http://192.0.2.10:8100",
  "model": {"name": "Qwen/Qwen3-8B", "layers": 36},
  "parallel": {"tp": 1},
  "extra": {"a": 18446744073709551615, "b": [1]},
  "workers": [{
    "rank": {"tp": 0},
    "host": "::1",
    "ports": {"rpc": 15001},
    "kv_base_addrs": ["0xffffffffffffffff"],
    "payload": "+/+/bg=="
  }]
}`

func parseEdited(t *testing.T, from, to string) (*engine.Registration, error) {
	t.Helper()
	if !strings.Contains(sample, from) {
		t.Fatalf("the sample has no %q", from)
	}
	return engine.ParseRegistration([]byte(strings.Replace(sample, from, to, 1)), engine.Limits{})
}

func TestSpellingsOfOneRegistrationAreEqual(t *testing.T) {
	want, err := engine.ParseRegistration([]byte(sample), engine.Limits{})
	testkit.Check(t, err)
	if w := want.Workers[0]; w.KVBaseAddrs[0] != 1<<64-1 || string(w.Payload) != "\xfb\xff\xbfn" || want.Parallel.DCP != 1 ||
		string(want.Extra) != `{"a":18446744073709551615,"b":[1]}` {
		t.Fatalf("misread: %+v", want)
	}
	for name, edit := range map[string][2]string{
		"byte order mark":    {"{", "\ufeff{"},
		"CRLF":               {"\n", "\r\n"},
		"role case":          {"prefill", "PreFill"},
		"connector case":     {"nixl", "NIXL"},
		"bare upper UUID":    {"7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11", "7B0C6A1E52F44C0B9D530F6F3D6F2A11"},
		"port as string":     {"15001", `"15001"`},
		"port as float":      {"15001", `15001.0`},
		"bracketed host":     {"::1", "[::1]"},
		"integer address":    {`"0xffffffffffffffff"`, "18446744073709551615"},
		"decimal address":    {`0xffffffffffffffff`, "18446744073709551615"},
		"upper hex address":  {`0xffffffffffffffff`, "0XFFFFFFFFFFFFFFFF"},
		"wrapped payload":    {"+/+/bg==", `+/+/\nbg==\n`},
		"null sizes":         {`{"tp": 1}`, "null"},
		"null size":          {`{"tp": 1}`, `{"tp": null}`},
		"default TTL":        {`"ttl_seconds": 10,`, `"labels": {}, "features": [],`},
		"extra in any order": {`"a": 18446744073709551615, "b": [1]`, `"b":[ 1 ],"a":18446744073709551615`},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := parseEdited(t, edit[0], edit[1])
			testkit.Check(t, err)
			if diff := cmp.Diff(want, got); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestRefusalsNameTheFieldAndTheValue(t *testing.T) {
	const addr = `"0xffffffffffffffff"`
	for _, c := range []struct{ from, to, want string }{
		{addr, "18446744073709551616", "workers[0].kv_base_addrs[0] is 18446744073709551616"},
		{addr, "1, 1.4e14", "workers[0].kv_base_addrs[1] is 1.4e14"},
		{addr, "4096.0", "kv_base_addrs[0] is 4096.0"},
		{addr, "-1", "kv_base_addrs[0] is -1"},
		{addr, "null", "kv_base_addrs[0] is null"},
		{addr, `"7f3a"`, `kv_base_addrs[0] is "7f3a"`},
		{"15001", "70000", "workers[0].ports.rpc is 70000"},
		{"15001", `"http"`, `workers[0].ports.rpc is "http"`},
		{`{"rpc": 15001}`, "{}", "workers[0].ports has 0"},
		{`{"rpc": 15001}`, "[1]", "workers[0].ports is an array: want an object"},
		{"::1", "0.0.0.0", `workers[0].host is "0.0.0.0": a wildcard`},
		{"::1", "[::]", `host is "[::]": a wildcard`},
		{"::1", "::ffff:0.0.0.0", "a wildcard"},
		{"::1", "0x0", `host is "0x0"`},
		{"::1", "127.1", `host is "127.1"`},
		{"::1", "node:80", `host is "node:80"`},
		{"192.0.2.10", "0.0.0.0", `endpoint's host is "0.0.0.0"`},
		{"192.0.2.10", "me:pw@node", "me:xxxxx@node"},
		{"http://", "", `endpoint is "192.0.2.10:8100"`},
		{"prefill", "encode", `role is "encode"`},
		{"nixl", "ucx", `connector is "ucx"`},
		{`"ttl_seconds": 10`, `"ttl_seconds": 0`, "ttl_seconds is 0"},
		{`"ttl_seconds": 10`, `"ttl": 10`, "ttl is not a known field"},
		{`"ttl_seconds": 10`, `"role": "decode"`, "role is given twice"},
		{`"ttl_seconds": 10`, `"ready": "yes"`, `ready is "yes": want true or false`},
		{`{"tp": 1}`, `{"tp": 0}`, "parallel.tp is 0"},
		{`{"tp": 1}`, `{"tp": 4, "dcp": 3}`, "parallel.dcp is 3"},
		{`{"tp": 1}`, `{"pp": 2, "pp_layers": [1, 2]}`, "parallel.pp_layers is 3"},
		{`{"tp": 0}`, `{"tp": 1}`, "workers[0].rank.tp is 1"},
		{`"Qwen/Qwen3-8B"`, `""`, `model.name is ""`},
		{`"Qwen/Qwen3-8B"`, `7`, `model.name is 7: want a string`},
		{"c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42", "7b0c6a1e52f44c0b9d530f6f3d6f2a11", "lease equals boot_id"},
		{"7b0c6a1e-", "x", `boot_id is "x52f4`},
		{"+/+/bg==", "-_-_bg", "workers[0].payload is not base64, with + and / and padding"},
		{"+/+/bg==", "!!", "workers[0].payload is not base64"},
		{"[1]", strings.Repeat("[", 40) + strings.Repeat("]", 40), "deeper than the limit of 32"},
		{`"nixl",`, `"nixl"`, "line 7"},
		{"}]\n}", "}]", "ends early"},
	} {
		_, err := parseEdited(t, c.from, c.to)
		if engine.CodeOf(err) != engine.CodeInvalid || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s as %s: got %v, want invalid with %q", c.from, c.to, err, c.want)
		}
	}
}

func TestLimitsAreTooLarge(t *testing.T) {
	for body, limits := range map[string]engine.Limits{
		sample: {PayloadBytes: 3},
		`{"workers":[` + strings.Repeat("{},", 1<<20) + `{}]}`:                                                   {},
		strings.Replace(sample, `["0xf`, `[1, "0xf`, 1):                                                          {Addresses: 1},
		strings.Replace(sample, `{"tp": 1}`, `{"tp": 4097}`, 1):                                                  {},
		strings.Replace(sample, `{"tp": 1}`, `{"dp": 1048576, "pp": 1048576, "tp": 1048576, "pcp": 1048576}`, 1): {},
	} {
		if _, err := engine.ParseRegistration([]byte(body), limits); engine.CodeOf(err) != engine.CodeTooLarge {
			t.Errorf("%+v: got %v", limits, err)
		}
	}
}

// Whatever is accepted must survive being sent again, as republishing does.
func FuzzParseRegistration(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte(`{"workers":[{"ports":{"a":"1"},"kv_base_addrs":[1e3]}]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		first, err := engine.ParseRegistration(body, engine.Limits{})
		if err != nil {
			if code := engine.CodeOf(err); code != engine.CodeInvalid && code != engine.CodeTooLarge {
				t.Fatalf("unclassified error: %v", err)
			}
			return
		}
		sent, err := json.Marshal(first)
		testkit.Check(t, err)
		second, err := engine.ParseRegistration(sent, engine.Limits{})
		if err != nil {
			t.Fatalf("%s: %v", sent, err)
		}
		if again, _ := json.Marshal(second); string(again) != string(sent) {
			t.Fatalf("changed on the way:\n%s\n%s", sent, again)
		}
	})
}
