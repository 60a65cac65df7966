package testkit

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

	"github.com/kvregistry/kvregistry/internal/retry"
)

// Process is a command that can be killed, frozen and started again. It dies
// with the process that started it.
type Process struct {
	Path string
	Args []string
	// Env is the whole environment. The default is this process's, without its settings for etcd and kvregistry.
	Env []string
	// LogFile takes the output of every start.
	LogFile string
	// Cmd is the latest start.
	Cmd *exec.Cmd

	mu     sync.Mutex
	exited chan struct{}
	killed bool
	frozen bool
}

// Start runs the command, or sends SIGCONT if it has not exited.
func (p *Process) Start() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive() {
		p.frozen = false
		_ = p.Cmd.Process.Signal(syscall.SIGCONT)
		return nil
	}
	log, err := os.OpenFile(p.LogFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(p.Path, p.Args...)
	cmd.Env = p.Env
	if p.Env == nil {
		cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool {
			return strings.HasPrefix(v, "ETCD_") || strings.HasPrefix(v, "KVREGISTRY_")
		})
	}
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, childAttributes()
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The parent whose death kills the child is this thread.
		runtime.LockOSThread()
		defer close(exited)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	p.Cmd, p.exited, p.killed, p.frozen = cmd, exited, false, false
	return nil
}

func (p *Process) alive() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.Cmd != nil
	}
}

// PID returns the id of the latest start. Unlike Cmd, it may be read during a Start.
func (p *Process) PID() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.Cmd.Process.Pid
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
	if p.Cmd == nil || p.killed || p.alive() {
		return nil
	}
	return fmt.Errorf("%s ended by itself (%v):\n%s", p.LogFile, p.Cmd.ProcessState, p.LogTail(20))
}

// Kill sends SIGKILL to the process and its group, and returns when the process is gone.
func (p *Process) Kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive() {
		p.killed = true
		_ = syscall.Kill(-p.Cmd.Process.Pid, syscall.SIGKILL)
		<-p.exited
	}
}

// Freeze sends SIGSTOP.
func (p *Process) Freeze() { p.Signal(syscall.SIGSTOP) }

// Signal sends s to the process alone.
func (p *Process) Signal(s syscall.Signal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.alive() {
		p.frozen = s == syscall.SIGSTOP || p.frozen && s != syscall.SIGCONT
		_ = p.Cmd.Process.Signal(s)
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

// Until calls check until it passes, the process crashes or ctx ends.
func (p *Process) Until(ctx context.Context, check func(context.Context) error) error {
	for {
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		err := check(attempt)
		cancel()
		if err == nil {
			return nil
		}
		if err := p.Crashed(); err != nil {
			return err
		}
		if !retry.Sleep(ctx, 50*time.Millisecond) {
			return fmt.Errorf("waiting for %s: %w", p.LogFile, err)
		}
	}
}
