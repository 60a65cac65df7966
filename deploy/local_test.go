//go:build deploy

// What it takes to run a deployment's files on one machine.

package deploy

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/testkit"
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
