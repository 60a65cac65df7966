// Package testkit runs processes, picks ports, builds binaries and breaks
// connections, for the tests and the benchmarks. All of it stays on loopback.
package testkit

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

// WaitTimeout is how long a test waits for what should happen at once. It allows
// for a loaded machine, and asserts no speed.
const WaitTimeout = 30 * time.Second

const noNamespace = "third-party programs need a loopback-only network namespace, and none can be made here: run as root, or allow user namespaces"

// Eventually fails the test unless the condition comes to hold.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(WaitTimeout); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ReadFile returns a file's text.
func ReadFile(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	Check(t, err)
	return string(data)
}

// WriteFile returns the path of the file that it wrote.
func WriteFile(t testing.TB, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	Check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}
