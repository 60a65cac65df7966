package agent

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/signal"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// Run does the agent's work for a prepared Config, and returns the process's exit
// code. It handles the process's signals meanwhile.
func Run(c *client.Client, config *Config) (exitCode int, err error) {
	if config.isSidecar() {
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		s := &sidecar{Config: config, client: c, observer: newObserver(config)}
		s.run(ctx)
		return 0, nil
	}
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH, syscall.SIGCONT)
	if !signal.Ignored(syscall.SIGHUP) { // Under nohup, the engine must inherit the ignoring.
		signal.Notify(signals, syscall.SIGHUP)
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // A closed log pipe must not end the agent.
	s := &supervisor{Config: config, client: c, signals: signals}
	return s.run()
}

// supervisor is the agent as the engine's parent. The boot lasts as long as the engine's process.
type supervisor struct {
	*Config
	client  *client.Client
	signals <-chan os.Signal
	bootID  string
	// background runs all that talks to the registry, so that nothing else waits for it.
	background sync.WaitGroup
	everReady  atomic.Bool

	mu       sync.Mutex
	leases   []*lease
	draining bool
}

func (s *supervisor) run() (int, error) {
	s.bootID = cmp.Or(s.BootID, uuid.NewString())
	closeRendezvous := func() {}
	switch {
	case s.Rendezvous != "" && s.NodeRank == 0:
		var err error
		closeRendezvous, err = serveBootID(s.Config, s.client.Namespace(), s.bootID)
		if err != nil {
			return 1, err
		}
		defer closeRendezvous()
	case s.Rendezvous != "":
		var by syscall.Signal
		s.bootID, by = awaitBootID(s.Config, s.client.Namespace(), s.signals)
		if by != 0 {
			return exitSignalBase + int(by), nil
		}
	}
	child, err := startProcess(s.Command, append(slices.Clone(s.Env), "KVREGISTRY_BOOT_ID="+s.bootID, "KVREGISTRY_NAME="+s.Name))
	if err != nil {
		return exitCodeOfFailedStart(err), fmt.Errorf("starting the engine: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	s.background.Go(func() { s.keepRegistered(ctx) })
	code, asked := s.forwardSignals(ctx, child, closeRendezvous)
	child.killGroup()
	cancel()
	s.background.Wait()

	reason := s.reasonFor(code, asked)
	for _, l := range s.leases {
		s.background.Go(func() { l.release(reason) })
	}
	s.background.Wait()
	s.Log.Info("the engine has exited", "code", code, "reason", reason)
	return code, nil
}

// forwardSignals returns when the engine exits. asked is the last SIGTERM or SIGINT, even if
// it was not forwarded yet: Slurm signals the engine too, which then exits during the drain delay.
func (s *supervisor) forwardSignals(ctx context.Context, child *process, onStop func()) (code int, asked syscall.Signal) {
	var drained <-chan time.Time
	for {
		select {
		case code = <-child.exited:
			return code, asked
		case <-drained:
			child.signal(syscall.SIGTERM)
		case received := <-s.signals:
			sig := received.(syscall.Signal)
			if sig != syscall.SIGTERM && sig != syscall.SIGINT {
				child.signal(sig)
				continue
			}
			first := asked == 0
			asked = sig
			if first {
				onStop()
				s.drain(ctx)
				// Nothing was ever routed to an engine that is still loading.
				if sig == syscall.SIGTERM && s.everReady.Load() {
					s.Log.Info("draining before the engine gets SIGTERM", "delay", s.DrainDelay.String())
					drained = time.After(s.DrainDelay)
					continue
				}
			}
			drained = nil
			child.signal(sig)
		}
	}
}

func (s *supervisor) reasonFor(code int, asked syscall.Signal) string {
	// An engine that registers itself and dies of the signal has not released its own
	// leases. "stopped" would wait for them to lapse, while "crashed" ends the boot at once.
	if code == 0 || asked != 0 && code == exitSignalBase+int(asked) && !s.selfRegisters() {
		return engine.ReasonStopped
	}
	return engine.ReasonCrashed
}

func (s *supervisor) drain(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.draining = true
	for _, l := range s.leases {
		s.background.Go(func() { l.drain(ctx, "shutting down") })
	}
}

// keepRegistered publishes what the probes find, until ctx ends.
func (s *supervisor) keepRegistered(ctx context.Context) {
	o := newObserver(s.Config)
	if !s.selfRegisters() { // A probe may take seconds, and the last boot must be superseded now.
		if body, _ := o.describe(); body != nil {
			s.add(s.Name, *body, false)
		}
	}
	for {
		seen := o.observe(ctx)
		if ctx.Err() != nil {
			return
		}
		if seen.ready {
			s.everReady.Store(true)
		}
		if s.selfRegisters() {
			s.join(ctx, seen.ready)
		} else if len(s.held()) == 0 && seen.body != nil {
			s.add(s.Name, *seen.body, seen.ready)
		}
		for _, l := range s.held() {
			var workers []engine.Worker
			if seen.body != nil && reflect.DeepEqual(seen.body.Spec, l.spec) {
				workers = seen.body.Workers
			}
			l.update(workers, seen.ready)
		}
		if !retry.Sleep(ctx, s.Interval) {
			return
		}
	}
}

func (s *supervisor) held() []*lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.leases
}

func (s *supervisor) add(name string, body engine.Registration, ready bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining {
		return
	}
	body.BootID, body.Lease = s.bootID, uuid.NewString()
	l, err := newLease(s.client, s.Log, name, body, ready)
	if err != nil {
		s.Log.Error("cannot register", "engine", name, "error", err)
		return
	}
	s.leases = append(s.leases, l)
}

// join takes an empty lease in each registration that the engine has made under
// our boot id, as only a lease can report a crash. vLLM makes one per DP engine,
// under names of its own and on one endpoint.
func (s *supervisor) join(ctx context.Context, ready bool) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	var found []engine.Summary
	if at, ok := s.Spec.EndpointAddress(); ok {
		if list, _, err := s.client.Cached().List(ctx, client.ListQuery{Address: hostPort(at)}); err == nil {
			found = list.Engines
		}
	}
	if len(found) == 0 && len(s.held()) == 0 {
		if e, _, err := s.client.Cached().Get(ctx, s.Name); err == nil && e.State != engine.Down {
			found = append(found, *e)
		}
	}
	for _, e := range found {
		if e.BootID == s.bootID && !slices.ContainsFunc(s.held(), func(l *lease) bool { return l.name == e.Name }) {
			s.add(e.Name, engine.Registration{Spec: e.Spec, Generation: e.Generation, TTLSeconds: s.TTLSeconds}, ready)
		}
	}
}

func hostPort(at engine.HostPort) string { return net.JoinHostPort(at.Host, strconv.Itoa(at.Port)) }
