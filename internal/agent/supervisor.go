package agent

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// Run does the agent's work for a prepared Config, and returns the process's exit
// code. It handles the process's signals meanwhile.
func Run(c *client.Client, config *Config) (exitCode int, err error) {
	if config.isSidecar() {
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		newSidecar(c, config).run(ctx)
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
	// publishers has one for each API server of the engine.
	publishers []*publisher
	// background runs all that talks to the registry or the engine, so that no signal waits for it.
	background sync.WaitGroup
}

func (s *supervisor) run() (int, error) {
	bootID := cmp.Or(s.BootID, uuid.NewString())
	closeRendezvous := func() {}
	switch {
	case s.Rendezvous != "" && s.NodeRank == 0:
		var err error
		closeRendezvous, err = serveBootID(s.Config, s.client.Namespace(), bootID)
		if err != nil {
			return 1, err
		}
		defer closeRendezvous()
	case s.Rendezvous != "":
		var by syscall.Signal
		bootID, by = awaitBootID(s.Config, s.client.Namespace(), s.signals)
		if by != 0 {
			return exitSignalBase + int(by), nil
		}
	}
	for _, server := range s.servers() {
		s.publishers = append(s.publishers, newPublisher(s.client, server, bootID))
	}
	env := append(slices.Clone(s.Env), "KVREGISTRY_BOOT_ID="+bootID, "KVREGISTRY_NAME="+s.Name)
	if s.plugins {
		path, stop := serveEngine(s.Config)
		defer stop()
		env = append(env, socketVariable+"="+path)
	}
	child, err := startProcess(s.Command, env)
	if err != nil {
		return exitCodeOfFailedStart(err), fmt.Errorf("starting the engine: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	for _, p := range s.publishers {
		s.background.Go(func() { p.run(ctx) })
	}
	end, asked := s.forwardSignals(ctx, child, closeRendezvous)
	if asked != 0 && end.signal == asked {
		child.stopGroup(asked, s.signals)
	}
	child.killGroup()
	cancel()
	s.background.Wait()

	exit, doubtful := s.judge(end, asked)
	for _, p := range s.publishers {
		s.background.Go(func() { p.endAll(p.held(), exit, doubtful) })
	}
	s.background.Wait()
	s.Log.Info("the engine has exited", "code", end.code)
	return end.code, nil
}

// forwardSignals returns when the engine exits. asked is the last SIGTERM or SIGINT, even if
// it was not forwarded yet: Slurm signals the engine too, which then exits during the drain.
func (s *supervisor) forwardSignals(ctx context.Context, child *process, onStop func()) (end ending, asked syscall.Signal) {
	var idle <-chan struct{}
	for {
		select {
		case end = <-child.exited:
			return end, asked
		case <-idle:
			idle = nil
			child.signal(syscall.SIGTERM)
		case received := <-s.signals:
			sig := received.(syscall.Signal)
			if sig != syscall.SIGTERM && sig != syscall.SIGINT {
				child.signal(sig)
				continue
			}
			first := asked == 0
			asked, idle = sig, nil
			if first {
				onStop()
				idle = s.drain(ctx, sig)
			}
			if idle == nil {
				child.signal(sig)
			}
		}
	}
}

// drain takes the engine out of routing. It returns a channel that is closed when the
// engine may get its SIGTERM, or nil if the signal must not wait.
func (s *supervisor) drain(ctx context.Context, sig syscall.Signal) <-chan struct{} {
	var serving []*publisher
	for _, p := range s.publishers {
		leases, served := p.close()
		for _, l := range leases {
			s.background.Go(func() { l.drain(ctx) })
		}
		if served {
			serving = append(serving, p)
		}
	}
	if sig != syscall.SIGTERM || len(serving) == 0 { // Nothing was ever routed to an engine that is still loading.
		return nil
	}
	s.Log.Info("draining before the engine gets SIGTERM", "delay", s.DrainDelay.String(), "timeout", s.DrainTimeout.String())
	idle := make(chan struct{})
	s.background.Go(func() {
		defer close(idle)
		var waiting sync.WaitGroup
		for _, p := range serving {
			waiting.Go(func() { awaitIdle(ctx, p.config, p.observer.monitor, p.endpoints()) })
		}
		waiting.Wait()
	})
	return idle
}

// judge tells a stop from a crash. A doubtful crash is an exit with 0 that nobody asked for, of an
// engine that exits so after a crash too. It counts as a stop if an operator had drained the engine.
func (s *supervisor) judge(end ending, asked syscall.Signal) (exit engine.Exit, doubtful bool) {
	exit = engine.Exit{Reason: engine.ReasonCrashed, Code: &end.code, Signal: unix.SignalName(end.signal)}
	doubtful = end.code == 0 && asked == 0 && s.publishers[0].observer.monitor.HidesCrashes()
	if end.code == 0 && !doubtful || asked != 0 && end.code == exitSignalBase+int(asked) {
		exit.Reason = engine.ReasonStopped
	}
	return exit, doubtful
}
