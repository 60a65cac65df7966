package testkit

import (
	"context"
	"net"
	"os/exec"
	"sync"
	"testing"
)

func TestReservedPortIsFreeAtOnceWhileProcessesStart(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	var starting sync.WaitGroup
	defer starting.Wait()
	defer stop()
	for range 4 {
		starting.Go(func() {
			for ctx.Err() == nil {
				_ = exec.Command("true").Run()
			}
		})
	}
	for range 500 {
		l, err := net.Listen("tcp", FreeAddress(t))
		Check(t, err)
		Check(t, l.Close())
	}
}

func TestPortThatIsListenedOnIsNotFree(t *testing.T) {
	port := FreePort(t)
	l, err := net.Listen("tcp", Address(port))
	Check(t, err)
	defer l.Close()
	if canBind(port) {
		t.Errorf("port %d passes for free", port)
	}
}
