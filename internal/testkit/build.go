package testkit

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
)

// builtOnce returns the path in the variable, or else builds the command.
func builtOnce(variable, name, pkg string) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		if path := os.Getenv(variable); path != "" {
			return path, nil
		}
		return Build(name, pkg)
	})
}

var (
	// RegistryBinary returns the path in KVREGISTRY_TEST_BINARY, or else builds bin/kvregistry.
	RegistryBinary = builtOnce("KVREGISTRY_TEST_BINARY", "kvregistry", "./cmd/kvregistry")
	// EtcdBinary returns the path in KVREGISTRY_TEST_ETCD, or else builds bin/etcd at the version in go.mod.
	EtcdBinary = builtOnce("KVREGISTRY_TEST_ETCD", "etcd", "./internal/testkit/testcluster/etcd")
)

// Root returns the module's directory.
func Root() (string, error) {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("finding the module: %w", err)
	}
	return filepath.Dir(strings.TrimSpace(string(module))), nil
}

// Build compiles a command of the module to bin/name, and returns that path.
// go leaves the file alone when it is up to date. A first flag of -C names
// another source tree.
func Build(name, pkg string, flags ...string) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	path := filepath.Join(root, "bin", name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	// The tests of several packages may all ask at once.
	lock, err := fileutil.LockFile(path+".lock", os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return "", fmt.Errorf("locking %s: %w", path, err)
	}
	defer lock.Close()
	cmd := exec.Command("go", slices.Concat([]string{"build"}, flags, []string{"-buildvcs=false", "-o", path, pkg})...)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", name, err, out)
	}
	return path, nil
}
