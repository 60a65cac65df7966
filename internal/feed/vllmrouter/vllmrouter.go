// Package vllmrouter feeds a vllm-router that runs with --enable-igw.
package vllmrouter

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
	"github.com/kvregistry/kvregistry/internal/probe"
)

const (
	// unknownModel is what the router calls the model of an engine that did not tell it.
	unknownModel = "unknown"
	// handOverTimeout bounds each wait of a hand-over, during which the feed does nothing else.
	handOverTimeout = time.Second
)

type router struct {
	*workerapi.Client
	// engines is nil if the feed may not dial them.
	engines *http.Client
}

// New returns a Router for vllm-router. dials says whether it may ask engines for their model.
func New(o workerapi.Options, dials bool) (feed.Router, error) {
	c, err := workerapi.New(o)
	if err != nil {
		return nil, err
	}
	c.RemovesByURL = true
	r := &router{Client: c}
	if dials {
		r.engines = probe.NewClient(feed.ProbeTimeout)
	}
	return r, nil
}

func (r *router) List(ctx context.Context) (feed.Listing, error) {
	workers, err := r.Workers(ctx)
	for i, w := range workers {
		// Without boots it is replaced, and this feed can name its model.
		if r.WorkerAPIKey != "" && w.Owner.Name == r.Owner.Name && w.Model != unknownModel && r.lacksModel(w.Worker) {
			workers[i].Boots = nil
		}
	}
	return feed.Listing{Workers: workers, Traits: feed.Traits{HandsOver: true}}, err
}

func (r *router) lacksModel(w feed.Worker) bool {
	return slices.ContainsFunc(r.Entries[w.Key()], func(e workerapi.Entry) bool { return e.Model == unknownModel })
}

// Check refuses the connectors whose decoder needs more than the prefill's reply. The
// router knows Mooncake's legs, but sends them only for the prefills that it started with.
func (r *router) Check(_ context.Context, engines []*engine.Summary) map[string]error {
	const advice = "use SMG for SGLang and Mooncake, and the connector's own router otherwise"
	lacking := []engine.Connector{engine.Mooncake, engine.MooncakePull, engine.FlagCX, engine.AscendLayerwise, engine.SGLang}
	return workerapi.Check(engines, "vllm-router", advice, func(c engine.Connector) bool { return slices.Contains(lacking, c) })
}

func (r *router) Apply(ctx context.Context, changes feed.Changes) (problems []error) {
	r.Remove(ctx, workerapi.Removed(changes)...)
	for _, w := range changes.Add {
		r.Add(w, func() (string, error) { return r.post(ctx, w, r.modelToPost(ctx, w, r.WorkerAPIKey != "")) })
	}
	for _, h := range changes.HandOvers {
		r.handOver(context.WithoutCancel(ctx), h)
	}
	for _, w := range changes.Keep {
		if r.lacksModel(w) {
			const format = "vllm-router could not ask %s for its model, so it may not pair it: if it has an API key, give --worker-api-key"
			problems = append(problems, fmt.Errorf(format, w.URL))
		}
	}
	return append(problems, r.Problems(changes.Keep)...)
}

// handOver cannot avoid a gap, as the router has no way to keep two pools apart and does not retry.
// It does all that it can beforehand, so that the gap is only that of two removals and two additions.
func (r *router) handOver(ctx context.Context, h feed.HandOver) {
	pair, _ := workerapi.FirstPair(h.To)
	asking, cancel := context.WithTimeout(ctx, handOverTimeout)
	defer cancel()
	models := make([]string, len(pair))
	for i, w := range pair {
		models[i] = r.modelToPost(asking, w, true)
	}
	r.Remove(ctx, h.From...)
	// The router's changes are done when it answers.
	if !slices.ContainsFunc(h.From, r.Failed) {
		for i, w := range pair {
			r.Add(w, func() (string, error) { return r.post(ctx, w, models[i]) })
		}
	}
}

func (r *router) post(ctx context.Context, w feed.Worker, model string) (job string, err error) {
	e := r.NewEntry(w)
	e.Model = model
	job, err = r.Post(ctx, e)
	// The router has no code for this refusal, only the name of another route.
	if refusal, ok := errors.AsType[*workerapi.RefusalError](err); ok && bytes.Contains(refusal.Body, []byte("add_prefill_server")) {
		err = fmt.Errorf("%w; start vllm-router with --enable-igw in place of --vllm-pd-disaggregation", err)
	}
	return job, err
}

// modelToPost returns "" to let the router ask the engine, which it does without the engine's
// key. The engine's answer comes first, as its served name may not be the registry's.
func (r *router) modelToPost(ctx context.Context, w feed.Worker, ask bool) string {
	var served, registered string
	if r.WorkerAPIKey != "" {
		registered = w.Model
	}
	if ask && r.engines != nil {
		var models struct {
			Data []struct {
				ID string `json:"id"`
			} `json:"data"`
		}
		server := workerapi.Server{Client: r.engines, URL: w.URL, APIKey: r.WorkerAPIKey}
		_, err := server.Send(ctx, http.MethodGet, "/v1/models", nil, &models)
		if err == nil && len(models.Data) > 0 && models.Data[0].ID != unknownModel && len(models.Data[0].ID) <= feed.MaxLabelBytes {
			served = models.Data[0].ID
		}
	}
	return cmp.Or(served, registered)
}
