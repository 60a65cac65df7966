package agent

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// sidecar is the agent beside an engine that it did not start. It has to infer
// where one boot ends and the next begins.
type sidecar struct {
	*Config
	client   *client.Client
	observer *observer
	lease    *lease
	// sawStart means that the engine started after the sidecar did, so the boot
	// that the registry has must be an earlier one.
	sawStart bool
	// ended is the last boot that this sidecar ended.
	ended string
}

// run returns when ctx ends. It lets the lease lapse, as the engine may live on.
func (s *sidecar) run(ctx context.Context) {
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
	if s.observer.observe(last).port == portClosed {
		s.end(last, "its port is closed")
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
	switch {
	case seen.port == portClosed:
		s.end(ctx, "its port is closed")
	case seen.restarted:
		s.end(ctx, "its ranks have changed")
	case s.lease != nil && givenID != "" && givenID != s.lease.reg.BootID():
		s.end(ctx, "the boot id has changed")
	}
	if s.lease == nil && seen.port == portOpen && seen.body != nil {
		if err == nil {
			err = s.begin(ctx, givenID, seen)
		}
		if ctx.Err() == nil {
			s.observer.logChange("cannot register yet", "", err)
		}
	}
	if s.lease != nil && seen.body != nil {
		s.lease.update(seen.body.Workers, seen.ready)
	}
}

func (s *sidecar) givenID() (string, error) {
	if s.BootIDFile == "" {
		return s.BootID, nil
	}
	text, err := os.ReadFile(s.BootIDFile)
	if err != nil {
		return "", err
	}
	return engine.ParseUUID("the content of "+s.BootIDFile, string(bytes.TrimPrefix(text, []byte("\ufeff"))))
}

// end reports that the engine has exited. A sidecar sees no exit code, so
// it is a crash unless the engine had been drained.
func (s *sidecar) end(ctx context.Context, evidence string) {
	s.sawStart = true
	if s.lease == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, releaseTimeout)
	defer cancel()
	reason := engine.ReasonCrashed
	if e, _, err := s.client.Cached().Get(ctx, s.Name); err == nil && e.Drain != nil {
		reason = engine.ReasonStopped
	}
	s.lease.release(reason)
	s.lease.log.Info("the boot is over", "evidence", evidence, "reason", reason)
	s.lease, s.ended = nil, s.lease.reg.BootID()
}

func (s *sidecar) begin(ctx context.Context, givenID string, seen observation) (err error) {
	body := *seen.body
	switch {
	case givenID != "" && givenID == s.ended:
		return fmt.Errorf("boot %s is over, and the restarted engine needs a new id", givenID)
	case givenID != "" || s.sawStart:
		body.BootID = cmp.Or(givenID, body.BootID)
	default:
		if err := s.resume(ctx, &body); err != nil {
			return err
		}
	}
	// The time in ms is above any seq that an earlier sidecar sent with this lease.
	body.Lease, body.Seq = s.leaseOf(body), time.Now().UnixMilli()
	s.lease, err = newLease(s.client, s.Log, s.Name, body, seen.ready)
	return err
}

// resume gives body the ids of the registered boot, if that is the engine that is running.
func (s *sidecar) resume(ctx context.Context, body *engine.Registration) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	e, _, err := s.client.Get(ctx, s.Name)
	switch {
	case engine.CodeOf(err) == engine.CodeNotFound:
	case err != nil:
		return err
	case isSameBoot(e, body):
		body.BootID, body.Generation = e.BootID, e.Generation
	}
	return nil
}

func isSameBoot(e *engine.Summary, body *engine.Registration) bool {
	theirs, _ := json.Marshal(e.Spec)
	ours, _ := json.Marshal(body.Spec)
	if e.EndedForGood() || !bytes.Equal(theirs, ours) {
		return false
	}
	for _, r := range e.Replicas {
		if !slices.ContainsFunc(body.Workers, func(w engine.Worker) bool { return w.Rank.DP == r.DP && isAt(w, r.Host, r.Ports, r.EngineID) }) {
			return false
		}
	}
	return true
}

// leaseOf gives a restarted sidecar the lease that it had, with no file to keep.
// A new one would find its ranks held until the old one lapsed, and routers would
// drop the engine in between. Only a holder of the same credential can derive it.
func (s *sidecar) leaseOf(body engine.Registration) string {
	host, _ := os.Hostname()
	var first engine.Rank
	if len(s.Workers) > 0 {
		first = s.Workers[0].Rank
	}
	seed := fmt.Appendf(nil, "%q %q %q %d %v", s.Secret, s.Name, host, s.NodeRank, first)
	return uuid.NewHash(sha256.New(), uuid.MustParse(body.BootID), seed, 8).String()
}
