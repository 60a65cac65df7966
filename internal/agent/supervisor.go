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
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// maxTiePause is the longest time between two looks for the engine's new process groups.
const maxTiePause = 2 * time.Second

// Run does the agent's work for a prepared Config, and returns the process's exit
// code. It handles the process's signals meanwhile.
func Run(c *client.Client, config *Config) (exitCode int, err error) {
	ctx, signals := context.Background(), make(chan os.Signal, 16)
	if config.isSidecar() {
		var stop context.CancelFunc
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
		defer stop()
	} else {
		catchSignals(signals)
	}
	a := newAgent(c, config)
	if a.plugins {
		a.openSocket()
	}
	defer a.socket.Close()
	if a.HealthListen != "" {
		stop, err := a.health.serve(a.HealthListen, a.HungAfter)
		if err != nil {
			return 1, err
		}
		defer stop()
	}
	if config.isSidecar() {
		a.runSidecar(ctx)
		return 0, nil
	}
	return (&supervisor{agent: a, signals: signals, closeRendezvous: func() {}}).run()
}

func catchSignals(signals chan<- os.Signal) {
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT,
		syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH, syscall.SIGCONT)
	if !signal.Ignored(syscall.SIGHUP) { // Under nohup, the engine must inherit the ignoring.
		signal.Notify(signals, syscall.SIGHUP)
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // A closed log pipe must not end the agent.
}

// supervisor is the agent as the engine's parent. No signal waits for the sync loop, which runs beside it.
type supervisor struct {
	*agent
	signals         <-chan os.Signal
	closeRendezvous func()
}

func (s *supervisor) run() (code int, err error) {
	s.bootID = cmp.Or(s.BootID, uuid.NewString())
	switch {
	case s.Rendezvous != "" && s.NodeRank == 0:
		s.closeRendezvous, err = serveBootID(s.Config, s.client.Namespace(), s.bootID)
		if err != nil {
			return 1, err
		}
		defer s.closeRendezvous()
	case s.Rendezvous != "":
		var by syscall.Signal
		s.bootID, by = awaitBootID(s.Config, s.client.Namespace(), s.signals)
		if by != 0 {
			return exitSignalBase + int(by), nil
		}
	}
	if s.NodeRank > 0 {
		stop, err := s.answerNodeZero()
		if err != nil {
			return 1, err
		}
		defer stop()
	}
	s.addServers()
	child, err := startProcess(s.Command, s.environment(s.bootID, s.socket.Path()))
	if err != nil {
		return exitCodeOfFailedStart(err), fmt.Errorf("starting the engine: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	var background sync.WaitGroup
	background.Go(func() { s.agent.run(ctx) })
	end, asked := s.forwardSignals(child)
	if asked != 0 && end.signal == asked {
		child.stopRest(asked, s.signals)
	}
	child.killRest()
	cancel()
	background.Wait()

	exit, doubtful := s.judge(end, asked)
	for _, server := range s.servers {
		background.Go(func() { server.end(exit, doubtful) })
	}
	background.Wait()
	s.Log.Info("the engine has exited", "code", end.code)
	return end.code, nil
}

// addServers must run before the engine starts, to see who else listens on its ports.
func (s *supervisor) addServers() {
	for offset, rank := range s.portRanks() {
		server := newServer(s.agent, rank)
		server.isRank, server.portOffset = true, offset
		s.servers = append(s.servers, server)
	}
	if len(s.servers) == 0 {
		s.servers = []*server{newServer(s.agent, s.Config)}
	}
	for _, server := range s.servers {
		server.portOwner = findPortOwner(s.client, server.Config, s.bootID)
	}
}

// forwardSignals returns when the engine exits. asked is the last SIGTERM or SIGINT, even if
// it was not forwarded yet: Slurm signals the engine too, which then exits during the drain.
func (s *supervisor) forwardSignals(child *process) (end ending, asked syscall.Signal) {
	var drained <-chan struct{}
	ask := func(sig syscall.Signal) {
		drained = nil
		if asked == 0 {
			s.closeRendezvous()
			close(s.stop)
		}
		if asked == 0 && sig == syscall.SIGTERM {
			drained = s.drained
		} else {
			child.signal(sig)
		}
		asked = sig
	}
	signalled := false
	for ties := time.Tick(min(2*s.Interval, maxTiePause)); ; {
		select {
		case end = <-child.exited:
			return end, asked
		case <-ties:
			child.family.tie(child.groups()...)
		case <-drained:
			drained = nil
			child.signal(syscall.SIGTERM)
		case <-s.superseded:
			if asked == 0 {
				s.Log.Warn("a successor has the engine's name, so it is stopped, as --on-superseded says")
				ask(syscall.SIGTERM)
			}
		case received := <-s.signals:
			switch sig := received.(syscall.Signal); {
			case sig != syscall.SIGTERM && sig != syscall.SIGINT:
				child.signal(sig)
			case sig == syscall.SIGTERM && asked != 0 && !signalled: // Only a second SIGTERM ends the drain of a superseded engine.
				signalled = true
			default:
				signalled = true
				ask(sig)
			}
		}
	}
}

// judge tells a stop from a crash. A doubtful crash is an exit with 0 that nobody asked for, of an
// engine that exits so after a crash too. It counts as a stop if an operator had drained the engine.
func (s *supervisor) judge(end ending, asked syscall.Signal) (exit engine.Exit, doubtful bool) {
	exit = engine.Exit{Reason: engine.ReasonCrashed, Code: &end.code, Signal: unix.SignalName(end.signal)}
	doubtful = end.code == 0 && asked == 0 && slices.ContainsFunc(s.servers, func(s *server) bool { return s.health.HidesCrashes })
	if end.code == 0 && !doubtful || asked != 0 && end.code == exitSignalBase+int(asked) {
		exit.Reason = engine.ReasonStopped
	}
	return exit, doubtful
}
