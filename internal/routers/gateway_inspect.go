package routers

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// statusDraining is SMG's, for a worker that it has stopped picking and will soon drop.
	statusDraining = "draining"
	// askAgainAfter lets the feed notice a router that has restarted with other flags.
	askAgainAfter = time.Second
)

func (g *gateway) Inspect(ctx context.Context, scope *Scope) (Contents, error) {
	// Jobs are polled before the list is read, so that it shows the effect of those that are over.
	g.pollJobs(ctx)
	workers, err := g.api.list(ctx)
	if err == nil {
		err = g.countRouters(ctx, workers)
	}
	if err != nil {
		return Contents{}, err
	}
	// Only sglang-router without --enable-igw ignores the model that a request names.
	contents := Contents{Feed: g.Owner + scope.mark, MixesModels: g.routers == 1, Check: checkURL}
	if g.vllm || g.routers > 0 {
		contents.Labels = LabelsIgnored
	}
	g.present, g.filter = map[string][]listedWorker{}, scope.mark
	for _, w := range workers {
		t := w.target()
		key := engine.CanonicalEndpoint(t.URL)
		mine := w.label(labelOwner) == g.Owner && scope.manages(t, w.label(labelFilter))
		g.present[key] = append(g.present[key], listedWorker{w, mine})
		listed := Listed{Target: t, Feed: w.label(labelOwner) + w.label(labelFilter), Mine: mine, Healthy: w.Healthy}
		if c := g.changes[key]; w.Status == statusDraining {
			listed.Phase = Retired
		} else if mine && c != nil && c.action == removing && c.err == nil {
			listed.Phase = Leaving
		}
		contents.Workers = append(contents.Workers, listed)
		if w.Pairing != "" {
			contents.Labels = LabelsObeyed
		} else if t.Role != engine.Both && contents.Labels == LabelsUnknown {
			contents.Labels = LabelsIgnored
		}
	}
	for _, c := range g.changes {
		// An addition cannot be called back. One that is stuck on a dead engine must not hold up the fleet.
		if c.action != removing && c.err == nil && (!c.overdue() || g.reach.answers(ctx, c.target)) {
			contents.Workers = append(contents.Workers, Listed{Target: c.target, Mine: true, Phase: Arriving})
		}
	}
	return contents, nil
}

// countRouters asks what kind of router this is, as SMG and sglang-router may be fed under either name.
func (g *gateway) countRouters(ctx context.Context, workers []worker) error {
	if g.vllm || slices.ContainsFunc(workers, func(w worker) bool { return w.Pairing != "" }) {
		g.routers = 0
		return nil
	}
	if time.Since(g.routersAt) < askAgainAfter {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	count, err := g.api.routerCount(ctx)
	// With workers, the silence may be an engine's, and must not hold up its removal.
	if err != nil && len(workers) == 0 {
		return err
	}
	if err == nil {
		g.routers = count
	}
	g.routersAt = time.Now()
	return nil
}

// warningFor says why the router will not handle t as the user may expect, or returns nil.
func (g *gateway) warningFor(t Target, present []listedWorker) error {
	switch {
	case slices.ContainsFunc(present, func(w listedWorker) bool { return !w.mine }):
		return fmt.Errorf("the router has %s from someone else, so it will not follow restarts or drains: remove it there", t.URL)
	case g.vllm && len(present) > 0 && present[0].Model == unknownModel && !g.namesModel(t):
		return fmt.Errorf("vllm-router could not ask %s for its model, so it may not pair it: if it has an API key, give --worker-api-key", t.URL)
	case t.Connector != engine.Mooncake || t.Role != engine.Prefill:
		return nil
	case g.vllm:
		return fmt.Errorf("vllm-router gives decoders no Mooncake parameters for a worker added while it runs, so they will not use the KV of %s: use SMG", t.URL)
	case t.EngineID == "":
		return fmt.Errorf("%s has no single engine id, and SMG needs one to point decoders at its KV", t.URL)
	default:
		return nil
	}
}

// idleRegulars names our workers of role both that the router will not pick.
func (g *gateway) idleRegulars(ctx context.Context) (problems []error) {
	var regulars []listedWorker
	pairedModels := map[string]bool{}
	for _, key := range slices.Sorted(maps.Keys(g.present)) {
		w := g.present[key][0]
		if w.Type != workerTypes[engine.Both] {
			pairedModels[w.Model] = true
		} else if w.mine && w.Healthy && g.changes[key] == nil {
			regulars = append(regulars, w)
		}
	}
	// A router that is not ready with a healthy regular worker is waiting for a prefill and a decode.
	waitsForPair := len(regulars) > 0 && !g.vllm && g.api.notReady(ctx)
	for _, w := range regulars {
		const what = "%s has the role both, so it is a regular worker, and "
		if waitsForPair {
			problems = append(problems, fmt.Errorf(what+"a router with --pd-disaggregation uses none: give it the role prefill or decode, or drop that flag", w.target().URL))
		} else if pairedModels[w.Model] {
			problems = append(problems, fmt.Errorf(what+"the router will not pair it with its model's prefill and decode workers", w.target().URL))
		}
	}
	return problems
}
