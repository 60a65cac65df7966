package token_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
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
		"":        "lists no tokens",
		"tokens:": "lists no tokens",
		strings.Replace(entry, "Admin", "root", 1):              `role is "root"`,
		strings.Replace(entry, "['*']", "[]", 1):                "namespaces is empty",
		strings.Replace(entry, "'*'", "a/b", 1):                 `"a/b"`,
		strings.Replace(entry, "namespaces", "ns", 1):           "field ns not found",
		strings.Replace(entry, hash, "kvr_pasted", 1):           "not the token",
		entry + strings.TrimPrefix(entry, "tokens:\n"):          "same sha256",
		entry + "---\n" + strings.Replace(entry, "2bb", "3", 1): "second YAML document",
	} {
		if _, err := token.Parse([]byte(file)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "kvr_") {
			t.Errorf("%q: got %v, want %q", file, err, want)
		}
	}
}
