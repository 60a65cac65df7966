package feed

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	listTimeout = 2 * time.Second
	// listPauseFactor times a list's duration is the least pause after it, so that a large namespace is listed less often.
	listPauseFactor = 10
)

// Table is what the registry says of the whole namespace, as the router may pair any of its engines with the feed's.
type Table struct {
	// Engines are not down.
	Engines []*engine.Summary
	// Settled means that Engines is the registry's present list. Otherwise it may be empty, or have engines that are gone.
	Settled bool
	// Reports has what Engines may not show: boots that were out of routing since the last step, and down ones.
	Reports []*engine.Summary
	// Cordons come with the down engines.
	Cordons []engine.Cordon
}

// source makes Tables from one watch. A watch says nothing more of an engine that is down, so source also lists those on request.
type source struct {
	client  *client.Client
	table   *client.Table
	wake    func()
	running sync.WaitGroup
	// listDown is the last Decision.ListDown.
	listDown   atomic.Bool
	wasSettled bool

	mu sync.Mutex
	// reports is by boot id. It and cordons are given to one Table only, so that neither gets old.
	reports map[string]*engine.Summary
	cordons []engine.Cordon
	listErr error
}

func startSource(ctx context.Context, c *client.Client, interval time.Duration, wake func(), onStatus func(client.TableStatus)) *source {
	s := &source{client: c, wake: wake, reports: map[string]*engine.Summary{}}
	s.table = c.NewTable(client.TableOptions{OnChange: s.observe, OnStatus: func(status client.TableStatus) {
		onStatus(status)
		wake()
	}})
	s.running.Go(func() {
		for pause := interval; retry.Sleep(ctx, pause); {
			started := time.Now()
			if s.listDown.Load() && s.table.Status().Connected {
				s.list(ctx)
				wake()
			}
			pause = max(interval, listPauseFactor*time.Since(started))
		}
	})
	return s
}

// close returns when the ctx of startSource has ended.
func (s *source) close() {
	s.table.Close()
	s.running.Wait()
}

// observe notes a withdrawal, as the table alone would not show that an engine was unready just before it expired.
func (s *source) observe(e engine.Summary) {
	s.mu.Lock()
	if e.State == engine.Ready {
		delete(s.reports, e.BootID)
	} else if withdrawal(&e).cause != "" {
		s.reports[e.BootID] = &e
	}
	s.mu.Unlock()
	s.wake()
}

func (s *source) list(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	down, freshness, err := s.client.Cached().List(ctx, client.ListQuery{State: engine.Down})
	var cordons *engine.Cordons
	if err == nil {
		cordons, _, err = s.client.Cached().Cordons(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listErr = err
	if err != nil || freshness.Stale {
		return
	}
	s.cordons = cordons.Cordons
	for _, e := range down.Engines {
		if s.reports[e.BootID] == nil {
			s.reports[e.BootID] = &e
		}
	}
}

// read returns the next Table, and the problem that keeps it from being complete.
func (s *source) read(ctx context.Context) (t Table, problem error) {
	// The first settled table must have the specs of the expired workers that an earlier feed has left in the router.
	settled := s.table.Status().Settled
	if settled && !s.wasSettled {
		s.list(ctx)
	}
	s.wasSettled = settled
	// The reports are taken first, so that the engines are never the older of the two.
	s.mu.Lock()
	for _, id := range slices.Sorted(maps.Keys(s.reports)) {
		t.Reports = append(t.Reports, s.reports[id])
	}
	clear(s.reports)
	t.Cordons, s.cordons = s.cordons, nil
	err := s.listErr
	s.mu.Unlock()

	engines, status := s.table.Engines()
	for i := range engines {
		t.Engines = append(t.Engines, &engines[i])
	}
	t.Settled = settled && status.Settled
	if err != nil && status.Connected && s.listDown.Load() {
		const what = "a drain or an eviction of a worker that is kept on probes would be missed, as listing the engines fails: %s"
		problem = fmt.Errorf(what, engine.CodeOf(err))
	}
	return t, problem
}

// refusal returns the registry's error if it has refused the feed from the start.
func (s *source) refusal() error {
	status := s.table.Status()
	code := engine.CodeOf(status.Err)
	if !status.Synced && (code == engine.CodeInvalid || code == engine.CodeUnauthenticated || code == engine.CodeForbidden) {
		return status.Err
	}
	return nil
}
