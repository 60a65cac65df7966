package agent

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/term"
)

// The exit codes of a shell.
const (
	exitNotExecutable = 126
	exitNotFound      = 127
	exitSignalBase    = 128
)

// process is the engine, as a child in a process group of its own. A terminal's
// Ctrl-C then reaches it once, through the agent.
type process struct {
	pid int
	// exited gets the exit code: 128 + n after signal n.
	exited chan int
}

// startProcess gives the child the agent's own output, so nothing is copied or buffered.
func startProcess(command, env []string) (*process, error) {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if !term.IsTerminal(int(os.Stdin.Fd())) { // A background group that reads its terminal is stopped.
		cmd.Stdin = os.Stdin
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	endWithParent(cmd.SysProcAttr)

	p, started := &process{exited: make(chan int, 1)}, make(chan error)
	go func() {
		// Linux sends the parent-death signal when this thread ends, so it must live as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := cmd.Start(); err != nil {
			started <- err
			return
		}
		p.pid = cmd.Process.Pid
		close(started)
		p.exited <- p.wait()
		_ = cmd.Process.Release()
	}()
	return p, <-started
}

func exitCodeOfFailedStart(err error) int {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitNotFound
	}
	return exitNotExecutable
}

// wait also reaps every orphan when the agent is a container's PID 1.
func (p *process) wait() int {
	which := p.pid
	if os.Getpid() == 1 {
		which = -1
	}
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(which, &status, 0, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return 1
		case pid != p.pid:
		case status.Signaled():
			return exitSignalBase + int(status.Signal())
		default:
			return status.ExitStatus()
		}
	}
}

// signal goes to the engine alone, which stops its own workers in its own order.
func (p *process) signal(s syscall.Signal) { _ = syscall.Kill(p.pid, s) }

// killGroup ends the workers of a dead engine, which would keep its GPUs and ports.
func (p *process) killGroup() { _ = syscall.Kill(-p.pid, syscall.SIGKILL) }
