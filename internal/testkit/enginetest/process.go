package enginetest

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const marker = "run-the-stand-in-engine"

// Command returns a command that runs a stand-in as a process, until SIGTERM.
// It is the test binary, whose TestMain must be Main.
func Command(o Options) []string {
	self, _ := os.Executable()
	options, _ := json.Marshal(o)
	return []string{self, marker, string(options)}
}

// Main runs the tests, or the stand-in of Command.
func Main(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != marker {
		os.Exit(m.Run())
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var o Options
	_ = json.Unmarshal([]byte(os.Args[2]), &o)
	e, err := listen(o)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Printf("engine pid %d\n", os.Getpid())
	<-ctx.Done()
	fmt.Println("engine got SIGTERM")
	e.Stop()
}

// Process is a child of the test. Its process group is killed when the test ends.
type Process struct {
	t      testing.TB
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// Run starts a command with only PATH and env as its environment, so that it
// picks up no proxy, credential or KVREGISTRY_ variable.
func Run(t testing.TB, env []string, command ...string) *Process {
	t.Helper()
	dir := t.TempDir()
	p := &Process{t: t, cmd: exec.Command(command[0], command[1:]...), log: filepath.Join(dir, "output"), exited: make(chan struct{})}
	out, err := os.Create(p.log)
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	p.cmd.Stdout, p.cmd.Stderr = out, out
	p.cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "GORACE=atexit_sleep_ms=0"}, env...)
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := p.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = p.cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(func() {
		p.Kill()
		if output := p.Output(); t.Failed() {
			t.Logf("%q ended with:\n%s", command, output[max(len(output)-2500, 0):])
		}
	})
	return p
}

// Output is what the process and its children have written to both streams.
func (p *Process) Output() string {
	output, _ := os.ReadFile(p.log)
	return string(output)
}

// Await waits for a match in the output, and returns its last group.
func (p *Process) Await(pattern string) string {
	p.t.Helper()
	var match []string
	re := regexp.MustCompile(pattern)
	registrytest.Eventually(p.t, "the output has "+pattern, func() bool {
		match = re.FindStringSubmatch(p.Output())
		return match != nil
	})
	return match[len(match)-1]
}

// KillEngine ends the stand-in that this process runs, as kill -9 does.
func (p *Process) KillEngine() {
	p.t.Helper()
	pid, _ := strconv.Atoi(p.Await(`engine pid (\d+)\n`))
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
		p.t.Fatal(err)
	}
}

// Signal sends sig to the process alone.
func (p *Process) Signal(sig syscall.Signal) { _ = p.cmd.Process.Signal(sig) }

// Running reports whether the process has not exited yet.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Kill ends the process's group as kill -9 does.
func (p *Process) Kill() {
	if p.Running() {
		_ = syscall.Kill(-p.cmd.Process.Pid, syscall.SIGKILL)
	}
	<-p.exited
}

// Wait returns the exit code.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(registrytest.Patience):
		p.t.Fatalf("%s has not exited", p.cmd.Path)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Terminate sends SIGTERM, and returns the exit code.
func (p *Process) Terminate() int {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}
