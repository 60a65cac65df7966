package agent

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// maxSearchPause is the longest time between two searches, which a DP engine that registers late may wait.
const maxSearchPause = 30 * time.Second

// selfRegistered has the registrations that an engine has made with the client, under the agent's boot id. The
// agent looks for them only if it has no spec for a healthy engine, and takes a lease in each: for the health, the drain and the exit.
type selfRegistered struct {
	found  []engine.Summary
	joined []*lease
	// otherEndpoints are those of the engine's DP ranks, where each has its own.
	otherEndpoints []string
	searchDue      time.Time
	searchPause    time.Duration
}

func (b *boot) hasFound(name string) bool {
	return slices.ContainsFunc(b.found, func(e engine.Summary) bool { return e.Name == name })
}

func (s *server) searchIsDue() bool {
	b := s.boot
	mayHave := s.selfRegisters() && !s.isSidecar() && s.NodeRank == 0 && s.plugin == nil && b.fixed == nil && s.portOwner == nil
	return mayHave && s.health.Ready && !b.hasFound(s.Name) && time.Now().After(b.searchDue)
}

// search costs the registry no scan, as it has an index of boot ids. It looks beyond the id, which a scheduler may give to a whole job.
func (s *server) search(ctx context.Context, bootID string) ([]engine.Summary, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	list, _, err := s.agent.client.Cached().List(ctx, client.ListQuery{BootID: bootID})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(list.Engines, func(e engine.Summary) bool {
		sameEndpoint := s.Spec.Endpoint != "" && engine.CanonicalEndpoint(e.Endpoint) == engine.CanonicalEndpoint(s.Spec.Endpoint)
		return e.Provisional || e.Name != s.Name && !strings.HasPrefix(e.Name, s.Name+"-dp") && !sameEndpoint
	}), nil
}

func (s *server) noteSearch(seen *observation) {
	if !seen.round.searches {
		return
	}
	b := s.boot
	s.agent.log.change("cannot look for the engine's own registration", "", seen.searchErr)
	b.searchPause = min(max(2*b.searchPause, s.Interval), maxSearchPause)
	for _, e := range seen.found {
		if b.hasFound(e.Name) {
			continue
		}
		s.Log.Info("the engine has registered itself", "engine", e.Name)
		b.found, b.searchPause = append(b.found, e), 0
		if e.Endpoint != "" && e.Endpoint != s.Spec.Endpoint && !slices.Contains(b.otherEndpoints, e.Endpoint) {
			b.otherEndpoints = append(b.otherEndpoints, e.Endpoint)
		}
	}
	b.searchDue = time.Now().Add(b.searchPause)
}

// join takes a lease under each other name that was found. Where the engine uses only those, our own has stood for them while it started.
func (s *server) join(body engine.Registration) {
	b := s.boot
	for _, e := range b.found {
		if e.Name == s.Name || s.agent.isStopping() || slices.ContainsFunc(b.joined, func(l *lease) bool { return l.name == e.Name }) {
			continue
		}
		l, err := s.agent.newLease(leaseID{e.Name, b.id, uuid.NewString(), e.Generation}, body)
		s.agent.log.change("cannot register", "", err)
		if err != nil {
			continue
		}
		b.joined = append(b.joined, l)
		if len(b.joined) == 1 && !b.hasFound(s.Name) && b.lease != nil {
			b.lease.end(engine.Exit{Reason: engine.ReasonStopped}, false)
		}
	}
}
