package chaos

import (
	"os"
	"path/filepath"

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

// overlay writes the overlay that takes the safeguard out to dir, and returns its path.
func (m Mutant) overlay(dir string) (string, error) {
	return testkit.Overlay(dir, m.file, m.from, m.to)
}

// Build returns the path of the mutant's binary.
func (m Mutant) Build() (string, error) {
	dir, err := os.MkdirTemp("", "mutant-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	overlay, err := m.overlay(dir)
	if err != nil {
		return "", err
	}
	return testkit.Build(filepath.Join("mutants", m.Name), "./cmd/kvregistry", "-overlay", overlay)
}
