package token_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/token"
)

// hash is that of "secret".
const (
	hash  = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
	entry = "tokens:\n  # on call\n  - {name: ops, role: Admin, namespaces: ['*'], sha256: " + hash + "}\n"
)

func TestAddKeepsTheFileAndStoresOnlyAHash(t *testing.T) {
	for name, before := range map[string]string{
		"YAML":    entry,
		"Windows": "\ufeff" + strings.ReplaceAll(entry, "\n", "\r\n"),
		"JSON":    `{"tokens": [{"name": "ops", "role": "admin", "namespaces": ["*"], "sha256": "` + strings.ToUpper(hash) + `"}]}`,
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "tokens")
			if err := os.WriteFile(path, []byte(before), 0o640); err != nil {
				t.Fatal(err)
			}
			secret, err := token.Add(path, api.Grant{Name: "007", Role: api.Worker, Namespaces: []string{"a", "no"}})
			if err != nil {
				t.Fatal(err)
			}
			data, _ := os.ReadFile(path)
			set, err := token.Parse(data)
			if err != nil {
				t.Fatal(err)
			}
			if g := set.Find(secret); g == nil || g.Name != "007" || !slices.Contains(g.Namespaces, "no") || slices.Contains(g.Namespaces, "b") || g.Role.Includes(api.Admin) {
				t.Errorf("the new grant is %+v", g)
			}
			if g := set.Find("secret"); g == nil || g.Role != api.Admin || !slices.Contains(g.Namespaces, api.AllNamespaces) {
				t.Errorf("the old grant is %+v", g)
			}
			info, _ := os.Stat(path)
			if text := string(data); strings.Contains(text, secret) || strings.Contains(text, "# on call") != (name != "JSON") || info.Mode().Perm() != 0o640 {
				t.Errorf("the file, with mode %v:\n%s", info.Mode(), text)
			}
		})
	}
}

func TestConcurrentAddsLoseNoToken(t *testing.T) {
	path, secrets := filepath.Join(t.TempDir(), "tokens"), make(chan string)
	for range 8 {
		go func() {
			secret, err := token.Add(path, api.Grant{Name: "n", Role: api.Router, Namespaces: []string{"a"}})
			if err != nil {
				t.Error(err)
			}
			secrets <- secret
		}()
	}
	for range 8 {
		secret := <-secrets
		data, _ := os.ReadFile(path)
		if set, err := token.Parse(data); set.Find(secret) == nil {
			t.Errorf("a token was lost (%v)", err)
		}
	}
}

func TestBadFilesNameTheCauseAndNoSecret(t *testing.T) {
	for file, want := range map[string]string{
		"":                     "lists no tokens",
		"tokens:":              "lists no tokens",
		"kvr_pasted\n":         "a client's --token-file",
		"service_accounts: []": `the key "service_accounts"`,
		strings.Replace(entry, "role:", "expires: soon, role:", 1): `expires is "soon"`,
		strings.Replace(entry, "Admin", "root", 1):                 `role is "root"`,
		strings.Replace(entry, "['*']", "[]", 1):                   "namespaces is empty",
		strings.Replace(entry, "'*'", "a/b", 1):                    `"a/b"`,
		strings.Replace(entry, "namespaces", "ns", 1):              "field ns not found",
		strings.Replace(entry, hash, "kvr_pasted", 1):              "not the token",
		entry + strings.TrimPrefix(entry, "tokens:\n"):             "same sha256",
		entry + "---\n" + strings.Replace(entry, "2bb", "3", 1):    "second YAML document",
	} {
		if _, err := token.Parse([]byte(file)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "kvr_") {
			t.Errorf("%q: got %v, want %q", file, err, want)
		}
	}
}

func TestRevokeDeletesAllThatWasNamedOrNothing(t *testing.T) {
	path := testkit.WriteFile(t, t.TempDir(), "tokens", entry+"  -\n")
	var secrets []string
	for _, name := range []string{"nodes", "nodes", "gateway"} {
		secret, err := token.Add(path, api.Grant{Name: name, Role: api.Worker, Namespaces: []string{"a"}})
		testkit.Check(t, err)
		secrets = append(secrets, secret)
	}
	entries, err := token.List(path)
	testkit.Check(t, err)
	before := testkit.ReadFile(t, path)
	for selector, want := range map[string]string{
		"nodes": entries[1].ID() + " " + entries[2].ID(), "absent": "token list", "": "token list", secrets[0]: "not the token",
	} {
		_, err := token.Revoke(path, "gateway", selector)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "kvr_") || testkit.ReadFile(t, path) != before {
			t.Errorf("%q: got %v, want %q and the same file", selector, err, want)
		}
	}

	revoked, err := token.Revoke(path, "gateway", entries[1].ID(), entries[3].ID())
	testkit.Check(t, err)
	after := testkit.ReadFile(t, path)
	set, err := token.Parse([]byte(after))
	testkit.Check(t, err)
	if len(revoked) != 2 || len(set) != 2 || set.Find("secret") == nil || set.Find(secrets[1]) == nil || !strings.Contains(after, "# on call") {
		t.Errorf("revoked %v, and left:\n%s", revoked, after)
	}

	_, err = token.Revoke(path, "ops", "nodes")
	testkit.Check(t, err)
	if left, err := token.List(path); err != nil || len(left) > 0 {
		t.Errorf("after the last token: %v, %v", left, err)
	}
}

func TestRevokeLeavesAFileThatItWouldBreak(t *testing.T) {
	text := strings.Replace(entry, "['*']", "&all ['*']", 1) +
		"  - {name: next, role: router, namespaces: *all, sha256: " + strings.Repeat("a", 64) + "}\n"
	path := testkit.WriteFile(t, t.TempDir(), "tokens", text)
	if _, err := token.Revoke(path, "ops"); err == nil || !strings.Contains(err.Error(), "unchanged") || testkit.ReadFile(t, path) != text {
		t.Errorf("got %v", err)
	}
}
