package registrytest

import (
	"fmt"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Binary returns the path of the kvregistry binary: KVREGISTRY_TEST_BINARY, or one that it builds.
func Binary(t testing.TB) string {
	t.Helper()
	path, err := testkit.RegistryBinary()
	testkit.Check(t, err)
	return path
}

// Process is `kvregistry serve` as a process. It is killed when the test ends.
type Process struct {
	*testkit.Child
	URL string
}

// Serve returns once the server listens. The arguments come after, and so
// override, a free port, a temporary data directory and no settling time.
func Serve(t testing.TB, args ...string) *Process {
	t.Helper()
	defaults := []string{Binary(t), "serve", "--listen", "127.0.0.1:0", "--data-dir", t.TempDir(), "--settle", "0s"}
	child := testkit.Run(t, nil, append(defaults, args...)...)
	return &Process{child, child.Await(`"url":"([^"]+)".*"listening"`)}
}

// Terminate sends SIGTERM, and returns an error unless the server exits with 0.
func (p *Process) Terminate() error {
	if code := p.Child.Terminate(); code != 0 {
		return fmt.Errorf("the registry exited with %d", code)
	}
	return nil
}
