package testcluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
)

// etcdVariable names an etcd to run in place of the one in go.mod.
const etcdVariable = "KVREGISTRY_TEST_ETCD"

var etcdBinary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv(etcdVariable); path != "" {
		return path, nil
	}
	return Build("etcd", "./internal/testkit/testcluster/etcd")
})

// EtcdBinary returns the path in KVREGISTRY_TEST_ETCD, or else builds bin/etcd.
func EtcdBinary() (string, error) { return etcdBinary() }

// Root returns the module's directory.
func Root() (string, error) {
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("finding the module: %w", err)
	}
	return filepath.Dir(strings.TrimSpace(string(module))), nil
}

// Build compiles a command of the module to bin/name, and returns that path.
// go leaves the file alone when it is up to date.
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
	unlock, err := lockFile(path + ".lock")
	if err != nil {
		return "", err
	}
	defer unlock()
	cmd := exec.Command("go", append(append([]string{"build", "-buildvcs=false", "-o", path}, flags...), pkg)...)
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", name, err, out)
	}
	return path, nil
}

func lockFile(path string) (unlock func(), err error) {
	f, err := fileutil.LockFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return nil, fmt.Errorf("locking %s: %w", path, err)
	}
	return func() { _ = f.Close() }, nil
}
