package agent

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"syscall"
	"time"

	"golang.org/x/term"
)

// The exit codes of a shell.
const (
	exitNotExecutable = 126
	exitNotFound      = 127
	exitSignalBase    = 128
)

// stopTimeout is how long an engine gets to stop after its start script has.
const stopTimeout = 30 * time.Second

// ending is how a process ended.
type ending struct {
	// code is 128 + n after signal n.
	code   int
	signal syscall.Signal
}

// process is the engine, as a child in a process group of its own. A terminal's
// Ctrl-C then reaches it once, through the agent.
type process struct {
	pid    int
	family *family
	exited chan ending
}

// startProcess gives the child the agent's own output, so nothing is copied or buffered.
func startProcess(command, env []string) (*process, error) {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = env
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if !term.IsTerminal(int(os.Stdin.Fd())) { // A background group that reads its terminal is stopped.
		cmd.Stdin = os.Stdin
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}

	p, started := &process{family: newFamily(cmd.SysProcAttr), exited: make(chan ending, 1)}, make(chan error)
	go func() {
		// Linux sends the parent-death signal when this thread ends, so it must live as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := cmd.Start(); err != nil {
			started <- err
			return
		}
		p.pid = cmd.Process.Pid
		p.family.tie(p.pid)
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

// wait also reaps the orphans that the agent has adopted.
func (p *process) wait() ending {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return ending{code: 1}
		case pid != p.pid:
		case status.Signaled():
			return ending{exitSignalBase + int(status.Signal()), status.Signal()}
		default:
			return ending{code: status.ExitStatus()}
		}
	}
}

// signal goes to the engine alone, which stops its own workers in its own order.
func (p *process) signal(s syscall.Signal) { _ = syscall.Kill(p.pid, s) }

// stopRest is for a process that died of the signal to stop. If it was a start script without
// exec, the engine is still there and has heard nothing. Another signal to stop ends the wait.
func (p *process) stopRest(s syscall.Signal, signals <-chan os.Signal) {
	for _, group := range p.groups() {
		_ = syscall.Kill(-group, s)
	}
	for timeout := time.After(stopTimeout); p.lives(); {
		select {
		case <-timeout:
			return
		case again := <-signals:
			if again == syscall.SIGTERM || again == syscall.SIGINT {
				return
			}
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// groups lists the process groups that the engine's processes are in.
func (p *process) groups() []int {
	groups := append(p.family.groups(), p.pid)
	slices.Sort(groups)
	return slices.Compact(groups)
}

// lives first reaps the orphans that have ended, which would still take a signal.
func (p *process) lives() bool {
	for {
		if pid, _ := syscall.Wait4(-1, nil, syscall.WNOHANG, nil); pid <= 0 {
			return syscall.Kill(-p.pid, 0) == nil || len(p.family.groups()) > 0
		}
	}
}

// killRest ends the workers of a dead engine, which would keep its GPUs and ports.
// One of them may start a new group meanwhile, so it goes on until it finds none.
func (p *process) killRest() {
	killed := map[int]bool{}
	for before := -1; before < len(killed); {
		before = len(killed)
		for _, group := range p.groups() {
			killed[group] = true
			_ = syscall.Kill(-group, syscall.SIGKILL)
		}
	}
}
