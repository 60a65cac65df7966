package main

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// process is a server that a measure started. It is killed when the measure ends.
type process struct {
	pid
	address string
	*testkit.Process
}

// start runs a server that will listen on port, and returns once ready succeeds.
func (b *bench) start(ctx context.Context, port *testkit.Port, ready func() error, command ...string) *process {
	child := &testkit.Process{Path: command[0], Args: command[1:], LogFile: filepath.Join(b.scratch, fmt.Sprint(port.Number, ".log"))}
	check(child.Start())
	b.atEnd(child.Kill)
	// An interrupt also ends the requests that wait for this server.
	context.AfterFunc(ctx, child.Kill)
	p := &process{pid(child.Cmd.Process.Pid), port.Addr, child}
	// Process.Until asks too seldom to time a start.
	if err := await(ctx, filepath.Base(command[0])+" serves", func() error {
		check(child.Crashed())
		return ready()
	}); err != nil {
		failf("%w; its log ends:\n%s", err, child.LogTail(20))
	}
	return p
}

// freePort returns a port that stays free until the measure ends.
func (b *bench) freePort() *testkit.Port {
	port := must(testkit.ReservePort())
	b.atEnd(port.Close)
	return port
}
