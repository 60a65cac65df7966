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
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// sidecar is what the agent keeps beside an engine that it did not start. It has to infer
// where one boot ends and the next begins.
type sidecar struct {
	*server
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

// runSidecar returns when ctx ends. It lets the lease lapse, as the engine may live on.
func (a *agent) runSidecar(ctx context.Context) {
	s := &sidecar{server: newServer(a, a.Config)}
	s.sidecar, a.servers = s, []*server{s.server}
	a.run(ctx)
	s.dropMarker()
	if s.boot.lease == nil {
		return
	}
	// Kubernetes stops a sidecar right after the engine, often between two probes.
	last, cancel := context.WithTimeout(context.Background(), releaseTimeout)
	defer s.monitor.Wait()
	defer cancel()
	if s.observe(last, s.nextRound()).port == probe.PortClosed {
		s.end("its port is closed", !s.listening)
		return
	}
	s.boot.lease.abandon()
	s.boot.lease.log.Info("leaving the lease to lapse, or to the next sidecar")
}

// endIfOver ends the boot if an observation shows that the engine has.
func (s *sidecar) endIfOver(seen *observation) bool {
	switch {
	case seen.switched:
		loaded := s.agent.weights
		s.end("its spec has changed", true)
		s.respecified, s.agent.weights = true, loaded
	case seen.port == probe.PortClosed && s.listening:
		s.end("its port is closed", false)
	case seen.restarted:
		s.end("its ranks have changed", false)
	case s.boot.lease != nil && seen.givenID != "" && seen.givenID != s.givenAs:
		s.end("the boot id has changed", false)
	default:
		return false
	}
	return true
}

// beginIfUp registers a boot once an observation shows an engine.
func (s *sidecar) beginIfUp(ctx context.Context, seen *observation) {
	closed := seen.port == probe.PortClosed
	s.sawStart = s.sawStart || closed
	// After an end the name stays down until the engine is back, and a given id may still be the last boot's.
	loading := closed && s.ended == "" && s.BootID == "" && s.BootIDFile == ""
	if s.boot.lease == nil && (seen.port == probe.PortOpen || loading) {
		err := seen.givenIDErr
		if err == nil {
			err = s.begin(ctx, seen.givenID, s.wanted())
		}
		if ctx.Err() == nil {
			s.agent.log.change("cannot register yet", "", err)
		}
	}
	s.listening = s.listening || s.boot.lease != nil && seen.port == probe.PortOpen
}

// givenID is the boot id that the operator or the engine's container has given, if any.
func (c *Config) givenID() (string, error) {
	if c.BootIDFile == "" {
		return c.BootID, nil
	}
	text, err := os.ReadFile(c.BootIDFile)
	if err != nil {
		return "", err
	}
	return engine.ParseUUID("the content of "+c.BootIDFile, string(textfile.ToUTF8(text)))
}

// end reports that the boot is over. A sidecar sees no exit code, so it is a
// crash unless the engine had been drained, or the end is known to be orderly.
func (s *sidecar) end(evidence string, orderly bool) {
	l := s.boot.lease
	s.sawStart, s.listening, s.respecified = true, false, false
	s.boot, s.agent.weights, s.served, s.hungSince = s.newBoot(""), &loadedWeights{}, false, time.Time{}
	s.dropMarker()
	if l == nil {
		return
	}
	exit := engine.Exit{Reason: engine.ReasonCrashed}
	if orderly {
		exit.Reason = engine.ReasonStopped
	}
	exit = l.end(exit, !orderly)
	l.log.Info("the boot is over", "evidence", evidence, "reason", exit.Reason)
	s.ended = cmp.Or(s.givenAs, l.bootID)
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
	l, err := s.agent.newLease(id, body)
	if err == nil {
		s.boot.id, s.boot.lease, s.givenAs = id.bootID, l, givenID
	}
	return err
}

// resume gives id the registered boot, if that is the engine that is running.
func (s *sidecar) resume(ctx context.Context, id *leaseID, body *engine.Registration) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	e, _, err := s.agent.client.Get(ctx, s.Name)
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
		same := func(w engine.Worker) bool { return w.Rank.DP == r.DP && isAt(w, r.Host, r.Ports, r.EngineID) }
		if !slices.ContainsFunc(body.Workers, same) {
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
