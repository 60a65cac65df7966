package agent

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// highDescriptor is above the numbers that shell scripts and socket activation use.
const highDescriptor = 100

// endWithAgent keeps an engine from outliving a killed agent, unregistered and in the way of its
// successor. The caller passes the child's process group to tieGroup once that has started.
//
// The parent-death signal would stop at a start script. So the engine also inherits the reading end
// of a pipe, which makes the kernel signal the whole group when the agent's end of it closes.
func endWithAgent(attr *syscall.SysProcAttr) (tieGroup func(group int)) {
	attr.Pdeathsig = syscall.SIGTERM
	// An engine whose script has ended becomes the agent's child, which can then wait for it.
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	var ends [2]int // Both stay open for the agent's life.
	if unix.Pipe2(ends[:], unix.O_CLOEXEC) != nil {
		return func(int) {}
	}
	reader := uintptr(ends[0])
	_, _ = unix.FcntlInt(reader, unix.F_DUPFD, highDescriptor) // The copy is inherited.
	return func(group int) {
		_, _ = unix.FcntlInt(reader, unix.F_SETOWN, -group)
		_, _ = unix.FcntlInt(reader, unix.F_SETSIG, int(syscall.SIGTERM))
		_, _ = unix.FcntlInt(reader, unix.F_SETFL, unix.O_ASYNC)
	}
}
