package registrytest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// build makes bin/kvregistry, once for each test binary. go leaves the file
// alone when it is up to date.
var build = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("KVREGISTRY_TEST_BINARY"); path != "" {
		return path, nil
	}
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("finding the module: %w", err)
	}
	root := filepath.Dir(strings.TrimSpace(string(module)))
	path := filepath.Join(root, "bin", "kvregistry")
	cmd := exec.Command("go", "build", "-o", path, "./cmd/kvregistry")
	cmd.Dir = root
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building kvregistry: %w\n%s", err, out)
	}
	return path, nil
})

// Binary returns the path of the kvregistry binary: KVREGISTRY_TEST_BINARY, or one that it builds.
func Binary(t testing.TB) string {
	t.Helper()
	path, err := build()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// Process is `kvregistry serve` as a process. It is killed when the test ends.
type Process struct {
	URL string
	Cmd *exec.Cmd

	log    logBuffer
	exited chan struct{}
	err    error
}

// Serve returns once the server listens. The arguments come after, and so
// override, a free port, a temporary data directory and no settling time.
func Serve(t testing.TB, args ...string) *Process {
	t.Helper()
	defaults := []string{"serve", "--listen", "127.0.0.1:0", "--data-dir", t.TempDir(), "--settle", "0s"}
	p := &Process{Cmd: exec.Command(Binary(t), slices.Concat(defaults, args)...), exited: make(chan struct{})}
	p.Cmd.Stderr = &p.log
	if err := p.Cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		p.err = p.Cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.Kill()
		p.log.showOnFailure(t)
	})
	listening := regexp.MustCompile(`"url":"([^"]+)".*"listening"`)
	Eventually(t, "the registry listens", func() bool {
		select {
		case <-p.exited:
			t.Fatalf("the registry exited: %v", p.err)
		default:
		}
		if match := listening.FindStringSubmatch(p.Log()); match != nil {
			p.URL = match[1]
		}
		return p.URL != ""
	})
	return p
}

// Log returns what the server has written to standard error.
func (p *Process) Log() string { return p.log.String() }

// Kill ends the server as kill -9 does.
func (p *Process) Kill() {
	_ = p.Cmd.Process.Kill()
	<-p.exited
}

// Terminate sends SIGTERM, and returns how the server exited.
func (p *Process) Terminate() error {
	_ = p.Cmd.Process.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
		return p.err
	case <-time.After(Patience):
		return fmt.Errorf("the registry still runs %v after SIGTERM", Patience)
	}
}
