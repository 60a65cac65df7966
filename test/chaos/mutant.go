package chaos

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

// Mutant is the server with one safeguard taken out. It is built through an
// overlay, so the product has no switch for it.
type Mutant struct {
	Name string
	// Expect is what the checker must find.
	Expect []validate.Breach

	file, from, to string
}

// Mutants returns them all.
func Mutants() []Mutant {
	return []Mutant{{
		Name:   "no-fence",
		Expect: []validate.Breach{validate.OldBootServed, validate.NotLinearizable},
		file:   "registry/internal/store/commit.go",
		from:   `clientv3.Compare(clientv3.ModRevision(keys.fence(at)), "=", fence),`,
	}, {
		Name:   "no-freshness-read",
		Expect: []validate.Breach{validate.OldBootServed, validate.NotLinearizable},
		file:   "registry/reader.go",
		from:   `return !r.barrier.SyncPromptly()`,
		to:     `return false`,
	}, {
		Name:   "no-refusal-of-old-boots",
		Expect: []validate.Breach{validate.OldBootReturned, validate.NotLinearizable},
		file:   "registry/checks.go",
		from:   `return superseded(b, reg.BootID)`,
	}}
}

// edit returns the path of the source file, and its text without the safeguard.
func (m Mutant) edit() (path, text string, err error) {
	root, err := testkit.Root()
	if err != nil {
		return "", "", err
	}
	path = filepath.Join(root, m.file)
	source, err := os.ReadFile(path)
	if err != nil {
		return "", "", err
	}
	if n := strings.Count(string(source), m.from); n != 1 {
		return "", "", fmt.Errorf("%s has %q %d times, not once: update the mutant %s in test/chaos/mutant.go", m.file, m.from, n, m.Name)
	}
	return path, strings.Replace(string(source), m.from, m.to, 1), nil
}

// Build returns the path of the mutant's binary.
func (m Mutant) Build() (string, error) {
	path, text, err := m.edit()
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp("", "mutant-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	edited, overlay := filepath.Join(dir, "edited.go"), filepath.Join(dir, "overlay.json")
	mapping, err := json.Marshal(map[string]map[string]string{"Replace": {path: edited}})
	if err := errors.Join(err, os.WriteFile(edited, []byte(text), 0o644), os.WriteFile(overlay, mapping, 0o644)); err != nil {
		return "", err
	}
	return testkit.Build(filepath.Join("mutants", m.Name), "./cmd/kvregistry", "-overlay", overlay)
}
