package chaos

import (
	"os"
	"path/filepath"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/test/chaos/faults"
	"github.com/kvregistry/kvregistry/test/chaos/history"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

// Mutant is the server with one safeguard taken out. It is built through an
// overlay, so the product has no switch for it.
type Mutant struct {
	Name string
	// Expect is what the checker must find.
	Expect []validate.Breach

	// Fault is the one under which the safeguard matters, and MaxHold the longest that it lasts.
	Fault   string
	MaxHold time.Duration

	file, from, to string
}

// Mutants returns them all.
func Mutants() []Mutant {
	return []Mutant{{
		Name:    "no-fence",
		Expect:  []validate.Breach{validate.OldBootServed, validate.NotLinearizable},
		Fault:   faults.SlowReplica,
		MaxHold: history.TTL,
		file:    "registry/internal/store/commit.go",
		from:    `clientv3.Compare(clientv3.ModRevision(keys.fence(at)), "=", fence),`,
	}, {
		Name:    "no-freshness-read",
		Expect:  []validate.Breach{validate.OldBootServed, validate.NotLinearizable},
		Fault:   faults.SlowReplica,
		MaxHold: history.TTL,
		file:    "registry/reader.go",
		from:    `return !r.barrier.SyncPromptly()`,
		to:      `return false`,
	}, {
		Name:    "no-refusal-of-old-boots",
		Expect:  []validate.Breach{validate.OldBootReturned, validate.NotLinearizable},
		Fault:   faults.SlowReplica,
		MaxHold: history.TTL,
		file:    "registry/checks.go",
		from:    `return superseded(b, reg.BootID)`,
	}, {
		Name:    "no-doubt-of-expiries",
		Expect:  []validate.Breach{validate.FalseExpiry},
		Fault:   faults.KillAll,
		MaxHold: 2 * history.TTL,
		file:    "registry/internal/view/health.go",
		from:    `func (v *View) markUnsettled(reason string, now time.Time) {`,
		to:      `func (v *View) markUnsettled(reason string, now time.Time) { return`,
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
