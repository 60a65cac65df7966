package admission

import (
	"context"
	"os"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
)

const probeInterval = 50 * time.Millisecond

// probeDelay keeps measuring how long a request that has arrived waits for its handler. It sends a byte to itself through
// a pipe, which then queues where requests do: in the kernel's list of ready files, for a goroutine, and for a core.
func probeDelay(ctx context.Context, observe func(delay time.Duration, now time.Time)) error {
	in, out, err := os.Pipe()
	if err != nil {
		return err
	}
	arrived := make(chan struct{})
	go func() {
		defer close(arrived)
		defer in.Close()
		for buffer := make([]byte, 1); ; arrived <- struct{}{} {
			if _, err := in.Read(buffer); err != nil {
				return
			}
		}
	}()
	defer func() {
		_ = out.Close()
		<-arrived
	}()
	for due := time.Now().Add(probeInterval); retry.Sleep(ctx, probeInterval); due = time.Now().Add(probeInterval) {
		if _, err := out.Write([]byte{0}); err != nil {
			return err
		}
		<-arrived
		observe(time.Since(due), time.Now())
	}
	return nil
}
