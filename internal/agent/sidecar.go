package agent

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/monitor"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// sidecar is the agent beside an engine that it did not start. It has to infer
// where one boot ends and the next begins.
type sidecar struct {
	*Config
	client   *client.Client
	observer *observer
	work     workWatch
	lease    *lease
	// listening means that the engine's port has been open in the lease's boot.
	listening bool
	// sawStart means that the engine started after the sidecar did, so the boot
	// that the registry has must be an earlier one.
	sawStart bool
	// givenAs is the given id under which the lease's boot began, if there was one.
	givenAs string
	// ended is the last boot that this sidecar ended, and respecified says that its engine runs on with another spec.
	ended       string
	respecified bool
}

func newSidecar(c *client.Client, config *Config) *sidecar {
	o := newObserver(config)
	return &sidecar{Config: config, client: c, observer: o, work: workWatch{config: config, monitor: o.monitor}}
}

// run returns when ctx ends. It lets the lease lapse, as the engine may live on.
func (s *sidecar) run(ctx context.Context) {
	defer s.observer.monitor.Close()
	s.step(ctx)
	for retry.Sleep(ctx, s.Interval) {
		s.step(ctx)
	}
	if s.lease == nil {
		return
	}
	// Kubernetes stops a sidecar right after the engine, often between two probes.
	last, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer cancel()
	if s.observer.observe(last).port == monitor.PortClosed {
		s.end("its port is closed", !s.listening)
		return
	}
	s.lease.abandon()
	s.lease.log.Info("leaving the lease to lapse, or to the next sidecar")
}

func (s *sidecar) step(ctx context.Context) {
	// The id is read first, so that an old boot's ranks never get a new boot's id.
	givenID, err := s.givenID()
	seen := s.observer.observe(ctx)
	if ctx.Err() != nil {
		return
	}
	if s.endIfOver(seen, givenID) {
		return // What was seen may mix two boots.
	}
	closed := seen.port == monitor.PortClosed
	s.sawStart = s.sawStart || closed
	// After an end the name stays down until the engine is back, and a given id may still be the last boot's.
	loading := closed && s.ended == "" && s.BootID == "" && s.BootIDFile == ""
	if s.lease == nil && (seen.port == monitor.PortOpen || loading) {
		if err == nil {
			err = s.begin(ctx, givenID, seen.body)
		}
		if ctx.Err() == nil {
			s.observer.log.change("cannot register yet", "", err)
		}
	}
	if s.lease != nil {
		s.listening = s.listening || seen.port == monitor.PortOpen
		s.work.publish(ctx, []*lease{s.lease}, seen.body, nil)
	}
}

func (s *sidecar) endIfOver(seen observation, givenID string) bool {
	switch {
	case seen.switched:
		loaded := s.weights
		s.end("its spec has changed", true)
		s.respecified, s.weights = true, loaded
	case seen.port == monitor.PortClosed && s.listening:
		s.end("its port is closed", false)
	case seen.restarted:
		s.end("its ranks have changed", false)
	case s.lease != nil && givenID != "" && givenID != s.givenAs:
		s.end("the boot id has changed", false)
	default:
		return false
	}
	return true
}

func (s *sidecar) givenID() (string, error) {
	if s.BootIDFile == "" {
		return s.BootID, nil
	}
	text, err := os.ReadFile(s.BootIDFile)
	if err != nil {
		return "", err
	}
	return engine.ParseUUID("the content of "+s.BootIDFile, string(textfile.ToUTF8(text)))
}

// end reports that the boot is over. A sidecar sees no exit code, so it is a
// crash unless the engine had been drained, or the end is known to be orderly.
func (s *sidecar) end(evidence string, orderly bool) {
	s.sawStart, s.listening, s.respecified = true, false, false
	s.weights = &loadedWeights{}
	s.observer.newBoot()
	if s.lease == nil {
		return
	}
	exit := engine.Exit{Reason: engine.ReasonCrashed}
	if orderly {
		exit.Reason = engine.ReasonStopped
	}
	exit = s.lease.end(exit, !orderly)
	s.lease.log.Info("the boot is over", "evidence", evidence, "reason", exit.Reason)
	s.lease, s.ended = nil, cmp.Or(s.givenAs, s.lease.bootID)
}

func (s *sidecar) begin(ctx context.Context, givenID string, body engine.Registration) error {
	id := leaseID{name: s.Name, bootID: uuid.NewString()}
	switch {
	case s.respecified: // The given id names the process, and has been used.
	case givenID != "" && givenID == s.ended:
		return fmt.Errorf("boot %s is over, and the restarted engine needs a new id", givenID)
	case givenID != "":
		id.bootID = givenID
	case !s.sawStart:
		if err := s.resume(ctx, &id, &body); err != nil {
			return err
		}
	}
	id.secret = s.secretOf(id.bootID)
	l, err := newLease(s.client, s.Log, id, body)
	if err == nil {
		s.lease, s.givenAs = l, givenID
	}
	return err
}

// resume gives id the registered boot, if that is the engine that is running.
func (s *sidecar) resume(ctx context.Context, id *leaseID, body *engine.Registration) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	e, _, err := s.client.Get(ctx, s.Name)
	switch {
	case engine.CodeOf(err) == engine.CodeNotFound:
	case err != nil:
		return err
	case e.EndedForGood():
	case e.Provisional || isSameBoot(e, body):
		id.bootID, id.generation = e.BootID, e.Generation
	case body.Provisional && e.State != engine.Down:
		return errors.New("the engine has not told its spec yet, so it may or may not be the boot that is registered")
	}
	return nil
}

func isSameBoot(e *engine.Summary, body *engine.Registration) bool {
	theirs, _ := json.Marshal(e.Spec)
	ours, _ := json.Marshal(body.Spec)
	if !bytes.Equal(theirs, ours) {
		return false
	}
	for _, r := range e.Replicas {
		if !slices.ContainsFunc(body.Workers, func(w engine.Worker) bool { return w.Rank.DP == r.DP && isAt(w, r.Host, r.Ports, r.EngineID) }) {
			return false
		}
	}
	return true
}

// secretOf gives a restarted sidecar the lease that it had, with no file to keep.
// A new one would find its ranks held until the old one lapsed, and routers would
// drop the engine in between. Only a holder of the same credential can derive it.
func (s *sidecar) secretOf(bootID string) string {
	host, _ := os.Hostname()
	var first engine.Rank
	if len(s.Workers) > 0 {
		first = s.Workers[0].Rank
	}
	seed := fmt.Appendf(nil, "%q %q %q %d %v", s.Secret, s.Name, host, s.NodeRank, first)
	return uuid.NewHash(sha256.New(), uuid.MustParse(bootID), seed, 8).String()
}
