package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

const (
	quietNamespace = "quiet"
	fedEngines     = 4
	// lookInterval is how often the feed's file is read. Each write of it is a rename.
	lookInterval = 5 * time.Millisecond
)

// fedFleet is stand-in engines that stay healthy, under real agents, and a real feed
// that writes them to llm-d's discovery file. No engine may ever leave that file.
type fedFleet struct {
	file      string
	ports     []int
	processes []*testkit.Process
	closers   []func()

	stopLooking func()
	dropped     []validate.Violation
}

// startFedFleet returns once every engine is fed. The fleet must be closed, also after an error.
func startFedFleet(ctx context.Context, binary, dir string, urls []string, ttl time.Duration) (*fedFleet, error) {
	f := &fedFleet{file: filepath.Join(dir, "endpoints.yaml"), stopLooking: func() {}}
	run := func(name string, first int, args ...string) error {
		servers := strings.Join(slices.Concat(urls[first%len(urls):], urls[:first%len(urls)]), ",")
		p := &testkit.Process{Path: binary, Args: append(args, "--namespace", quietNamespace, "--server", servers), LogFile: filepath.Join(dir, name+".log")}
		f.processes, f.closers = append(f.processes, p), append(f.closers, p.Kill)
		return p.Start()
	}
	for i := range fedEngines {
		port, err := testkit.ReservePort()
		if err != nil {
			return f, err
		}
		f.ports, f.closers = append(f.ports, port.Number), append(f.closers, port.Close)
		options := enginetest.Options{Role: []engine.Role{engine.Prefill, engine.Decode}[i%2], Connector: engine.NIXL, Port: port.Number}
		standIn, err := enginetest.Listen(options)
		if err != nil {
			return f, err
		}
		f.closers = append(f.closers, standIn.Stop)
		name := fmt.Sprint("fed-", i)
		if err := run(name, i, append([]string{"agent", "--name", name, "--ttl", ttl.String()}, options.Flags()...)...); err != nil {
			return f, err
		}
	}
	if err := run("feed", 0, "feed", "llm-d", f.file); err != nil {
		return f, err
	}
	for len(f.absent()) > 0 {
		if err := f.crashed(); err != nil || !retry.Sleep(ctx, lookInterval) {
			return f, fmt.Errorf("waiting for the feed to list every engine: %w", errors.Join(err, ctx.Err()))
		}
	}
	looking, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { f.look(looking) })
	f.stopLooking = func() { stop(); running.Wait() }
	return f, nil
}

// absent returns the engines that the feed's file lacks.
func (f *fedFleet) absent() (engines []int) {
	listed, _ := os.ReadFile(f.file) // Without the file, all are absent.
	for i, port := range f.ports {
		if !strings.Contains(string(listed), strconv.Quote(strconv.Itoa(port))) {
			engines = append(engines, i)
		}
	}
	return engines
}

func (f *fedFleet) look(ctx context.Context) {
	var before []int
	for retry.Sleep(ctx, lookInterval) {
		now := f.absent()
		for _, i := range now {
			if !slices.Contains(before, i) {
				f.dropped = append(f.dropped, validate.Violation{Breach: validate.HealthyEngineDropped, Evidence: fmt.Sprintf("fed-%d, at %s", i, time.Now().Format(time.StampMilli))})
			}
		}
		before = now
	}
}

func (f *fedFleet) crashed() (err error) {
	for _, p := range f.processes {
		err = errors.Join(err, p.Crashed())
	}
	return err
}

// close returns the drops that it saw, and an error if an agent or the feed has exited.
func (f *fedFleet) close() ([]validate.Violation, error) {
	f.stopLooking()
	err := f.crashed()
	for _, end := range slices.Backward(f.closers) {
		end()
	}
	f.closers = nil
	return f.dropped, err
}
