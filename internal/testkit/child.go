package testkit

import (
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"
)

// Child is a Process that belongs to a test, and is killed when the test ends.
type Child struct {
	*Process
	t testing.TB
}

// Run starts a command with only PATH and env as its environment, so that it
// picks up no proxy, credential or KVREGISTRY_ variable.
func Run(t testing.TB, env []string, command ...string) *Child {
	t.Helper()
	dir := t.TempDir()
	p := &Process{
		Path: command[0], Args: command[1:], LogFile: filepath.Join(dir, "output"),
		Env: append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "GORACE=atexit_sleep_ms=0"}, env...),
	}
	Check(t, p.Start())
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			t.Logf("%q ended with:\n%s", command, p.LogTail(25))
		}
	})
	return &Child{p, t}
}

// Output is what the process and its children have written to both streams.
func (c *Child) Output() string { return c.Log() }

// Await waits for a match in the output, and returns its last group.
func (c *Child) Await(pattern string) string {
	c.t.Helper()
	var match []string
	re := regexp.MustCompile(pattern)
	Eventually(c.t, "the output has "+pattern, func() bool {
		match = re.FindStringSubmatch(c.Log())
		return match != nil
	})
	return match[len(match)-1]
}

// Wait returns the exit code.
func (c *Child) Wait() int {
	c.t.Helper()
	select {
	case <-c.exited:
	case <-time.After(WaitTimeout):
		c.t.Fatalf("%s has not exited", c.Path)
	}
	return c.Cmd.ProcessState.ExitCode()
}

// Terminate sends SIGTERM, and returns the exit code.
func (c *Child) Terminate() int {
	c.t.Helper()
	c.Signal(syscall.SIGTERM)
	return c.Wait()
}
