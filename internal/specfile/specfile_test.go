package specfile

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

const asJSON = `{"name": "7", "role": "prefill", "ready": false,
 "model": {"name": "org/m", "revision": "0123456"}, "kv": {"hash": "12e3"},
 "labels": {"zone": "1", "spot": "true", "since": "2026-01-02", "v": "1.10"},
 "extra": {"big":18446744073709551615,"day":"2026-01-02","on":true,"ratio":0.5},
 "workers": [
  {"rank": {"tp": 0}, "host": "::1", "ports": {"rpc": 5600}, "kv_base_addrs": ["0xffffffffffffffff", 9007199254740993, "0x7f3a00000000", 100], "payload": "1234"},
  {"rank": {"tp": 1}, "host": "::1", "ports": {"rpc": 5600}, "kv_base_addrs": [], "payload": "1234"}]}
`

const asYAML = `---
# A comment.
name: 7
role: prefill
ready: no
model: {name: org/m, revision: 0123456}
kv: {hash: 12e3}
labels: {zone: 1, spot: true, since: 2026-01-02, v: 1.10}
extra: {big: 18446744073709551615, on: true, ratio: 0.5, day: 2026-01-02}
workers:
  - &first
    rank: {tp: 0}
    host: "::1"
    ports: {rpc: 5600}
    kv_base_addrs: [0xFFFFFFFFFFFFFFFF, 9007199254740993, 0x7f3a_0000_0000, 0100]
    payload: 1234
  - <<: *first
    rank: {tp: 1}
    kv_base_addrs: []
---
`

func inUTF16(text string) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		b = binary.LittleEndian.AppendUint16(b, unit)
	}
	return string(b)
}

func TestEveryFormOfAFileReadsTheSame(t *testing.T) {
	want, err := Read("-", strings.NewReader(asJSON))
	testkit.Check(t, err)
	if diff := cmp.Diff([]engine.Address{1<<64 - 1, 1<<53 + 1, 0x7f3a00000000, 100}, want.Workers[0].KVBaseAddrs); diff != "" {
		t.Error(diff)
	}
	if want.TTLSeconds != 0 || want.Parallel.TP != 0 || want.Connector != "" {
		t.Errorf("defaults were filled in: %+v", want)
	}
	for extension, text := range map[string]string{".json": asJSON, ".yaml": asYAML} {
		for form, text := range map[string]string{
			"plain": text, "BOM": "\ufeff" + text, "CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "UTF-16": inUTF16(text),
		} {
			path := filepath.Join(t.TempDir(), "engine"+extension)
			testkit.Check(t, os.WriteFile(path, []byte(text), 0o600))
			for _, source := range []string{path, "-"} {
				got, err := Read(source, strings.NewReader(text))
				if diff := cmp.Diff(want, got); err != nil || diff != "" {
					t.Errorf("%s as %s from %s: %v (-want +got):\n%s", extension, form, source, err, diff)
				}
			}
		}
	}
}

func TestValuesKeepTheirMeaning(t *testing.T) {
	for text, want := range map[string]engine.Spec{
		"extra: {a: 0123456, b: 0189, c: 10, d: 0, e: 1.50}":                {Extra: []byte(`{"a":"0123456","b":"0189","c":10,"d":0,"e":1.50}`)},
		`{"parallel": {"tp": "2", "dp": 4.0, "pp": 010}}`:                   {Parallel: engine.Parallel{TP: 2, DP: 4, PP: 10}},
		"\t{\n\t\t\"role\":\"both\"\n\t}\n":                                 {Role: engine.Both},
		`{"labels": {"a": "\ud83d\ude80 \u00e9\/", "b": "\\ud83d\\ude80"}}`: {Labels: map[string]string{"a": "🚀 é/", "b": `\ud83d\ude80`}},
	} {
		got, err := Read("-", strings.NewReader(text))
		testkit.Check(t, err)
		if diff := cmp.Diff(want, got.Spec); diff != "" {
			t.Errorf("%s (-want +got):\n%s", text, diff)
		}
	}
}

func TestBrokenJSONDoesNotPassForYAML(t *testing.T) {
	_, err := Read(testkit.WriteFile(t, t.TempDir(), "engine.json", `{"extra": {"ratio": NaN}}`), nil)
	if err == nil || !strings.Contains(err.Error(), "not valid JSON at line 1") {
		t.Errorf("got %v", err)
	}
}

func TestBadFilesNameTheCause(t *testing.T) {
	bomb := "extra:\n  a0: &a0 [xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx]\n"
	for i := 1; i < 12; i++ {
		bomb += fmt.Sprintf("  a%d: &a%d [%s]\n", i, i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 9))
	}
	for text, want := range map[string]string{
		"":                        "the file is empty",
		"# nothing\n":             "the file is empty",
		"- a\n":                   "is an array: want an object",
		"rol: prefill":            "rol is not a known field",
		"role: a\nrole: b":        `line 2: mapping key "role" already defined`,
		`{"role":"a","role":"b"}`: `mapping key "role" already defined`,
		"role: a\n---\nrole: b":   "second YAML document",
		"model:\n\tname: m":       "line 2",
		"ready: maybe":            `ready is "maybe"`,
		"parallel: {tp: 0}":       "parallel.tp is 0",
		"parallel: {tp: 1.5}":     "parallel.tp is 1.5",
		"ttl_seconds: 0":          "ttl_seconds is 0",
		"extra: &a {b: *a}":       "check the aliases",
		"extra: &a {<<: *a}":      "contains itself",
		bomb:                      "check the aliases",
		"labels: {[a]: b}":        "line 1: cannot unmarshal !!seq into string",
		"labels: {zone:a}":        "a space after the colon",
		"labels: {zone=a}":        "a space after the colon",
		"extra: {a: 1, rev:2}":    "a space after the colon",
		"parallel: {tp:2}":        "a space after the colon",
		"labels: {" + strings.Repeat("a: b,", 1<<16) + "}": "over 4096 keys",

		"workers: [{ports: 5600}]": "workers[0].ports is 5600",

		"workers: [{kv_base_addrs: [1.4e14]}]":               "workers[0].kv_base_addrs[0] is 1.4e14",
		"workers: [{kv_base_addrs: [-1]}]":                   "exact uint64",
		"workers: [{kv_base_addrs: [18446744073709551616]}]": "exact uint64",
	} {
		if _, err := Read("-", strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "standard input: ") {
			t.Errorf("%.60q: got %v, want an error with %q", text, err, want)
		}
	}
}
