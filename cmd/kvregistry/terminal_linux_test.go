package main

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// onTerminal starts a command whose standard input is a pseudo-terminal.
func (sh *shell) onTerminal(args ...string) (j *job, keyboard *os.File) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	testkit.Check(sh, err)
	sh.Cleanup(func() { keyboard.Close() })
	number, err := unix.IoctlGetInt(int(keyboard.Fd()), unix.TIOCGPTN)
	testkit.Check(sh, err)
	testkit.Check(sh, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	return sh.startReading(fmt.Sprint("/dev/pts/", number), args...), keyboard
}

func TestATerminalIsAskedFirst(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 1, "192.0.2.1")
	answer := func(text string, meanwhile func(), args ...string) transcript {
		j, keyboard := sh.onTerminal(args...)
		j.await("[y/N]")
		meanwhile()
		fmt.Fprintln(keyboard, text)
		return j.wait()
	}
	answer("", func() {}, "drain", "p").exited(1).remarks("no ready prefill", "nothing was drained")
	answer("n", func() {}, "evict", "p").exited(1).remarks("nothing was evicted")
	answer("y", func() { sh.publish("p", engine.Prefill, 1, "192.0.2.1") }, "evict", "p").exited(1).remarks("superseded")
	sh.run(0, "get", "p").prints(`^State: +ready$`)
	answer("Yes", func() {}, "drain", "p").exited(0).prints("p is draining")
}
