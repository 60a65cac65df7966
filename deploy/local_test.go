//go:build deploy

// What it takes to run a deployment's files on one machine.

package deploy

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/testkit"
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

func awaitOK(t *testing.T, url string) {
	testkit.Eventually(t, url+" answers", func() bool {
		_, err := testkit.Get(t.Context(), url)
		return err == nil
	})
}

// workerToken adds a token to tokens.yaml in dir.
func workerToken(t *testing.T, dir string) string {
	secret, err := token.Add(filepath.Join(dir, "tokens.yaml"), api.Grant{Name: "engines", Role: api.Worker, Namespaces: []string{"default"}})
	testkit.Check(t, err)
	return secret
}

func connect(t *testing.T, url, secret string) *enginetest.Fleet {
	fleet := enginetest.NewFleet(t, url)
	fleet.Client = enginetest.Connect(t, client.Options{Servers: []string{url}, Token: secret})
	return fleet
}

// standInEnv puts the real kvregistry on the PATH, with a stand-in for SGLang.
func standInEnv(t *testing.T, o enginetest.Options) []string {
	bin := t.TempDir()
	testkit.Check(t, os.Symlink(registrytest.Binary(t), filepath.Join(bin, "kvregistry")))
	standIns, _ := filepath.Abs("testdata")
	return []string{"PATH=" + bin + ":" + standIns + ":" + os.Getenv("PATH"), "STAND_IN=" + strings.Join(enginetest.Command(o), "\n")}
}
