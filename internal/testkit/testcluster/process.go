package testcluster

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Process is a command that can be killed, frozen and started again. It dies
// with the process that started it.
type Process struct {
	Path string
	Args []string
	// Env is added to an environment that has no settings for etcd or kvregistry.
	Env []string
	// LogFile takes the output of every start.
	LogFile string

	mu     sync.Mutex
	cmd    *exec.Cmd
	exited chan struct{}
	killed bool
	frozen bool
}

// Start runs the command, unless it is running.
func (p *Process) Start() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive() {
		return nil
	}
	log, err := os.OpenFile(p.LogFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(p.Path, p.Args...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "ETCD_") || strings.HasPrefix(v, "KVREGISTRY_")
	}), p.Env...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, childAttributes()
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The parent whose death kills the child is this thread.
		runtime.LockOSThread()
		defer close(exited)
		err := cmd.Start()
		if started <- err; err == nil {
			_ = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	p.cmd, p.exited, p.killed, p.frozen = cmd, exited, false, false
	return nil
}

func (p *Process) alive() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.cmd != nil
	}
}

// Running reports whether the process is alive and not frozen.
func (p *Process) Running() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.alive() && !p.frozen
}

// Crashed returns an error if the process ended without Kill.
func (p *Process) Crashed() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cmd == nil || p.killed || p.alive() {
		return nil
	}
	return fmt.Errorf("%s ended by itself (%v):\n%s", p.LogFile, p.cmd.ProcessState, p.LogTail(20))
}

// Pid returns the id of the latest start.
func (p *Process) Pid() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cmd.Process.Pid
}

// Kill is kill -9, and returns when the process is gone.
func (p *Process) Kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive() {
		p.killed = true
		_ = p.cmd.Process.Kill()
		<-p.exited
	}
}

// Freeze sends SIGSTOP.
func (p *Process) Freeze() { p.signal(syscall.SIGSTOP) }

// Thaw sends SIGCONT.
func (p *Process) Thaw() { p.signal(syscall.SIGCONT) }

func (p *Process) signal(s syscall.Signal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive() {
		p.frozen = s == syscall.SIGSTOP
		_ = p.cmd.Process.Signal(s)
	}
}

// Log returns all that the command has written.
func (p *Process) Log() string {
	log, _ := os.ReadFile(p.LogFile) // There is none before the first start.
	return string(log)
}

// LogTail returns the last lines of Log.
func (p *Process) LogTail(lines int) string {
	all := slices.Collect(strings.Lines(p.Log()))
	return strings.Join(all[max(len(all)-lines, 0):], "")
}

// Await calls check until it passes, the process crashes or ctx ends.
func (p *Process) Await(ctx context.Context, check func(context.Context) error) error {
	for {
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		err := check(attempt)
		if cancel(); err == nil {
			return nil
		}
		if err := p.Crashed(); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", p.LogFile, err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}
