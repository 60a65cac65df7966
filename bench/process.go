package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// process is a server that a measure started. It is killed when the measure ends.
type process struct {
	pid
	name, address string
	kill          func()
}

// start runs a server that will listen on address, and returns once ready succeeds.
func (b *bench) start(ctx context.Context, address string, ready func() error, command ...string) (*process, error) {
	child := &testkit.Process{Path: command[0], Args: command[1:], LogFile: filepath.Join(b.scratch, portOf(address)+".log")}
	if err := child.Start(); err != nil {
		return nil, err
	}
	b.atEnd(child.Kill)
	// An interrupt also ends the requests that wait for this server.
	context.AfterFunc(ctx, child.Kill)
	p := &process{pid(child.Cmd.Process.Pid), filepath.Base(command[0]), address, child.Kill}
	// Process.Until asks too seldom to time a start.
	if err := await(ctx, p.name+" serves", func() error {
		if !child.Running() {
			return nil
		}
		return ready()
	}); err != nil {
		return nil, fmt.Errorf("%w; its log ends:\n%s", err, child.LogTail(20))
	}
	return p, child.Crashed()
}

// freeAddresses returns loopback addresses that stay free until the measure ends.
func (b *bench) freeAddresses(n int) (addresses []string, err error) {
	for range n {
		port, err := testkit.ReservePort()
		if err != nil {
			return nil, err
		}
		b.atEnd(port.Close)
		addresses = append(addresses, port.Addr)
	}
	return addresses, nil
}

func portOf(address string) string { return address[strings.LastIndexByte(address, ':')+1:] }
