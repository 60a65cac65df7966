package testkit

import (
	"context"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/internal/retry"
)

// CPUTime returns what the process has used, or 0 once it has gone.
func (p *Process) CPUTime() time.Duration {
	const scheduled = 2 // The kind of a process's CPU clock, in the low bits of its id.
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^p.PID()<<3|scheduled), &used)
	return time.Duration(used.Nano())
}

// Squeeze stands in for a cgroup's quota, which needs root. Until release, it stops the
// process whenever that is over its share of a core, which is given out every 100 ms.
func (p *Process) Squeeze(share float64) (release func()) {
	const period = 100 * time.Millisecond
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		defer p.Signal(syscall.SIGCONT)
		quota := time.Duration(share * float64(period))
		allowed, next := p.CPUTime(), time.Now()
		for pause := time.Duration(0); retry.Sleep(ctx, pause); {
			used := p.CPUTime()
			if !time.Now().Before(next) {
				allowed, next = min(allowed, used)+quota, next.Add(period) // Debt carries over, and credit does not.
			}
			signal := syscall.SIGCONT
			pause = time.Millisecond
			if used >= allowed {
				signal, pause = syscall.SIGSTOP, time.Until(next)
			}
			p.Signal(signal)
		}
	})
	return func() { cancel(); running.Wait() }
}
