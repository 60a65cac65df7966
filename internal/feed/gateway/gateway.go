// Package gateway feeds sglang-router and its relative SMG. Both install a command named
// smg, so it asks the router which of the two it is.
package gateway

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

const (
	// askAgainAfter lets the feed notice a router that has restarted with other flags.
	askAgainAfter = time.Second
	// handOverTimeout bounds each wait of a hand-over, during which the feed does nothing else.
	handOverTimeout = 5 * time.Second

	sglangRouterJobs, smgJobs = 10, 200
)

type router struct {
	*workerapi.Client
	// inner is how many routers sglang-router has inside: one, unless it runs with --enable-igw. It is 0 for SMG.
	inner   int
	askedAt time.Time
	// obeysLabels outlasts an empty list, in which SMG does not show it.
	obeysLabels bool
}

// New returns a Router for sglang-router or SMG.
func New(o workerapi.Options) (feed.Router, error) {
	c, err := workerapi.New(o)
	return &router{Client: c}, err
}

func (r *router) List(ctx context.Context) (feed.Listing, error) {
	workers, err := r.Workers(ctx)
	if err == nil {
		err = r.identify(ctx)
	}
	traits := feed.Traits{ObeysLabels: r.obeysLabels, HandsOver: r.obeysLabels, BlamesBothSides: true, JobSlots: smgJobs}
	if r.inner > 0 {
		traits = feed.Traits{MixesModels: r.inner == 1, HandsOver: true, BlamesBothSides: true, JobSlots: sglangRouterJobs}
	}
	return feed.Listing{Workers: workers, Traits: traits}, err
}

func (r *router) identify(ctx context.Context) error {
	for _, entries := range r.Entries {
		if entries[0].Listed().Role == engine.Both {
			continue
		}
		r.obeysLabels = entries[0].Pairing != ""
		if r.obeysLabels {
			r.inner = 0
			return nil
		}
		break
	}
	if time.Since(r.askedAt) < askAgainAfter {
		return nil
	}
	// SMG passes this question to an engine.
	var info struct {
		Routers int `json:"routers_count"`
	}
	status, err := r.Ask(ctx, "/get_server_info", &info)
	switch {
	case status != 0:
		r.inner = info.Routers
	case len(r.Entries) == 0: // With workers, the silence may be an engine's, and must not hold up its removal.
		return err
	}
	r.askedAt = time.Now()
	return nil
}

func (r *router) Check(_ context.Context, engines []*engine.Summary) map[string]error {
	if r.inner > 0 {
		return workerapi.Check(engines, "sglang-router", "it pairs only SGLang engines", func(c engine.Connector) bool {
			return c != engine.SGLang && c != engine.Generic && c != ""
		})
	}
	return workerapi.Check(engines, "SMG", "use that connector's own router", func(c engine.Connector) bool {
		return c == engine.FlagCX || c == engine.AscendLayerwise
	})
}

func (r *router) Apply(ctx context.Context, changes feed.Changes) (problems []error) {
	r.Remove(ctx, workerapi.Removed(changes)...)
	for _, w := range changes.Relabel {
		r.Relabel(ctx, w)
	}
	for _, w := range changes.Add {
		r.add(ctx, w, r.NewEntry(w))
	}
	for _, h := range changes.HandOvers {
		handOver := r.handOverByLabels
		if r.inner > 0 {
			handOver = r.handOverByPlaceholders
		}
		// A feed that is told to stop leaves no hand-over half done.
		if err := handOver(context.WithoutCancel(ctx), h); err != nil {
			problems = append(problems, fmt.Errorf("switching pools: %w", err))
		}
	}
	return slices.Concat(problems, r.Problems(changes.Keep), r.warnings(ctx, changes.Keep))
}

func (r *router) add(ctx context.Context, w feed.Worker, e workerapi.Entry) {
	r.Add(w, func() (string, error) { return r.Post(ctx, e) })
}

func (r *router) warnings(ctx context.Context, kept []feed.Worker) (problems []error) {
	for _, w := range kept {
		if w.Connector == engine.Mooncake && w.Role == engine.Prefill && w.EngineID == "" {
			problems = append(problems, fmt.Errorf("%s has no single engine id, and SMG needs one to point decoders at its KV", w.URL))
		}
	}
	regulars := r.Regulars(kept)
	if len(regulars) == 0 {
		return problems
	}
	// A router that is not ready with a healthy regular worker is waiting for a prefill and a decode.
	if status, _ := r.Ask(ctx, "/readiness", new(any)); status == http.StatusServiceUnavailable {
		for _, w := range regulars {
			problems = append(problems, fmt.Errorf("%s has the role both, so it is a regular worker, and a router with "+
				"--pd-disaggregation uses none: give it the role prefill or decode, or drop that flag", w.URL))
		}
	}
	return problems
}
