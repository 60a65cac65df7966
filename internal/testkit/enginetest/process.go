package enginetest

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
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
	e, err := Listen(o)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Printf("engine pid %d\n", os.Getpid())
	<-ctx.Done()
	fmt.Println("engine got SIGTERM")
	e.Stop()
}

// Process is a child of the test that may run a stand-in.
type Process struct {
	*testkit.Child
	t testing.TB
}

// Run is testkit.Run.
func Run(t testing.TB, env []string, command ...string) *Process {
	t.Helper()
	return &Process{testkit.Run(t, env, command...), t}
}

// KillEngine ends the stand-in that this process runs, as kill -9 does.
func (p *Process) KillEngine() {
	p.t.Helper()
	pid, _ := strconv.Atoi(p.Await(`engine pid (\d+)\n`))
	testkit.Check(p.t, syscall.Kill(pid, syscall.SIGKILL))
}
