//go:build deploy

// What it takes to run a deployment's files on one machine.

package deploy

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

// localize fails if a text to replace has gone, as the file's own address would then be used.
func localize(t *testing.T, text string, replacements ...string) string {
	for i := 0; i < len(replacements); i += 2 {
		if !strings.Contains(text, replacements[i]) {
			t.Fatalf("the file no longer has %q", replacements[i])
		}
	}
	return strings.NewReplacer(replacements...).Replace(text)
}

func writeFile(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func awaitOK(t *testing.T, url string) {
	registrytest.Eventually(t, url+" answers", func() bool {
		status, _ := fetch(url)
		return status == http.StatusOK
	})
}

// workerToken adds a token to tokens.yaml in dir.
func workerToken(t *testing.T, dir string) string {
	secret, err := token.Add(filepath.Join(dir, "tokens.yaml"), api.Grant{Name: "engines", Role: api.Worker, Namespaces: []string{"default"}})
	if err != nil {
		t.Fatal(err)
	}
	return secret
}

func connect(t *testing.T, url, secret string) *enginetest.Fleet {
	c, err := client.New(client.Options{Servers: []string{url}, Namespace: "default", Token: secret})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	fleet := enginetest.NewFleet(t, url)
	fleet.Client = c
	return fleet
}

// standInEnv puts the real kvregistry on the PATH, with stand-ins for SGLang and Slurm.
func standInEnv(t *testing.T, o enginetest.Options) []string {
	bin := t.TempDir()
	if err := os.Symlink(registrytest.Binary(t), filepath.Join(bin, "kvregistry")); err != nil {
		t.Fatal(err)
	}
	standIns, _ := filepath.Abs("testdata")
	return []string{"PATH=" + bin + ":" + standIns + ":" + os.Getenv("PATH"), "STAND_IN=" + strings.Join(enginetest.Command(o), "\n")}
}
