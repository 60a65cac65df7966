package agent

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// maxSearchPause is the longest time between two searches, which a DP engine that registers late may wait.
const maxSearchPause = 30 * time.Second

// search finds the registrations that the engine makes itself under our boot id. vLLM makes one
// for each DP engine, under names of its own. The server has an index for this, so it costs no scan.
type search struct {
	config *Config
	client *client.Client
	log    *changeLog
	found  []engine.Summary
	// latest has the live registrations of the last answer, and failedAt is when there last was no answer.
	latest   []engine.Summary
	failedAt time.Time
	due      time.Time
	pause    time.Duration
}

// next returns the registrations that are new. Unless it is eager, it asks ever more rarely once some are known.
func (s *search) next(ctx context.Context, bootID string, eager bool) (fresh []engine.Summary) {
	if time.Now().Before(s.due) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	list, _, err := s.client.Cached().List(ctx, client.ListQuery{BootID: bootID})
	if ctx.Err() != context.Canceled {
		s.log.change("cannot look for the engine's own registration", "", err)
	}
	if err == nil {
		s.latest = slices.DeleteFunc(list.Engines, func(e engine.Summary) bool { return !s.isOurs(&e) })
		fresh = slices.DeleteFunc(slices.Clone(s.latest), func(e engine.Summary) bool { return s.has(e.Name) })
	} else {
		s.failedAt = time.Now()
	}
	s.found = append(s.found, fresh...)
	s.pause = min(max(2*s.pause, s.config.Interval), maxSearchPause)
	if eager || err == nil && (len(fresh) > 0 || len(s.found) == 0) {
		s.pause = 0
	}
	s.due = time.Now().Add(s.pause)
	return fresh
}

// isOurs looks beyond the boot id, which a scheduler may give to all the engines of a job.
func (s *search) isOurs(e *engine.Summary) bool {
	name, endpoint := s.config.Name, s.config.Spec.Endpoint
	sameEndpoint := endpoint != "" && engine.CanonicalEndpoint(e.Endpoint) == engine.CanonicalEndpoint(endpoint)
	return !e.Provisional && (e.Name == name || strings.HasPrefix(e.Name, name+"-dp") || sameEndpoint)
}

func (s *search) has(name string) bool {
	return slices.ContainsFunc(s.found, func(e engine.Summary) bool { return e.Name == name })
}
